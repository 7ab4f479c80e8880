//! Gathers what is typed on the serial line into lines, and shows it as it is typed.
//! Whoever types is the administrator, but the line may carry any byte.

use alloc::string::String;

/// Further characters are ignored. A line fits a VM's input ring many times.
const MAX_LINE: usize = 160;
const BACKSPACE: u8 = 0x08;
const DELETE: u8 = 0x7f;
const CTRL_C: u8 = 0x03;
const CTRL_U: u8 = 0x15;
const ESCAPE: u8 = 0x1b;

#[derive(Default)]
pub struct Keyboard {
    line: String,
    previous: u8,
    /// Within what a cursor or function key sends.
    in_sequence: bool,
}

impl Keyboard {
    /// Takes one byte and appends what shows it to `echo`. Returns the line that it ends.
    pub fn press(&mut self, key: u8, echo: &mut String) -> Option<String> {
        let previous = core::mem::replace(&mut self.previous, key);
        let in_sequence = core::mem::take(&mut self.in_sequence);
        match key {
            b'\n' if previous == b'\r' => {}
            b'\r' | b'\n' => {
                *echo += "\r\n";
                return Some(core::mem::take(&mut self.line) + "\n");
            }
            ESCAPE => self.in_sequence = true,
            b'[' | b'O' if previous == ESCAPE => self.in_sequence = true,
            _ if in_sequence => self.in_sequence = (b' '..=b'?').contains(&key),
            BACKSPACE | DELETE => self.erase(1, echo),
            CTRL_C | CTRL_U => self.erase(MAX_LINE, echo),
            b' '..=b'~' if self.line.len() < MAX_LINE => {
                self.line.push(key.into());
                echo.push(key.into());
            }
            _ => {}
        }
        None
    }

    fn erase(&mut self, count: usize, echo: &mut String) {
        let count = count.min(self.line.len());
        self.line.truncate(self.line.len() - count);
        *echo += &"\x08 \x08".repeat(count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use alloc::vec::Vec;

    fn lines(keys: &[u8]) -> Vec<String> {
        let (mut keyboard, mut echo) = (Keyboard::default(), String::new());
        keys.iter().filter_map(|&key| keyboard.press(key, &mut echo)).collect()
    }

    #[test]
    fn every_line_end_ends_one_line() {
        assert_eq!(lines(b"a\rb\nc\r\n\rd"), ["a\n", "b\n", "c\n", "\n"]);
    }

    #[test]
    fn a_line_is_edited_and_holds_no_control_character() {
        assert_eq!(lines(b"oops\x15lx\x7fi\x1b[A\x1b[1;5C\x1bOP\x04\xffst\r"), ["list\n"]);
        assert_eq!(lines(&[&[b'x'; 999][..], b"\r"].concat())[0].len(), MAX_LINE + 1);
    }
}
