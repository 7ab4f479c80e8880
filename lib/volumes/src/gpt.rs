//! The two copies of a GPT, read and written so that an update can be cut off anywhere.
//! Trusts nothing on the disk: it may hold anything.
//!
//! One copy is whole at every moment. An update writes the backup, flushes, and then writes the
//! primary. A reader takes the primary unless it is damaged, and makes both copies the same before
//! anything else is written.

use gpt_disk_types::{
    Crc32, GptHeader, GptPartitionEntry, GptPartitionType, Guid, LbaLe, MasterBootRecord, U32Le,
    crc, guid,
};

use crate::limits::ENTRIES;
use crate::marks::{MBR_PARTITIONS, contains, other_content};
use crate::medium::is_zero;
use crate::random::random_id;
use crate::{Error, Medium};

const ENTRY_BYTES: usize = size_of::<GptPartitionEntry>();
pub(crate) const VOLUME_TYPE: GptPartitionType =
    GptPartitionType(guid!("b1c7a9e4-6f52-4d0b-9a38-786f61720001"));
const ARRAY_BYTES: u64 = (ENTRIES * ENTRY_BYTES) as u64;
/// Volumes start at multiples of this, and as much is left free at each end of the disk.
pub const ALIGNMENT: u64 = 1 << 20;

/// The disk's GUID is this, the format's version, and eight random bytes.
const MAGIC: &[u8; 6] = b"xoarvt";
pub const VERSION: u16 = 1;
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

pub struct Gpt<M> {
    pub medium: M,
    /// The parts that were found damaged, and have been written anew.
    pub repaired: Vec<&'static str>,
    labelled: bool,
    guid: Guid,
    sectors: u64,
}

impl<M: Medium> Gpt<M> {
    fn new(mut medium: M) -> Result<Self, Error> {
        let bytes = medium.bytes()?;
        if bytes < 4 * ALIGNMENT {
            return Err(Error::TooSmall(bytes));
        }
        let sectors = bytes / medium.sector_size();
        Ok(Self { medium, repaired: Vec::new(), labelled: false, guid: Guid::ZERO, sectors })
    }

    /// Reads the entries, finishes or undoes an update that was cut off, and repairs a copy.
    pub fn open(medium: M) -> Result<(Self, Vec<GptPartitionEntry>), Error> {
        let mut gpt = Self::new(medium)?;
        let entries = gpt.load()?;
        Ok((gpt, entries))
    }

    /// Gives the disk an empty table, unless it has one of ours.
    pub fn format(medium: M, erase: bool) -> Result<(Self, Vec<GptPartitionEntry>), Error> {
        let mut gpt = Self::new(medium)?;
        match gpt.load() {
            Err(Error::Blank) => {}
            Err(Error::Foreign | Error::Newer(_) | Error::Damaged(_)) if erase => {
                for offset in gpt.ends() {
                    gpt.medium.zero(offset, ALIGNMENT)?;
                }
            }
            other => return other.map(|entries| (gpt, entries)),
        }
        let mut guid = [0; 16];
        guid[..6].copy_from_slice(MAGIC);
        guid[6..8].copy_from_slice(&VERSION.to_le_bytes());
        guid[8..].copy_from_slice(&random_id()?.to_le_bytes());
        gpt.guid = Guid::from_bytes(guid);
        gpt.medium.flush()?;
        // The entries are zeros already, so the one sector of the header makes the table.
        gpt.write_copy(Copy::Primary, &[GptPartitionEntry::default(); ENTRIES])?;
        let entries = gpt.load()?;
        gpt.repaired.clear();
        gpt.label()?;
        gpt.medium.flush()?;
        Ok((gpt, entries))
    }

    /// Where volumes may lie, in bytes.
    pub fn usable(&self) -> std::ops::Range<u64> {
        ALIGNMENT..self.ends()[1] / ALIGNMENT * ALIGNMENT
    }

    /// Replaces the entries, after everything that was written before has reached the disk.
    pub fn store(&mut self, entries: &[GptPartitionEntry]) -> Result<(), Error> {
        self.label()?;
        self.medium.flush()?;
        self.write_copy(Copy::Backup, entries)?;
        self.write_copy(Copy::Primary, entries)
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
        self.guid = header.disk_guid;
        let guid = self.guid.to_bytes();
        let version = u16::from_le_bytes([guid[6], guid[7]]);
        if version > VERSION {
            return Err(Error::Newer(version));
        }
        for Found { header, entries, .. } in &mut copies {
            entries.take_if(|_| header.is_none_or(|header| { header.disk_guid } != self.guid));
        }
        let Some(entries) = copies.iter().find_map(|copy| copy.entries.clone()) else {
            return Err(failure.unwrap_or(Error::Damaged("both copies fail their checksum".into())));
        };
        if header.last_usable_lba.to_u64() >= self.sectors {
            return Err(Error::Damaged("it describes a larger disk".into()));
        }
        // After a rollback, what was just read may be in the drive's cache only.
        self.medium.flush()?;
        let names = [(Copy::Primary, "the primary table"), (Copy::Backup, "the backup table")];
        for (found, (copy, name)) in copies.iter().zip(names) {
            let is_damaged = found.entries.is_none() || !found.padded;
            if is_damaged || found.entries.as_ref() != Some(&entries) {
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
        let lists_volumes = |copy| contains(copy, &VOLUME_TYPE.0.to_bytes());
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
            label.resize(LABEL_BYTES.max(self.medium.sector_size() as usize), 0);
            self.medium.write_at(ALIGNMENT - label.len() as u64, &label)?;
            self.medium.write_at(self.ends()[1], &label)?;
            self.labelled = true;
        }
        Ok(())
    }

    /// The offsets of the first and the last [`ALIGNMENT`] bytes.
    fn ends(&self) -> [u64; 2] {
        [0, self.sectors * self.medium.sector_size() - ALIGNMENT]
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
            Copy::Backup => (last, last - ARRAY_BYTES / self.medium.sector_size()),
        }
    }

    fn read_sector(&mut self, sector: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.medium.sector_size() as usize];
        self.medium.read_at(sector * self.medium.sector_size(), &mut bytes)?;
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
        let offset = self.place(copy).1 * self.medium.sector_size();
        self.medium.read_at(offset, bytemuck::cast_slice_mut(&mut entries))?;
        let sound = checksum(&entries) == { header.partition_entry_array_crc32 };
        let (header, entries) = (Some(header), sound.then_some(entries));
        Ok(Found { header, entries, padded: is_zero(padding) })
    }

    fn write_copy(&mut self, copy: Copy, entries: &[GptPartitionEntry]) -> Result<(), Error> {
        let size = self.medium.sector_size();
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
        let size = self.medium.sector_size() as usize;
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
