//! Two queues of frames in pages that a NIC VM and its NetBack share, one for each direction.
//! Neither VM trusts the other, which can spoil only the frames between them.
//!
//! A frame appears with one store, and its reader gives its place up only when it has passed the
//! frame on. So NetBack's rollback at any instruction may repeat a frame, but loses none.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;

use linux_agent::{PAGE_SIZE, SharedPages};

/// A writer holds back while more than this waits.
const CONGESTED: usize = 128 << 10;
/// Beyond that there is room for the longest frame from the wire, and for one of NetBack's rounds.
const FROM_WIRE: Range<usize> = 0..CONGESTED + (72 << 10);
const TO_WIRE: Range<usize> = FROM_WIRE.end..FROM_WIRE.end + CONGESTED + (544 << 10);
pub(crate) const DATA_PAGES: usize = TO_WIRE.end / PAGE_SIZE;

/// Each frame follows its size and its VLAN, and starts at a multiple of this.
const RECORD: usize = 8;

// A queue's words, in bytes from its start in the header. Each end has a cache line.
const WRITTEN: usize = 0;
const WANTS_ROOM: usize = 4;
const READ: usize = 64;
const WANTS_FRAMES: usize = 68;
const WORDS: usize = 128;
/// What the queues take of the header.
pub(crate) const HEADER_BYTES: usize = 2 * WORDS;

/// One end of a queue.
struct End {
    words: usize,
    area: Range<usize>,
    /// Where it reads or writes next, and where it did at the last [`Pipes::publish`].
    next: usize,
    published: Option<usize>,
}

impl End {
    fn index(&self, header: &SharedPages, word: usize) -> usize {
        let index = header.load_u32(self.words + word).map(|index| index as usize);
        index.check(|index| *index < self.area.len() && index % RECORD == 0).unwrap_or(0)
    }

    fn distance(&self, from: usize, to: usize) -> usize {
        (to + self.area.len() - from) % self.area.len()
    }

    /// Where `length` bytes from `start` lie, and how many of them come before the area's end.
    fn place(&self, start: usize, length: usize) -> (usize, usize) {
        let start = start % self.area.len();
        (self.area.start + start, length.min(self.area.len() - start))
    }

    fn advance(&mut self, size: usize) {
        self.next = (self.next + RECORD + size.next_multiple_of(RECORD)) % self.area.len();
    }

    fn has_moved(&mut self) -> bool {
        self.published.replace(self.next) != Some(self.next)
    }
}

pub struct Pipes {
    header: Arc<SharedPages>,
    data: Arc<SharedPages>,
    reader: End,
    writer: End,
}

impl Pipes {
    /// NetBack's ends, taken up wherever its last life left them.
    pub fn of_netback(header: Arc<SharedPages>, data: Arc<SharedPages>) -> Self {
        Self::attach(header, data, [(0, FROM_WIRE), (WORDS, TO_WIRE)])
    }

    pub fn of_nic_vm(header: Arc<SharedPages>, data: Arc<SharedPages>) -> Self {
        Self::attach(header, data, [(WORDS, TO_WIRE), (0, FROM_WIRE)])
    }

    fn attach(
        header: Arc<SharedPages>,
        data: Arc<SharedPages>,
        queues: [(usize, Range<usize>); 2],
    ) -> Self {
        let [mut reader, mut writer] =
            queues.map(|(words, area)| End { words, area, next: 0, published: None });
        (reader.next, writer.next) = (reader.index(&header, READ), writer.index(&header, WRITTEN));
        Self { header, data, reader, writer }
    }

    fn unread(&self) -> usize {
        self.reader.distance(self.reader.next, self.reader.index(&self.header, WRITTEN))
    }

    fn unsent(&self) -> usize {
        self.writer.distance(self.writer.index(&self.header, READ), self.writer.next)
    }

    /// Takes the next frame. Returns its size, even if that is more than `parts` hold, and its
    /// VLAN. If the queue makes no sense, all that it holds is dropped.
    pub fn receive(&mut self, parts: &mut [IoSliceMut]) -> Option<(usize, Option<u16>)> {
        let unread = self.unread().checked_sub(RECORD)?;
        let record = self.data.read::<[u32; 2]>(self.reader.area.start + self.reader.next);
        let Some([size, vlan]) = record.check(|[size, _]| *size as usize <= unread) else {
            self.reader.advance(unread);
            return Some((0, None));
        };
        let (size, mut done) = (size as usize, 0);
        for part in parts {
            let length = part.len().min(size - done);
            let (at, first) = self.reader.place(self.reader.next + RECORD + done, length);
            let (head, tail) = part[..length].split_at_mut(first);
            // The caller takes every frame for hostile.
            _ = self.data.read_into(at, head);
            if !tail.is_empty() {
                _ = self.data.read_into(self.reader.area.start, tail);
            }
            done += length;
        }
        self.reader.advance(size);
        Some((size, Some(vlan as u16).filter(|vlan| *vlan != 0)))
    }

    /// False if there is no room for the frame.
    pub fn send(&mut self, parts: &[IoSlice], vlan: Option<u16>) -> bool {
        let size = parts.iter().map(|part| part.len()).sum::<usize>();
        if self.unsent() + RECORD + size.next_multiple_of(RECORD) >= self.writer.area.len() {
            return false;
        }
        let record = [size as u32, vlan.unwrap_or(0).into()].map(u32::to_ne_bytes);
        self.data.write(self.writer.area.start + self.writer.next, record.as_flattened());
        let mut done = 0;
        for part in parts.iter().filter(|part| !part.is_empty()) {
            let (at, first) = self.writer.place(self.writer.next + RECORD + done, part.len());
            self.data.write(at, &part[..first]);
            if first < part.len() {
                self.data.write(self.writer.area.start, &part[first..]);
            }
            done += part.len();
        }
        self.writer.advance(size);
        self.header.store_u32(self.writer.words + WRITTEN, self.writer.next as u32);
        true
    }

    /// While it is not, any one frame fits.
    pub fn is_congested(&self) -> bool {
        self.unsent() > CONGESTED
    }

    /// Gives up the frames that were received. True if the other VM must be notified, which it
    /// must at the first call, since a rollback may have swallowed an event.
    pub fn publish(&mut self) -> bool {
        let is_first = self.reader.published.is_none();
        let (has_read, has_written) = (self.reader.has_moved(), self.writer.has_moved());
        if has_read {
            self.header.store_u32(self.reader.words + READ, self.reader.next as u32);
        }
        let take_wish = |word| {
            let is_wished = !self.header.load_u32(word).is(0);
            is_wished.then(|| self.header.store_u32(word, 0)).is_some()
        };
        let has_room = has_read && self.unread() <= CONGESTED;
        is_first
            | (has_room && take_wish(self.reader.words + WANTS_ROOM))
            | (has_written && take_wish(self.writer.words + WANTS_FRAMES))
    }

    /// Asks for an event when there are `frames`, or when there is `room`. True if there is already.
    pub fn arm(&self, frames: bool, room: bool) -> bool {
        self.header.store_u32(self.reader.words + WANTS_FRAMES, frames.into());
        self.header.store_u32(self.writer.words + WANTS_ROOM, room.into());
        frames && self.unread() > 0 || room && !self.is_congested()
    }
}

#[cfg(test)]
mod tests;
