//! The pages on which a QemuVM and its Toolstack pass VNC's two byte streams.
//!
//! The QemuVM grants them, and writes its port and their references to its node [`NODE`]. There is
//! one viewer at a time. The Toolstack starts a session by raising [`SESSION`]; the QemuVM then
//! empties both rings, connects to QEMU anew and copies that number to [`ACCEPTED`].
//!
//! Each side can write every byte. A lie garbles this guest's screen and nothing else.

use linux_agent::{PAGE_SIZE, SharedPages};

pub const NODE: &str = "screen";
pub const PAGES: usize = 1 + TO_VIEWER.size / PAGE_SIZE;

pub const SESSION: usize = 0;
pub const ACCEPTED: usize = 4;
/// The last session that QEMU has ended.
pub const ENDED: usize = 8;
pub const TO_QEMU: Ring = Ring { indices: 16, data: 2048, size: 2048 };
pub const TO_VIEWER: Ring = Ring { indices: 24, data: PAGE_SIZE, size: 64 << 10 };

/// One direction. Its two indices count the bytes consumed and produced.
#[derive(Clone, Copy)]
pub struct Ring {
    indices: usize,
    data: usize,
    pub size: usize,
}

impl Ring {
    /// The consumer's index, and how many bytes follow it.
    fn state(self, pages: &SharedPages) -> (u32, usize) {
        let consumed = pages.load_u32(self.indices).opaque();
        let produced = pages.load_u32(self.indices + 4).opaque();
        (consumed, self.size.min(produced.wrapping_sub(consumed) as usize))
    }

    pub fn room(self, pages: &SharedPages) -> usize {
        self.size - self.state(pages).1
    }

    pub fn clear(self, pages: &SharedPages) {
        pages.write(self.indices, &[0; 8]);
    }

    /// The bytes that wait, up to the ring's end, and the index of the first.
    pub fn peek(self, pages: &SharedPages) -> (u32, Vec<u8>) {
        let (consumed, used) = self.state(pages);
        let start = consumed as usize % self.size;
        let mut bytes = vec![0; used.min(self.size - start)];
        pages.read_into(self.data + start, &mut bytes).opaque();
        (consumed, bytes)
    }

    /// Drops the bytes before `index`. False if that is not among those that wait.
    pub fn consume_until(self, pages: &SharedPages, index: u32) -> bool {
        let (consumed, used) = self.state(pages);
        let valid = index.wrapping_sub(consumed) as usize <= used;
        if valid {
            pages.store_u32(self.indices, index);
        }
        valid
    }

    /// Adds as many bytes as there is room for, and returns how many.
    pub fn write(self, pages: &SharedPages, bytes: &[u8]) -> usize {
        let (consumed, used) = self.state(pages);
        let produced = consumed.wrapping_add(used as u32);
        let (start, count) = (produced as usize % self.size, bytes.len().min(self.size - used));
        let (first, wrapped) = bytes[..count].split_at(count.min(self.size - start));
        pages.write(self.data + start, first);
        pages.write(self.data, wrapped);
        pages.store_u32(self.indices + 4, produced.wrapping_add(count as u32));
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_arrive_in_order_across_the_rings_end() {
        let pages = SharedPages::private(PAGES).unwrap();
        let sent = Vec::from_iter((0..10_000).map(|n| (n % 251) as u8));
        let (mut rest, mut received) = (&sent[..], Vec::<u8>::new());
        while received.len() < sent.len() {
            rest = &rest[TO_QEMU.write(&pages, rest)..];
            let (index, bytes) = TO_QEMU.peek(&pages);
            let count = bytes.len().min(700);
            received.extend(&bytes[..count]);
            assert!(TO_QEMU.consume_until(&pages, index + count as u32));
        }
        assert_eq!(received, sent);
        assert!(!TO_QEMU.consume_until(&pages, 10_001));
    }

    #[test]
    fn no_indices_lead_outside_the_ring() {
        let pages = SharedPages::private(PAGES).unwrap();
        for (consumed, produced) in [(0, u32::MAX), (u32::MAX, 0), (7, 1 << 20), (1 << 31, 3)] {
            pages.store_u32(TO_VIEWER.indices, consumed);
            pages.store_u32(TO_VIEWER.indices + 4, produced);
            assert!(TO_VIEWER.peek(&pages).1.len() <= TO_VIEWER.size);
            assert!(TO_VIEWER.write(&pages, &[1; 70_000]) <= TO_VIEWER.size);
        }
    }
}
