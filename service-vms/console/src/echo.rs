//! Turns a service VM's output into lines for the serial port. The VM is not trusted: it cannot
//! drive the administrator's terminal, write under another name, or keep the slow port busy.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

/// A longer line is broken.
const MAX_LINE: usize = 512;
/// What a VM may send at once, and in each millisecond after that: a third of 115,200 baud.
const BURST: u64 = 64 * 1024;
const BYTES_PER_MS: u64 = 4;
const ESCAPE: u8 = 0x1b;

#[derive(Clone, Copy, Default)]
enum Within {
    #[default]
    Text,
    Escape,
    ControlSequence,
}

#[derive(Default)]
pub struct Echo {
    line: Vec<u8>,
    within: Within,
    /// Bytes sent that time has not yet made up for, as of `spent_at_ms`.
    spent: u64,
    spent_at_ms: u64,
    skipped: u64,
}

impl Echo {
    /// Appends the lines that `bytes` complete to `out`.
    pub fn feed(&mut self, name: &str, bytes: &[u8], now_ms: u64, out: &mut String) {
        let earned = now_ms.saturating_sub(self.spent_at_ms).saturating_mul(BYTES_PER_MS);
        (self.spent, self.spent_at_ms) = (self.spent.saturating_sub(earned), now_ms);
        for &byte in bytes {
            self.within = match (self.within, byte) {
                (_, b'\n') => {
                    self.end_line(name, out);
                    Within::Text
                }
                (_, ESCAPE) => Within::Escape,
                (Within::Escape, b'[') => Within::ControlSequence,
                (within @ Within::Escape, b' '..=b'/')
                | (within @ Within::ControlSequence, b' '..=b'?') => within,
                (Within::Escape | Within::ControlSequence, _) => Within::Text,
                (Within::Text, _) => {
                    self.line.push(byte);
                    if self.line.len() == MAX_LINE {
                        self.end_line(name, out);
                    }
                    Within::Text
                }
            };
        }
    }

    fn end_line(&mut self, name: &str, out: &mut String) {
        // Unicode's mark for a bad byte takes three, and the line must fit one write.
        let mut text =
            String::from_utf8_lossy(&self.line).replace(char::REPLACEMENT_CHARACTER, "?");
        self.line.clear();
        text.retain(|character| character == '\t' || !character.is_control());
        if text.is_empty() {
            return;
        }
        let mut lines = match self.skipped {
            0 => String::new(),
            skipped => format!("(console) {skipped} lines of {name} are only in its log\r\n"),
        };
        lines += &format!("({name}) {text}\r\n");
        if self.spent + lines.len() as u64 > BURST {
            self.skipped += 1;
            return;
        }
        self.spent += lines.len() as u64;
        self.skipped = 0;
        *out += &lines;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(echo: &mut Echo, bytes: &[u8], now_ms: u64) -> String {
        let mut out = String::new();
        echo.feed("netback", bytes, now_ms, &mut out);
        out
    }

    #[test]
    fn a_vm_cannot_drive_the_terminal_or_write_under_another_name() {
        let mut echo = Echo::default();
        assert_eq!(feed(&mut echo, b"\x1b[1;3", 0), "");
        let out = feed(&mut echo, "1mred\x1b(B\r(XEN) x\x08\u{9b}é\r\n\n".as_bytes(), 0);
        assert_eq!(out, "(netback) red(XEN) xé\r\n");
    }

    #[test]
    fn bad_bytes_do_not_lengthen_a_line() {
        let out = feed(&mut Echo::default(), &[0xff; MAX_LINE], 0);
        assert_eq!(out, format!("(netback) {}\r\n", "?".repeat(MAX_LINE)));
    }

    #[test]
    fn a_flood_is_cut_short_and_counted() {
        let mut echo = Echo::default();
        let out = feed(&mut echo, &[b'x'; 200 * MAX_LINE], 0);
        assert!(out.len() as u64 <= BURST);
        let skipped = 200 - out.lines().count();
        assert_eq!(
            feed(&mut echo, b"calm\n", 1000),
            format!(
                "(console) {skipped} lines of netback are only in its log\r\n(netback) calm\r\n"
            )
        );
    }
}
