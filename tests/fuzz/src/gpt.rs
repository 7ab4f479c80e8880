//! A disk whose partition table has been edited. One that is refused keeps every byte between its
//! ends. In one that is accepted no two volumes share a byte, also after one more is made.

use std::sync::LazyLock;

use volumes::{Error, Io, Outcome, Owner, Pool};

use crate::disk::{DISK, Disk, MIB, SECTOR, Sectors};

/// The primary header, and the sectors of its entries.
const HEADER: u64 = 1;
const ENTRIES: std::ops::Range<u64> = 2..34;
const HEADER_BYTES: usize = 92;
/// The version of the format is at this offset in the header.
const VERSION: usize = 62;
const VOLUME_TYPE: [u64; 2] = [0x4d0b_6f52_b1c7_a9e4, 0x0100_7261_6f78_389a];

static SOUND: LazyLock<Sectors> = LazyLock::new(|| {
    let disk = Disk::default();
    let mut pool = Pool::format(disk.clone(), false).unwrap();
    pool.import(Owner::named("a"), "one", 700, &[1; 700][..]).unwrap();
    disk.0.take()
});

fn mend_checksums(sectors: &mut Sectors) {
    let mut entries = crc32fast::Hasher::new();
    ENTRIES.for_each(|number| entries.update(sectors.get(&number).unwrap_or(&[0; SECTOR])));
    let header = &mut sectors.get_mut(&HEADER).unwrap()[..HEADER_BYTES];
    header[88..92].copy_from_slice(&entries.finalize().to_le_bytes());
    header[16..20].fill(0);
    let checksum = crc32fast::hash(header);
    header[16..20].copy_from_slice(&checksum.to_le_bytes());
}

/// A byte that says whether the checksums are mended, the header, and the first entries.
pub fn open(input: &[u8]) {
    let ([mend], rest) = crate::input::split(input);
    let (header, rest) = crate::input::split::<HEADER_BYTES>(rest);
    let mut before = SOUND.clone();
    before.get_mut(&HEADER).unwrap()[..HEADER_BYTES].copy_from_slice(&header);
    before.insert(ENTRIES.start, crate::input::split(rest).0);
    if mend > 0 {
        mend_checksums(&mut before);
    }
    let disk = Disk::holding(before.clone());
    let mut pool = match Pool::open(disk.clone()) {
        Ok(pool) => pool,
        // Two partitions of one name show only in the middle of a conversion.
        Err(Error::Damaged(fault)) if fault.contains("are called") => return,
        Err(refusal) => {
            let (after, room) = (disk.0.take(), MIB / SECTOR as u64..(DISK - MIB) / SECTOR as u64);
            assert!(after.range(room.clone()).eq(before.range(room)));
            let may_repair =
                matches!(refusal, Error::Damaged(_) | Error::MissingDisk(_) | Error::Blank);
            return assert!(may_repair || after == before);
        }
    };
    let _ = pool.import(Owner::named("c"), "new", 1, &[2][..]);
    let mut marked = Vec::new();
    for owner in pool.owners().unwrap() {
        for volume in pool.volumes(owner).unwrap() {
            let key = pool.find(owner, &volume.name).unwrap().0;
            marked.extend([0, volume.bytes - 1].map(|offset| (key, offset)));
        }
    }
    marked.dedup();
    for write in [true, false] {
        for (mark, &(volume, offset)) in (1..).zip(&marked) {
            let data = &mut [if write { mark } else { 0 }];
            assert_eq!(pool.serve(&mut [Io { volume, write, offset, data }]), [Outcome::Done]);
            assert_eq!(*data, [mark]);
        }
    }
}

/// The table of a pool, and one of format 1 with two volumes.
pub fn seeds() -> Vec<Vec<u8>> {
    let (header, entries) = (&SOUND[&HEADER][..HEADER_BYTES], &SOUND[&ENTRIES.start][..256]);
    let mut old = [&[1], header].concat();
    old[1 + VERSION] = 1;
    for (id, first) in [(1, 2048), (2, 4096)] {
        let words =
            [VOLUME_TYPE[0], VOLUME_TYPE[1], id, 7, first, first + 9, 0, u64::from(b'a') + id];
        old.extend(words.map(u64::to_le_bytes).as_flattened().iter().chain(&[0; 64]));
    }
    vec![[&[0], header, entries].concat(), [&[1], header, entries].concat(), old]
}
