//! Finds a line of text in a picture of the screen, without knowing the font.

use std::collections::HashMap;

/// The width of VGA's text mode, in which Xen has cells of 9 by 8 pixels.
const TEXT_MODE_WIDTH: usize = 720;

/// The cells, row after row, each as one bit for each of its pixels.
pub struct Screen {
    cells: Vec<u128>,
    columns: usize,
}

impl Screen {
    /// Takes what QEMU's `screendump` writes.
    pub fn read(ppm: &[u8]) -> Self {
        let [_, size, _, pixels] = ppm.splitn(4, |byte| *byte == b'\n').collect::<Vec<_>>()[..]
        else {
            panic!("not a PPM file");
        };
        let size = str::from_utf8(size).unwrap().split_once(' ').unwrap();
        let (width, height): (usize, usize) = (size.0.parse().unwrap(), size.1.parse().unwrap());
        let (wide, high) = if width == TEXT_MODE_WIDTH { (9, 8) } else { (8, 16) };
        let columns = width / wide;
        let cell = |index: usize| {
            let (left, top) = (index % columns * wide, index / columns * high);
            let lit = |bit| pixels[3 * ((top + bit / wide) * width + left + bit % wide)] != 0;
            (0..wide * high).fold(0, |bits, bit| bits << 1 | u128::from(lit(bit)))
        };
        Self { cells: (0..columns * (height / high)).map(cell).collect(), columns }
    }

    /// From the start of some row on, the cells are equal exactly where the line's letters are.
    pub fn shows(&self, line: &str) -> bool {
        self.cells.windows(line.len()).step_by(self.columns).any(|cells| {
            let (mut shapes, mut letters) =
                (HashMap::from([(b' ', 0)]), HashMap::from([(0, b' ')]));
            line.bytes().zip(cells).all(|(letter, &shape)| {
                *shapes.entry(letter).or_insert(shape) == shape
                    && *letters.entry(shape).or_insert(letter) == letter
            })
        })
    }
}
