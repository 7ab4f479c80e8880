//! Finds the parts of a disk that may hold filesystems, from its GPT or its MBR.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use inspection::Partition;

use crate::disk::{Error, Result, Version, le};

const SECTOR: u64 = 512;
const MAX_PARTITIONS: u64 = 256;
const PROTECTIVE: u8 = 0xee;
const EXTENDED: [u8; 3] = [0x05, 0x0f, 0x85];

#[derive(Clone, PartialEq)]
pub struct Area {
    pub partition: Partition,
    pub bytes: Range<u64>,
}

/// Returns areas that ascend and do not overlap. A disk with no table is one area.
pub fn areas(disk: &Version) -> Result<Vec<Area>> {
    let entries = mbr(disk, 0)?;
    let mut found = Vec::new();
    if entries.is_empty() {
        return Ok(vec![Area { partition: 0, bytes: 0..disk.bytes() }]);
    } else if entries.iter().any(|entry| entry.kind == PROTECTIVE) {
        gpt(disk, &mut found)?;
    } else {
        for entry in entries {
            match EXTENDED.contains(&entry.kind) {
                true => logical(disk, entry.start, &mut found)?,
                false => found.push(area(entry.number, entry.start, entry.sectors)),
            }
        }
    }
    found.sort_by_key(|area| area.bytes.start);
    let end =
        found.iter().try_fold(SECTOR, |end, it| (it.bytes.start >= end).then_some(it.bytes.end));
    match end {
        Some(end) if end <= disk.bytes() => Ok(found),
        _ => Err(Error::Damaged("partitions that overlap, or lie beyond its end")),
    }
}

fn area(partition: Partition, start: u64, sectors: u64) -> Area {
    let [start, end] = [start, start.saturating_add(sectors)].map(|it| it.saturating_mul(SECTOR));
    Area { partition, bytes: start..end }
}

struct Entry {
    number: Partition,
    kind: u8,
    start: u64,
    sectors: u64,
}

/// Returns the used entries of the table in a sector, and none if it has no table.
fn mbr(disk: &Version, sector: u64) -> Result<Vec<Entry>> {
    let bytes = disk.read(sector * SECTOR, SECTOR as usize)?;
    let slots = bytes[446..510].chunks(16);
    if bytes[510..] != [0x55, 0xaa] || slots.clone().any(|slot| slot[0] & 0x7f != 0) {
        return Ok(Vec::new());
    }
    let entry = |(number, slot): (_, &[u8])| Entry {
        number,
        kind: slot[4],
        start: le::<4>(slot, 8),
        sectors: le::<4>(slot, 12),
    };
    Ok((1..).zip(slots).map(entry).filter(|entry| entry.sectors > 0).collect())
}

/// Follows the chain of tables in the extended partition at `first`.
fn logical(disk: &Version, first: u64, found: &mut Vec<Area>) -> Result<()> {
    let (mut table, mut number) = (first, 4);
    for _ in 0..MAX_PARTITIONS {
        let (links, data): (Vec<_>, Vec<_>) =
            mbr(disk, table)?.into_iter().partition(|entry| EXTENDED.contains(&entry.kind));
        for entry in data {
            number += 1;
            found.push(area(number, table + entry.start, entry.sectors));
        }
        let Some(link) = links.first() else { return Ok(()) };
        table = first + link.start;
    }
    Err(Error::Damaged("an endless chain of partitions"))
}

fn gpt(disk: &Version, found: &mut Vec<Area>) -> Result<()> {
    let header = disk.read(SECTOR, SECTOR as usize)?;
    let (table, count, size) = (le::<8>(&header, 72), le::<4>(&header, 80), le::<4>(&header, 84));
    if !header.starts_with(b"EFI PART") || count > MAX_PARTITIONS || size != 128 {
        return Err(Error::Damaged("a GPT that is none"));
    }
    let entries = disk.read(table.saturating_mul(SECTOR), (count * size) as usize)?;
    for (number, entry) in (1..).zip(entries.chunks(size as usize)) {
        let (first, last) = (le::<8>(entry, 32), le::<8>(entry, 40));
        if entry[..16] != [0; 16] {
            found.push(area(number, first, last.saturating_add(1).saturating_sub(first)));
        }
    }
    Ok(())
}
