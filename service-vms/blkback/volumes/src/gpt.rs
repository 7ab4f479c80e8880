//! The two copies of a GPT, read and written so that an update can be cut off anywhere.
//! Trusts nothing on the disk: it may hold anything.
//!
//! One copy is whole at every moment. An update writes the backup, flushes, and then writes the
//! primary. A reader takes the primary unless its entries fail their checksum, and makes both
//! copies the same before anything else is written.

use gpt_disk_types::{
    Crc32, GptHeader, GptPartitionEntry, Guid, LbaLe, MasterBootRecord, U32Le, crc,
};

use crate::medium::{chunks, is_zero};
use crate::{Error, Medium, random_id};

pub const ENTRIES: usize = 128;
const ENTRY_BYTES: usize = size_of::<GptPartitionEntry>();
const ARRAY_BYTES: u64 = (ENTRIES * ENTRY_BYTES) as u64;
/// Volumes start at multiples of this, and as much is left free at each end of the disk.
pub const ALIGNMENT: u64 = 1 << 20;

/// The disk's GUID is this, the format's version, and eight random bytes.
const MAGIC: &[u8; 6] = b"xoarvt";
const VERSION: u16 = 1;
/// Where an MBR's partitions start. What comes before them belongs to a boot loader.
const MBR_PARTITIONS: usize = 446;

#[derive(Clone, Copy)]
enum Copy {
    Primary,
    Backup,
}

pub struct Gpt<M> {
    pub medium: M,
    guid: Guid,
    sectors: u64,
}

impl<M: Medium> Gpt<M> {
    fn new(mut medium: M) -> Result<Self, Error> {
        let bytes = medium.bytes()?;
        if bytes < 4 * ALIGNMENT {
            return Err(Error::TooSmall(bytes));
        }
        Ok(Self { guid: Guid::ZERO, sectors: bytes / medium.sector_size(), medium })
    }

    /// Reads the entries, and finishes or undoes an update that was cut off.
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
        Ok((gpt, entries))
    }

    /// Where volumes may lie, in bytes.
    pub fn usable(&self) -> std::ops::Range<u64> {
        ALIGNMENT..self.ends()[1] / ALIGNMENT * ALIGNMENT
    }

    /// Replaces the entries, after everything that was written before has reached the disk.
    pub fn store(&mut self, entries: &[GptPartitionEntry]) -> Result<(), Error> {
        self.medium.flush()?;
        self.write_copy(Copy::Backup, entries)?;
        self.write_copy(Copy::Primary, entries)
    }

    fn load(&mut self) -> Result<Vec<GptPartitionEntry>, Error> {
        // A backup alone proves nothing: it outlives a filesystem made on the whole disk.
        let Some(header) = self.read_header(Copy::Primary)? else {
            return Err(if self.is_blank()? { Error::Blank } else { Error::Foreign });
        };
        self.guid = header.disk_guid;
        let guid = self.guid.to_bytes();
        match u16::from_le_bytes([guid[6], guid[7]]) {
            _ if !guid.starts_with(MAGIC) => return Err(Error::Foreign),
            ..=VERSION => {}
            newer => return Err(Error::Newer(newer)),
        }
        let (entries, stale) = match (self.read(Copy::Primary)?, self.read(Copy::Backup)?) {
            (Some(primary), Some(backup)) if primary == backup => (primary, None),
            (Some(primary), _) => (primary, Some(Copy::Backup)),
            (None, Some(backup)) => (backup, Some(Copy::Primary)),
            (None, None) => return Err(Error::Damaged("both copies fail their checksum".into())),
        };
        if header.last_usable_lba.to_u64() >= self.sectors {
            return Err(Error::Damaged("it describes a larger disk".into()));
        }
        if let Some(stale) = stale {
            // After a rollback, the good copy may be in the drive's cache only.
            self.medium.flush()?;
            self.write_copy(stale, &entries)?;
        }
        self.protect()?;
        Ok(entries)
    }

    /// The offsets of the first and the last [`ALIGNMENT`] bytes.
    fn ends(&self) -> [u64; 2] {
        [0, self.sectors * self.medium.sector_size() - ALIGNMENT]
    }

    /// Partition tables, filesystems, LVM and RAID all mark one of a disk's ends.
    fn is_blank(&mut self) -> Result<bool, Error> {
        for (offset, length) in self.ends().into_iter().flat_map(|end| chunks(end, ALIGNMENT)) {
            let mut buffer = vec![0; length];
            self.medium.read_at(offset, &mut buffer)?;
            if !is_zero(&buffer) {
                return Ok(false);
            }
        }
        Ok(true)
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

    fn read_header(&mut self, copy: Copy) -> Result<Option<GptHeader>, Error> {
        let sector = self.read_sector(self.place(copy).0)?;
        let header: GptHeader = bytemuck::pod_read_unaligned(&sector[..size_of::<GptHeader>()]);
        let sound = header.calculate_header_crc32() == { header.header_crc32 };
        Ok((sound && header.is_signature_valid()).then_some(header))
    }

    fn read(&mut self, copy: Copy) -> Result<Option<Vec<GptPartitionEntry>>, Error> {
        let Some(header) = self.read_header(copy)? else { return Ok(None) };
        let mut entries = vec![GptPartitionEntry::default(); ENTRIES];
        let offset = self.place(copy).1 * self.medium.sector_size();
        self.medium.read_at(offset, bytemuck::cast_slice_mut(&mut entries))?;
        let sound = checksum(&entries) == { header.partition_entry_array_crc32 };
        Ok((sound && { header.disk_guid } == self.guid).then_some(entries))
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
        let mut sector = self.read_sector(0)?;
        if !sector[MBR_PARTITIONS..].starts_with(wanted) {
            sector[MBR_PARTITIONS..][..wanted.len()].copy_from_slice(wanted);
            self.medium.write_at(0, &sector)?;
            self.medium.flush()?;
        }
        Ok(())
    }
}

fn checksum(entries: &[GptPartitionEntry]) -> Crc32 {
    static CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&Crc32::ALGORITHM);
    Crc32(U32Le::from_u32(CRC.checksum(bytemuck::cast_slice(entries))))
}
