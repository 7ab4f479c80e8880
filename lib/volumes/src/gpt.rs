//! The two copies of a GPT, read and written so that an update can be cut off anywhere.
//! Trusts nothing on the disk: it may hold anything.
//!
//! One copy is whole at every moment. An update writes the backup, flushes, and then writes the
//! primary. A reader takes the primary unless it is damaged, and makes both copies the same before
//! anything else is written.

use std::ops::Range;

use gpt_disk_types::{
    Crc32, GptHeader, GptPartitionEntry, GptPartitionType, Guid, LbaLe, MasterBootRecord, U32Le,
    crc, guid,
};

use crate::disks::OFFSET_BITS;
use crate::marks::{MBR_PARTITIONS, contains, other_content};
use crate::medium::is_zero;
use crate::random::random_id;
use crate::{Error, Medium};

/// A table has room for this many partitions.
pub const ENTRIES: usize = 128;
const ENTRY_BYTES: usize = size_of::<GptPartitionEntry>();
/// This is the type of a volume in format 1.
pub const VOLUME_TYPE: GptPartitionType =
    GptPartitionType(guid!("b1c7a9e4-6f52-4d0b-9a38-786f61720001"));
pub const POOL_TYPE: GptPartitionType =
    GptPartitionType(guid!("b1c7a9e4-6f52-4d0b-9a38-786f61720002"));
const ARRAY_BYTES: u64 = (ENTRIES * ENTRY_BYTES) as u64;
/// No volume has a block within this many bytes of either end of the disk.
pub const ALIGNMENT: u64 = 1 << 20;

/// The disk's GUID is this, the format's version, and eight random bytes.
const MAGIC: &[u8; 6] = b"xoarvt";
/// This is the version that is written. With version 0, a disk is about to join a pool.
pub const FORMAT: u16 = 2;
/// A copy lies within this many bytes of its end of the disk, whatever the sectors' size.
const COPY_BYTES: usize = 32 << 10;
/// The disk's GUID also lies far from both copies, on the inner side of each end, in a block of
/// this size. It shows that a disk is ours when nothing is left of either copy.
const LABEL_BYTES: usize = 4096;

#[derive(Clone, Copy)]
enum Copy {
    Primary,
    Backup,
}

/// The parts of a copy that pass their checksums.
#[derive(Default)]
struct Found {
    header: Option<GptHeader>,
    entries: Option<Vec<GptPartitionEntry>>,
    /// The rest of the header's sector is zeros, as it should be.
    padded: bool,
}

impl Found {
    fn our_header(&self) -> Option<GptHeader> {
        self.header.filter(|header| { header.disk_guid }.to_bytes().starts_with(MAGIC))
    }
}

fn version_of(guid: Guid) -> u16 {
    u16::from_le_bytes([guid.to_bytes()[6], guid.to_bytes()[7]])
}

fn with_version(guid: Guid, version: u16) -> Guid {
    let mut bytes = guid.to_bytes();
    bytes[6..8].copy_from_slice(&version.to_le_bytes());
    Guid::from_bytes(bytes)
}

pub struct Gpt {
    pub medium: Box<dyn Medium>,
    /// The parts that were found damaged, and have been written anew.
    pub repaired: Vec<&'static str>,
    entries: Vec<GptPartitionEntry>,
    labelled: bool,
    guid: Guid,
    sectors: u64,
    sector_size: u64,
}

impl Gpt {
    fn new(mut medium: Box<dyn Medium>) -> Result<Self, Error> {
        let (bytes, sector_size) = (medium.bytes()?, medium.sector_size());
        if bytes < 4 * ALIGNMENT {
            return Err(Error::TooSmall(bytes));
        }
        let (repaired, entries, sectors) = (Vec::new(), Vec::new(), bytes / sector_size);
        Ok(Self {
            medium,
            repaired,
            entries,
            labelled: false,
            guid: Guid::ZERO,
            sectors,
            sector_size,
        })
    }

    /// Reads the entries, finishes or undoes an update that was cut off, and repairs a copy.
    pub fn open(medium: Box<dyn Medium>) -> Result<Self, Error> {
        let mut gpt = Self::new(medium)?;
        gpt.entries = gpt.load()?;
        Ok(gpt)
    }

    /// Makes a disk blank, whatever it holds.
    pub fn erase(medium: Box<dyn Medium>) -> Result<(), Error> {
        let mut gpt = Self::new(medium)?;
        for offset in gpt.ends() {
            gpt.medium.zero(offset, ALIGNMENT)?;
        }
        Ok(gpt.medium.flush()?)
    }

    /// Gives a blank disk an empty table of version 0. Any other disk is opened.
    pub fn format(medium: Box<dyn Medium>) -> Result<Self, Error> {
        let mut gpt = Self::new(medium)?;
        match gpt.load() {
            Err(Error::Blank) => {}
            other => return other.map(|entries| Self { entries, ..gpt }),
        }
        let mut guid = [0; 16];
        guid[..6].copy_from_slice(MAGIC);
        guid[8..].copy_from_slice(&random_id()?.to_le_bytes());
        gpt.guid = Guid::from_bytes(guid);
        // The entries are zeros already, so the one sector of the header makes the table.
        gpt.write_copy(Copy::Primary, &[GptPartitionEntry::default(); ENTRIES])?;
        gpt.entries = gpt.load()?;
        gpt.repaired.clear();
        Ok(gpt)
    }

    pub fn entries(&self) -> &[GptPartitionEntry] {
        &self.entries
    }

    pub fn version(&self) -> u16 {
        version_of(self.guid)
    }

    pub fn bytes(&self) -> u64 {
        self.sectors * self.sector_size
    }

    /// Where volumes may lie, in bytes.
    pub fn usable(&self) -> Range<u64> {
        ALIGNMENT..(self.ends()[1] / ALIGNMENT * ALIGNMENT).min(1 << OFFSET_BITS)
    }

    /// The bytes of the first and the last MiB that neither a copy nor a label needs.
    pub fn margins(&self) -> [Range<u64>; 2] {
        let (copy, label) = (COPY_BYTES as u64, LABEL_BYTES as u64);
        [copy..ALIGNMENT - label, self.ends()[1] + label..self.bytes() - copy]
    }

    /// No partition may go beyond this offset.
    pub fn end_of_partitions(&self) -> u64 {
        self.place(Copy::Backup).1 * self.sector_size
    }

    /// Replaces the entries and makes the version [`FORMAT`], after everything that was written
    /// before has reached the disk.
    pub fn store(&mut self, entries: Vec<GptPartitionEntry>) -> Result<(), Error> {
        self.guid = with_version(self.guid, FORMAT);
        self.label()?;
        self.medium.flush()?;
        self.write_copy(Copy::Backup, &entries)?;
        self.write_copy(Copy::Primary, &entries)?;
        self.entries = entries;
        Ok(())
    }

    fn load(&mut self) -> Result<Vec<GptPartitionEntry>, Error> {
        let copies = [Copy::Primary, Copy::Backup].map(|copy| self.read(copy));
        let failure = copies.iter().find_map(|copy| copy.as_ref().err().cloned());
        let mut copies = copies.map(Result::unwrap_or_default);
        let is_foreign = copies[0].header.is_some();
        let header = match copies.each_ref().map(Found::our_header) {
            [Some(header), _] => header,
            [None, Some(header)] => self.check_start(is_foreign).map(|()| header)?,
            [None, None] => return Err(failure.map_or_else(|| self.diagnose(is_foreign), Ok)?),
        };
        let version = version_of(header.disk_guid);
        if version > FORMAT {
            return Err(Error::Newer(version));
        }
        // The copies' versions differ while a conversion is being committed.
        let is_same_disk = |other: GptHeader| {
            with_version(other.disk_guid, version) == { header.disk_guid }
                && version_of(other.disk_guid) <= FORMAT
        };
        for Found { header, entries, .. } in &mut copies {
            entries.take_if(|_| !header.is_some_and(is_same_disk));
        }
        let whole = |copy: &Found| Some((copy.header?.disk_guid, copy.entries.clone()?));
        let Some((guid, entries)) = copies.iter().find_map(whole) else {
            return Err(failure.unwrap_or(Error::Damaged("both copies fail their checksum".into())));
        };
        self.guid = guid;
        if header.last_usable_lba.to_u64() >= self.sectors {
            return Err(Error::Damaged("it describes a larger disk".into()));
        }
        // After a rollback, what was just read may be in the drive's cache only.
        self.medium.flush()?;
        let names = [(Copy::Primary, "the primary table"), (Copy::Backup, "the backup table")];
        for (found, (copy, name)) in copies.iter().zip(names) {
            let is_damaged = found.entries.is_none() || !found.padded;
            if is_damaged || whole(found).is_none_or(|found| found.0 != guid || found.1 != entries)
            {
                self.write_copy(copy, &entries)?;
            }
            self.repaired.extend(is_damaged.then_some(name));
        }
        self.protect()?;
        Ok(entries)
    }

    /// A backup can outlive a filesystem made on the whole disk, which a repair would harm.
    fn check_start(&mut self, has_other_table: bool) -> Result<(), Error> {
        let start = self.read_end(0).unwrap_or_default();
        match other_content(&start).or(has_other_table.then_some("another partition table")) {
            Some(other) => Err(Error::Damaged(format!("{other} lies over its primary copy"))),
            None => Ok(()),
        }
    }

    /// Says why a disk has no header of ours. Partition tables, filesystems, LVM and RAID all mark
    /// one of a disk's ends.
    fn diagnose(&mut self, has_other_table: bool) -> Result<Error, Error> {
        let (start, end) = (self.read_end(0)?, self.read_end(self.ends()[1])?);
        if is_zero(&start) && is_zero(&end) {
            return Ok(Error::Blank);
        }
        let (primary, backup) = (&start[..COPY_BYTES], &end[end.len() - COPY_BYTES..]);
        let lists_volumes =
            |copy| [VOLUME_TYPE, POOL_TYPE].iter().any(|it| contains(copy, &it.0.to_bytes()));
        let places = [primary, backup, &start[start.len() - LABEL_BYTES..], &end[..LABEL_BYTES]];
        let is_marked = places.iter().any(|place| contains(place, MAGIC)) || lists_volumes(backup);
        let is_ours = lists_volumes(primary) || is_marked && !has_other_table;
        Ok(if is_ours && other_content(&start).is_none() {
            Error::Damaged("neither copy has its header".into())
        } else {
            Error::Foreign
        })
    }

    fn label(&mut self) -> Result<(), Error> {
        if !self.labelled {
            let mut label = self.guid.to_bytes().to_vec();
            label.resize(LABEL_BYTES.max(self.sector_size as usize), 0);
            self.medium.write_at(ALIGNMENT - label.len() as u64, &label)?;
            self.medium.write_at(self.ends()[1], &label)?;
            self.labelled = true;
        }
        Ok(())
    }

    /// The offsets of the first and the last [`ALIGNMENT`] bytes.
    fn ends(&self) -> [u64; 2] {
        [0, self.bytes() - ALIGNMENT]
    }

    fn read_end(&mut self, offset: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; ALIGNMENT as usize];
        self.medium.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// The sectors of a copy's header and of its entries.
    fn place(&self, copy: Copy) -> (u64, u64) {
        let last = self.sectors - 1;
        match copy {
            Copy::Primary => (1, 2),
            Copy::Backup => (last, last - ARRAY_BYTES / self.sector_size),
        }
    }

    fn read_sector(&mut self, sector: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.sector_size as usize];
        self.medium.read_at(sector * self.sector_size, &mut bytes)?;
        Ok(bytes)
    }

    fn read(&mut self, copy: Copy) -> Result<Found, Error> {
        let sector = self.read_sector(self.place(copy).0)?;
        let (header, padding) = sector.split_at(size_of::<GptHeader>());
        let header: GptHeader = bytemuck::pod_read_unaligned(header);
        if header.calculate_header_crc32() != { header.header_crc32 }
            || !header.is_signature_valid()
        {
            return Ok(Found::default());
        }
        let mut entries = vec![GptPartitionEntry::default(); ENTRIES];
        let offset = self.place(copy).1 * self.sector_size;
        self.medium.read_at(offset, bytemuck::cast_slice_mut(&mut entries))?;
        let sound = checksum(&entries) == { header.partition_entry_array_crc32 };
        let (header, entries) = (Some(header), sound.then_some(entries));
        Ok(Found { header, entries, padded: is_zero(padding) })
    }

    fn write_copy(&mut self, copy: Copy, entries: &[GptPartitionEntry]) -> Result<(), Error> {
        let size = self.sector_size;
        let (header_sector, entries_sector) = self.place(copy);
        let mut header = GptHeader {
            my_lba: LbaLe::from_u64(header_sector),
            alternate_lba: LbaLe::from_u64(self.sectors - header_sector),
            first_usable_lba: LbaLe::from_u64(ALIGNMENT / size),
            last_usable_lba: LbaLe::from_u64(self.place(Copy::Backup).1 - 1),
            disk_guid: self.guid,
            partition_entry_lba: LbaLe::from_u64(entries_sector),
            number_of_partition_entries: U32Le::from_u32(ENTRIES as u32),
            size_of_partition_entry: U32Le::from_u32(ENTRY_BYTES as u32),
            partition_entry_array_crc32: checksum(entries),
            ..GptHeader::default()
        };
        header.update_header_crc32();
        let mut sector = bytemuck::bytes_of(&header).to_vec();
        sector.resize(size as usize, 0);
        self.medium.write_at(entries_sector * size, bytemuck::cast_slice(entries))?;
        self.medium.write_at(header_sector * size, &sector)?;
        Ok(self.medium.flush()?)
    }

    /// Writes the protective MBR, without which other tools ignore the GPT.
    fn protect(&mut self) -> Result<(), Error> {
        let mbr = MasterBootRecord::protective_mbr(self.sectors);
        let wanted = &bytemuck::bytes_of(&mbr)[MBR_PARTITIONS..];
        let size = self.sector_size as usize;
        let mut sector = self.read_sector(0).unwrap_or_else(|_| vec![0; size]);
        if !sector[MBR_PARTITIONS..].starts_with(wanted) {
            sector[MBR_PARTITIONS..][..wanted.len()].copy_from_slice(wanted);
            self.medium.write_at(0, &sector)?;
            self.medium.flush()?;
            self.repaired.push("the protective MBR");
        }
        Ok(())
    }
}

fn checksum(entries: &[GptPartitionEntry]) -> Crc32 {
    static CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&Crc32::ALGORITHM);
    Crc32(U32Le::from_u32(CRC.checksum(bytemuck::cast_slice(entries))))
}
