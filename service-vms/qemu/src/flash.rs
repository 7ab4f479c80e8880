//! The flash chip in which OVMF keeps a guest's UEFI variables, on a volume of that guest's.
//!
//! QEMU maps no flash under Xen, so this program answers for it. It knows the commands that OVMF's
//! driver sends. The content is the guest's own, and only one signature in it is ever looked at.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use linux_agent::MemoryDevice;
use serde::{Deserialize, Serialize};
use vm_settings::qemu::NVRAM_BYTES;

/// It ends where OVMF's code starts; see `scripts/build-pc-firmware.sh`.
pub const ADDRESSES: Range<u64> = 0xfff0_0000 - NVRAM_BYTES..0xfff0_0000;
pub const EMPTY_STORE: &str = "/ovmf-vars";
/// The unit of erasing, and of writing to the volume.
const BLOCK: usize = 4096;
/// A firmware volume has these bytes at that offset.
const SIGNATURE: (usize, &[u8]) = (40, b"_FVH");

const PROGRAM: u8 = 0x10;
const ERASE: u8 = 0x20;
const READ_STATUS: u8 = 0x70;
const CONFIRM_ERASE: u8 = 0xd0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Reads give the content. In the other modes they give the status, which never has an error.
    #[default]
    Reading,
    Status,
    Programming,
    Erasing,
}

pub struct Flash {
    volume: File,
    content: Vec<u8>,
    mode: Mode,
    /// The start of the block whose changes are not on the volume yet.
    unsaved: Option<usize>,
}

impl Flash {
    /// A volume that holds no store, as a new one, is given the `empty` one.
    pub fn open(volume: File, empty: &[u8], mode: Mode) -> Result<Self> {
        let mut content = vec![0; NVRAM_BYTES as usize];
        volume.read_exact_at(&mut content, 0).context("cannot read the UEFI variables")?;
        let mut flash = Self { volume, content, mode, unsaved: None };
        if !flash.content[SIGNATURE.0..].starts_with(SIGNATURE.1) {
            flash.content.copy_from_slice(empty);
            // The signature comes last, so that a store that is cut off counts as none.
            flash.store(BLOCK..empty.len())?;
            flash.store(0..BLOCK)?;
        }
        Ok(flash)
    }

    /// Leaves all of its content on the volume, also in the middle of a command.
    pub fn park(&mut self) -> Result<Mode> {
        self.save().map(|()| self.mode)
    }

    fn store(&self, range: Range<usize>) -> Result<()> {
        let written = self.volume.write_all_at(&self.content[range.clone()], range.start as u64);
        written.and_then(|()| self.volume.sync_data()).context("cannot write the UEFI variables")
    }

    fn save(&mut self) -> Result<()> {
        self.unsaved.take().map_or(Ok(()), |start| self.store(start..start + BLOCK))
    }

    /// Returns the block around `offset`, to be changed. Blocks reach the volume in the order of
    /// their changes, which OVMF relies on after a power cut.
    fn block(&mut self, offset: usize) -> Result<&mut [u8]> {
        let start = offset - offset % BLOCK;
        if self.unsaved != Some(start) {
            self.save()?;
        }
        self.unsaved = Some(start);
        Ok(&mut self.content[start..start + BLOCK])
    }
}

impl MemoryDevice for Flash {
    fn read(&mut self, offset: usize) -> u8 {
        if self.mode == Mode::Reading { self.content[offset] } else { 0 }
    }

    /// OVMF programs byte by byte, and then goes back to reading. It is held at that last command
    /// until the bytes are on the disk.
    fn write(&mut self, offset: usize, byte: u8) -> Result<()> {
        self.mode = match (self.mode, byte) {
            (Mode::Programming, _) => {
                if self.content[offset] != byte {
                    self.block(offset)?[offset % BLOCK] = byte;
                }
                Mode::Status
            }
            (Mode::Erasing, CONFIRM_ERASE) => {
                self.block(offset)?.fill(0xff);
                Mode::Reading
            }
            (_, PROGRAM) => Mode::Programming,
            (_, ERASE) => Mode::Erasing,
            (_, READ_STATUS) => Mode::Status,
            _ => Mode::Reading,
        };
        if self.mode == Mode::Reading { self.save() } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ: u8 = 0xff;

    fn open(volume: &File) -> Flash {
        let mut empty = vec![0xff; NVRAM_BYTES as usize];
        empty[40..44].copy_from_slice(b"_FVH");
        Flash::open(volume.try_clone().unwrap(), &empty, Mode::Reading).unwrap()
    }

    fn blank() -> File {
        let volume = tempfile::tempfile().unwrap();
        volume.set_len(NVRAM_BYTES).unwrap();
        volume
    }

    fn send(flash: &mut Flash, offset: usize, bytes: &[u8]) {
        bytes.iter().for_each(|byte| flash.write(offset, *byte).unwrap());
    }

    #[test]
    fn ovmf_finds_a_flash_and_neither_rom_nor_ram() {
        let flash = &mut open(&blank());
        send(flash, 40, &[0x50]);
        assert_eq!(flash.read(40), b'_');
        send(flash, 40, &[READ_STATUS]);
        assert_eq!(flash.read(40), 0);
    }

    #[test]
    fn a_change_is_on_the_volume_when_its_last_command_returns() {
        let volume = blank();
        let flash = &mut open(&volume);
        // The data may look like a command, and may cross into the next block.
        send(flash, 2 * BLOCK - 1, &[PROGRAM, ERASE]);
        send(flash, 2 * BLOCK, &[PROGRAM, PROGRAM, READ]);
        let stored = || [2 * BLOCK - 1, 2 * BLOCK].map(|offset| open(&volume).read(offset));
        assert_eq!(stored(), [ERASE, PROGRAM]);
        send(flash, BLOCK + 9, &[ERASE, READ]);
        assert_eq!(stored(), [ERASE, PROGRAM]);
        send(flash, BLOCK + 9, &[ERASE, CONFIRM_ERASE]);
        assert_eq!(stored(), [0xff, PROGRAM]);
    }

    #[test]
    fn a_store_that_the_guest_has_wiped_starts_empty() {
        let volume = blank();
        let flash = &mut open(&volume);
        send(flash, BLOCK, &[PROGRAM, 7, READ]);
        send(flash, 0, &[ERASE, CONFIRM_ERASE]);
        assert_eq!([40, BLOCK].map(|offset| open(&volume).read(offset)), [b'_', 0xff]);
    }
}
