//! A tenant's qcow2 file. Its clusters come in order, apart, and within the disk that it states.

use std::io::Write;

use qcow2::{Clusters, MAGIC};

pub fn clusters(input: &[u8]) {
    let mut file = crate::input::file_in_memory();
    file.write_all(input).unwrap();
    let Ok(clusters) = Clusters::open(&file, input.len() as u64) else { return };
    let (size, mut end) = (clusters.size, 0);
    for (count, (offset, bytes)) in clusters.map_while(Result::ok).enumerate() {
        assert!(offset >= end && !bytes.is_empty() && count < input.len());
        end = offset + bytes.len() as u64;
        assert!(end <= size);
    }
}

/// Clusters of 512 bytes: the header, the two tables, and one of data, which is also read packed.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut image = vec![0; 5 * 512];
    let mut put = |at: usize, value: u64| image[at..at + 8].copy_from_slice(&value.to_be_bytes());
    for (at, value) in [(0, 3), (16, 9), (24, 4096), (32, 1), (40, 512)] {
        put(at, value);
    }
    put(512, 1024);
    put(1024, 1536);
    put(1040, 1 << 62 | 2048);
    image[..4].copy_from_slice(MAGIC);
    let mut packer = flate2::write::DeflateEncoder::new(&mut image[2048..], Default::default());
    packer.write_all(&[7; 512]).unwrap();
    packer.finish().unwrap();
    let file = crate::input::file_in_memory();
    (&file).write_all(&image).unwrap();
    assert_eq!(Clusters::open(&file, image.len() as u64).unwrap().flatten().count(), 2);
    vec![image]
}
