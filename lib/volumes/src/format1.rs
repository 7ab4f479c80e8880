//! Reads a table of format 1, in which each volume is a GPT partition. Checks every entry.

use std::ops::Range;

use gpt_disk_types::GptPartitionEntry;

use crate::gpt::{ALIGNMENT, Gpt, VOLUME_TYPE};
use crate::{Error, Origin, Owner, check_name};

/// Of the 16 attribute bits that GPT leaves to a type, the low 12 count the bytes that the last
/// sector has to spare, and the rest hold the [`State`].
const ATTRIBUTES_SHIFT: u32 = 48;
const SPARE_BITS: u32 = 12;
/// The [`Origin`] fills the bits between those and the three that GPT defines.
const ORIGIN_SHIFT: u32 = ATTRIBUTES_SHIFT - Origin::BITS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Ready,
    /// It was being imported or deleted.
    Unfinished,
    /// This is no volume, but the part of one that had been filled, or the place that one had left.
    Scratch,
}

/// A volume and where it lies, in bytes.
pub struct Partition {
    pub owner: Owner,
    pub id: u64,
    pub name: String,
    pub offset: u64,
    pub bytes: u64,
    pub origin: Origin,
    pub state: State,
}

impl Partition {
    fn decode(entry: &GptPartitionEntry, sector: u64, usable: &Range<u64>) -> Option<Self> {
        let attributes = entry.attributes.0.to_u64() >> ATTRIBUTES_SHIFT;
        let spare = attributes % (1 << SPARE_BITS);
        let states = [State::Ready, State::Unfinished, State::Scratch];
        let offset = entry.starting_lba.to_u64().checked_mul(sector)?;
        let end = entry.ending_lba.to_u64().checked_add(1)?.checked_mul(sector)?;
        let guid = { entry.unique_partition_guid }.to_bytes();
        let name: String = entry.name.chars().collect();
        let sound = { entry.partition_type_guid } == VOLUME_TYPE
            && check_name(&name).is_ok()
            && (usable.start <= offset && offset < end && end <= usable.end)
            && offset % ALIGNMENT == 0
            && spare < sector;
        sound.then_some(())?;
        Some(Self {
            owner: Owner(*guid.last_chunk()?),
            id: u64::from_le_bytes(*guid.first_chunk()?),
            name,
            offset,
            bytes: end - offset - spare,
            origin: Origin((entry.attributes.0.to_u64() >> ORIGIN_SHIFT) % (1 << Origin::BITS)),
            state: *states.get((attributes >> SPARE_BITS) as usize)?,
        })
    }
}

/// Returns the partitions in the order of their places. No two of them overlap.
pub fn partitions(gpt: &Gpt) -> Result<Vec<Partition>, Error> {
    let mut all = Vec::<Partition>::new();
    for (number, entry) in (1..).zip(gpt.entries()).filter(|(_, entry)| entry.is_used()) {
        let damaged = |fault| Error::Damaged(format!("partition {number} {fault}"));
        let new = Partition::decode(entry, gpt.medium.sector_size(), &gpt.usable())
            .ok_or_else(|| damaged("is no volume"))?;
        let overlaps = |old: &Partition| {
            old.offset < new.offset + new.bytes && new.offset < old.offset + old.bytes
        };
        if all.iter().any(overlaps) {
            return Err(damaged("overlaps another"));
        }
        all.push(new);
    }
    all.sort_by_key(|partition| partition.offset);
    Ok(all)
}
