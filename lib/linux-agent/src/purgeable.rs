//! A copy of some bytes that Linux may take back, page by page, when the VM is short of memory.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::{Ordering, fence};

use rustix::mm::{Advice, madvise};
use xen_abi::PAGE_SIZE;

use crate::memory::Mapping;

/// A page that was taken reads as zeros, so each page has a witness: the place of a byte that is
/// not zero. A page with none takes no memory.
pub struct Purgeable {
    mapping: Mapping,
    length: usize,
    witnesses: Vec<Option<u16>>,
}

impl Purgeable {
    pub fn copy_of(bytes: &[u8]) -> io::Result<Self> {
        let witnesses = Vec::from_iter(bytes.chunks(PAGE_SIZE).map(|page| {
            let has_any = page != &[0; PAGE_SIZE][..page.len()];
            has_any.then(|| page.iter().position(|byte| *byte != 0).unwrap_or(0) as u16)
        }));
        // One call is cheaper than a fault for each page.
        let map = if witnesses.contains(&None) { Mapping::on_demand } else { Mapping::resident };
        let mapping = map(witnesses.len().max(1))?;
        for (index, (page, witness)) in bytes.chunks(PAGE_SIZE).zip(&witnesses).enumerate() {
            if witness.is_some() {
                let target = mapping.start.wrapping_add(index * PAGE_SIZE);
                // SAFETY: the mapping has room for `bytes`, and nothing else points into it.
                unsafe { target.copy_from_nonoverlapping(page.as_ptr(), page.len()) };
            }
        }
        // SAFETY: the range is ours, and no reference points into it.
        unsafe { madvise(mapping.start.cast(), mapping.size, Advice::LinuxFree) }?;
        Ok(Self { mapping, length: bytes.len(), witnesses })
    }

    /// Fills as much of `buffer` as there is from `offset`, and says how much. `None` if a part
    /// of that is gone.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Option<usize> {
        let end = self.length.min(offset.saturating_add(buffer.len()));
        let mut at = offset;
        while at < end {
            let (index, next) = (at / PAGE_SIZE, end.min((at + 1).next_multiple_of(PAGE_SIZE)));
            let piece = &mut buffer[at - offset..next - offset];
            if let Some(witness) = self.witnesses[index] {
                let place = |offset| self.mapping.start.wrapping_add(offset);
                // SAFETY: the range is mapped, and any bytes are valid in `piece`.
                unsafe { place(at).copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
                // The witness comes last, since the page may go while it is copied.
                fence(Ordering::SeqCst);
                // SAFETY: it lies in that page.
                if unsafe { place(index * PAGE_SIZE + usize::from(witness)).read_volatile() } == 0 {
                    return None;
                }
            } else {
                piece.fill(0);
            }
            at = next;
        }
        Some(at - offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_back_until_a_page_is_taken() {
        let mut bytes = vec![0; 3 * PAGE_SIZE + 10];
        (bytes[7], bytes[2 * PAGE_SIZE + 900], bytes[3 * PAGE_SIZE + 9]) = (1, 2, 3);
        let copy = Purgeable::copy_of(&bytes).unwrap();
        let mut buffer = vec![9; 4 * PAGE_SIZE];
        assert_eq!(copy.read(5, &mut buffer), Some(bytes.len() - 5));
        assert!(buffer[..bytes.len() - 5] == bytes[5..]);
        assert_eq!(copy.read(bytes.len() + 1, &mut buffer), Some(0));

        let third = copy.mapping.start.wrapping_add(2 * PAGE_SIZE);
        // SAFETY: this is what Linux may do at any time.
        unsafe { madvise(third.cast(), PAGE_SIZE, Advice::LinuxDontNeed) }.unwrap();
        assert_eq!(copy.read(2 * PAGE_SIZE, &mut buffer[..8]), None);
        assert_eq!(copy.read(0, &mut buffer[..2 * PAGE_SIZE]), Some(2 * PAGE_SIZE));
    }
}
