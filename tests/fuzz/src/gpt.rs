//! A disk whose table has been edited. Opening it writes to no volume, and whatever is accepted
//! lies inside the disk with no two volumes sharing a byte, also after one more is made.

use std::collections::BTreeMap;
use std::io;
use std::sync::LazyLock;

use volumes::{Error, Medium, Owner, Table};

const SECTOR: usize = 512;
const MIB: u64 = 1 << 20;
const DISK: u64 = 8 * MIB;
/// The primary header, and the sectors of its entries.
const HEADER: u64 = 1;
const ENTRIES: std::ops::Range<u64> = 2..34;
const HEADER_BYTES: usize = 92;

/// The sectors that are not zero.
#[derive(Clone, Default, PartialEq)]
struct Disk(BTreeMap<u64, [u8; SECTOR]>);

impl Medium for &mut Disk {
    fn bytes(&mut self) -> io::Result<u64> {
        Ok(DISK)
    }

    fn sector_size(&self) -> u64 {
        SECTOR as u64
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        assert!(offset + buffer.len() as u64 <= DISK);
        buffer.fill(0);
        let first = offset / SECTOR as u64;
        for (number, sector) in self.0.range(first..first + (buffer.len() / SECTOR) as u64) {
            buffer[(number - first) as usize * SECTOR..][..SECTOR].copy_from_slice(sector);
        }
        Ok(())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        assert!(offset + bytes.len() as u64 <= DISK);
        for (number, sector) in (offset / SECTOR as u64..).zip(bytes.as_chunks().0) {
            if *sector == [0; SECTOR] {
                self.0.remove(&number);
            } else {
                self.0.insert(number, *sector);
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Disk {
    fn sector(&mut self, number: u64) -> &mut [u8; SECTOR] {
        self.0.entry(number).or_insert([0; SECTOR])
    }

    fn volumes_room(&self) -> Vec<(&u64, &[u8; SECTOR])> {
        self.0.range(MIB / SECTOR as u64..(DISK - MIB) / SECTOR as u64).collect()
    }

    fn mend_checksums(&mut self) {
        let mut entries = crc32fast::Hasher::new();
        ENTRIES.for_each(|number| entries.update(self.sector(number)));
        let header = &mut self.sector(HEADER)[..HEADER_BYTES];
        header[88..92].copy_from_slice(&entries.finalize().to_le_bytes());
        header[16..20].fill(0);
        let checksum = crc32fast::hash(header);
        header[16..20].copy_from_slice(&checksum.to_le_bytes());
    }
}

static SOUND: LazyLock<Disk> = LazyLock::new(|| {
    let mut disk = Disk::default();
    let mut table = Table::format(&mut disk, false).unwrap();
    for (owner, name) in [("a", "one"), ("b", "two")] {
        table.import(Owner::named(owner), name, 700, &[1; 700][..]).unwrap();
    }
    disk
});

/// A byte that says whether the checksums are mended, the header, and the first entries.
pub fn open(input: &[u8]) {
    let ([mend], rest) = crate::input::split(input);
    let (header, rest) = crate::input::split::<HEADER_BYTES>(rest);
    let mut disk = SOUND.clone();
    disk.sector(HEADER)[..HEADER_BYTES].copy_from_slice(&header);
    *disk.sector(ENTRIES.start) = crate::input::split(rest).0;
    if mend > 0 {
        disk.mend_checksums();
    }
    let before = disk.clone();
    let refusal = Table::open(&mut disk).err();
    assert!(disk.volumes_room() == before.volumes_room());
    if let Some(refusal) = refusal {
        return assert!(matches!(refusal, Error::Damaged(_)) || disk == before);
    }
    let mut table = Table::open(&mut disk).unwrap();
    let _ = table.import(Owner::named("c"), "new", 1, &[2][..]);
    let mut places = Vec::from_iter(table.extents().map(|it| it.offset..it.offset + it.bytes));
    places.extend([0..MIB, DISK - MIB..DISK]);
    places.sort_by_key(|place| place.start);
    assert!(places.is_sorted_by(|one, next| one.end <= next.start), "{places:?}");
    assert_eq!(places.last().unwrap().end, DISK);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (header, entries) = (&SOUND.0[&HEADER][..HEADER_BYTES], &SOUND.0[&ENTRIES.start][..256]);
    Vec::from([0, 1].map(|mend| [&[mend], header, entries].concat()))
}
