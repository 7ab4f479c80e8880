//! A record in Xen's ring, whose text a Builder chose, and a spool that its BlkBack has edited.

use std::fs::File;
use std::os::unix::fs::FileExt;

use audit_db::spool::Spool;
use audit_db::{Kind, Record};
use xen_abi::{Party, sys};

const SLOTS: u32 = 6;

fn volume() -> File {
    let file = crate::input::file_in_memory();
    file.set_len(Spool::bytes_for(SLOTS)).unwrap();
    file
}

fn open(volume: &File) -> Result<Spool, audit_db::spool::Error> {
    Spool::open(volume.try_clone().unwrap(), b"secret", &[])
}

fn from_xen(input: &[u8]) -> Record {
    const TEXT: usize = sys::XOAR_NAME_SIZE as usize;
    let (number, rest) = crate::input::split(input);
    let (number, mut texts) = (u64::from_le_bytes(number), rest.chunks(TEXT));
    let mut text = || crate::input::split(texts.next().unwrap_or_default()).0.map(u8::cast_signed);
    let (domid, vm_class) = (number as u16, number as u8);
    let [actor, subject, object] =
        [(); 3].map(|()| Party { serial: number, domid, vm_class, pad: [0; 5], name: text() });
    let record = xen_abi::Record {
        sequence: number,
        wallclock_ns: number,
        kind: number as u32,
        count: number as u32,
        actor,
        subject,
        object,
        image_hash: [vm_class; _],
        detail: text(),
    };
    Record::from_xen([1; 16], &record)
}

/// One record that the spool or PostgreSQL could not take would hold up all that follow it.
pub fn record(input: &[u8]) {
    let (record, volume) = (from_xen(input), volume());
    let parties = [&record.actor, &record.subject, &record.object].into_iter().flatten();
    assert!(parties.map(|it| &it.name).chain([&record.detail]).all(|text| !text.contains('\0')));
    assert_eq!(open(&volume).unwrap().add(std::slice::from_ref(&record)).unwrap(), 1);
    assert_eq!(open(&volume).unwrap().oldest(2).unwrap(), [record]);
}

pub fn record_seeds() -> Vec<Vec<u8>> {
    vec![
        [&[2, 0, 0, 0, 0, 0, 0, 0][..], b"web\0"].concat(),
        [[0xff; 8].into(), "é".repeat(128).into_bytes()].concat(),
    ]
}

/// Each edit has four bytes: how, a sector, and then a place and a byte, or a sector to copy.
/// The spool is refused, or gives records that were added, in their order.
pub fn spool(edits: &[u8]) {
    let numbered = |sequence| Record { sequence, kind: Kind(2), ..from_xen(&[1]) };
    let (volume, records) = (volume(), Vec::from_iter((0..8).map(numbered)));
    let mut spool = open(&volume).unwrap();
    spool.add(&records[..5]).unwrap();
    spool.remove(3).unwrap();
    spool.add(&records[5..]).unwrap();

    let offset = |sector: u8| match u32::from(sector) % (SLOTS + 2) {
        header @ ..2 => u64::from(header) * 4096,
        slot => Spool::bytes_for(slot - 2),
    };
    for &[how, sector, place, byte] in edits.as_chunks().0 {
        let mut bytes = [0; 512];
        match how % 4 {
            0 => {}
            1 => volume.read_exact_at(&mut bytes, offset(place)).unwrap(),
            half => {
                volume.read_exact_at(&mut bytes, offset(sector)).unwrap();
                bytes[usize::from(half - 2) * 256 + usize::from(place)] = byte;
            }
        }
        volume.write_all_at(&bytes, offset(sector)).unwrap();
    }
    let found = open(&volume).and_then(|spool| spool.oldest(100)).unwrap_or_default();
    let mut later = records.iter();
    assert!(found.iter().all(|record| later.any(|added| added == record)));
    assert!(edits.len() >= 4 || found == records[3..]);
}

pub fn spool_seeds() -> Vec<Vec<u8>> {
    vec![vec![2, 0, 12, 9], vec![1, 5, 6, 0, 3, 7, 250, 1], vec![0, 1, 0, 0]]
}
