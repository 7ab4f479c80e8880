//! The volume that holds a host's updates. BlkBack is trusted to store it, and with nothing else.
//!
//! | From | Content |
//! |---|---|
//! | Sector 0 | The [`Label`] |
//! | Sector 1 | The [`Slots`] |
//! | 1 MiB, 256 MiB | Slots A and B |

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use crate::{Error, Head, Slot, Slots, cpio};

pub const VOLUME_BYTES: u64 = 512 << 20;
pub const SLOT_BYTES: u64 = 255 << 20;
pub(crate) const SECTOR: usize = 512;
const SLOT_STARTS: [u64; 2] = [1 << 20, 256 << 20];
/// A volume with only zeros in this much of its start holds no file system and no table.
const BLANK_BYTES: usize = 128 << 10;
/// This much of an update may wait in the Toolstack's small memory.
const MAX_DIRTY: u64 = 8 << 20;

/// Returns a GRUB environment block of one sector.
pub(crate) fn environment_block<'a>(
    values: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Vec<u8> {
    let lines =
        String::from_iter(values.into_iter().map(|(key, value)| format!("{key}={value}\n")));
    format!("{:#<SECTOR$}", format!("# GRUB Environment Block\n{lines}")).into()
}

/// The volume's first sector, by which the boot medium knows it.
///
/// GRUB writes only to files, so this is the start of a cpio archive whose file `slots` is the next
/// sector. It holds a token that only the host's Toolstack and its BlkBack get to see, so that no
/// guest and no other BlkBack can pass a volume off as this one.
#[derive(Clone)]
pub struct Label(pub(crate) Vec<u8>);

impl Label {
    /// Its first file, whose name has the volume's format.
    const TOKEN: &str = "xoar-updates-1";
    const SLOTS: &str = "slots";

    pub fn new(token: &[u8; 32]) -> Self {
        let room = SECTOR - cpio::header_bytes(Self::TOKEN) - cpio::header_bytes(Self::SLOTS);
        let token = format!("{:room$}", hex::encode(token));
        let mut archive =
            cpio::archive([(Self::TOKEN, token.as_bytes()), (Self::SLOTS, &[0; SECTOR])]);
        archive.truncate(SECTOR);
        Self(archive)
    }

    fn has_kind_of(&self, sector: &[u8]) -> bool {
        sector.starts_with(&self.0[..cpio::header_bytes(Self::TOKEN)])
    }
}

pub trait Disk {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn flush(&self) -> io::Result<()>;
}

impl Disk for File {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn flush(&self) -> io::Result<()> {
        self.sync_data()
    }
}

pub struct Volume<D = File> {
    disk: D,
    label: Label,
    slots: Slots,
}

impl<D: Disk> Volume<D> {
    /// A volume that is blank, or that served a medium with other keys, has no updates.
    pub fn open(disk: D, label: Label) -> Result<Self, Error> {
        let mut start = vec![0; BLANK_BYTES];
        disk.read(0, &mut start)?;
        let slots = match start.strip_prefix(&label.0[..]) {
            Some(rest) => Slots::decode(&rest[..SECTOR]),
            None if label.has_kind_of(&start) || start.iter().all(|byte| *byte == 0) => {
                Slots::default()
            }
            None => return Err(Error::ForeignVolume),
        };
        let volume = Self { disk, label, slots };
        if !start.starts_with(&volume.label.0) {
            // The label comes first, so that a volume never looks like other data.
            volume.disk.write(0, &volume.label.0)?;
            volume.disk.flush()?;
            volume.save(&volume.slots)?;
        }
        Ok(volume)
    }

    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    /// A change takes effect only once it is on the disk.
    pub fn change<R>(
        &mut self,
        change: impl FnOnce(&mut Slots) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let mut slots = self.slots.clone();
        let result = change(&mut slots)?;
        if slots != self.slots {
            self.save(&slots)?;
            self.slots = slots;
        }
        Ok(result)
    }

    fn save(&self, slots: &Slots) -> io::Result<()> {
        self.disk.write(SECTOR as u64, &slots.encode())?;
        self.disk.flush()
    }

    /// Stores the update that starts with `head` for the next boot. Its slot counts as empty until
    /// it is whole, and the slot of the `running` image is never written.
    pub fn store(
        &mut self,
        head: &Head,
        rest: impl Read,
        running: Option<Slot>,
    ) -> Result<(), Error> {
        let slot = self.change(|slots| Ok(slots.vacate(running)))?;
        let (mut offset, mut dirty) = (SLOT_STARTS[slot as usize], 0);
        let mut write = |bytes: &[u8]| {
            self.disk.write(offset, bytes)?;
            offset += bytes.len() as u64;
            dirty += bytes.len() as u64;
            if dirty >= MAX_DIRTY {
                self.disk.flush()?;
                dirty = 0;
            }
            Ok(())
        };
        write(&head.bytes)?;
        head.copy_rest(rest, write)?;
        self.disk.flush()?;
        self.change(|slots| {
            slots.add(slot, head.manifest().image.clone(), running);
            Ok(())
        })
    }
}
