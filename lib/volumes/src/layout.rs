//! The partitions of a pool's disk. Checks every entry that it reads.
//!
//! The pool finds its blocks by their place on the disk. Its partitions only say which pool the
//! disk belongs to, and keep other tools away from it. So the one volume that a boot loader reads
//! can be a partition too, with a part of the pool's on each side.

use std::ops::Range;

use gpt_disk_types::{
    GptPartitionAttributes, GptPartitionEntry, GptPartitionName, GptPartitionType, Guid, LbaLe,
    U64Le, guid,
};

use crate::gpt::{ALIGNMENT, ENTRIES, Gpt, POOL_TYPE};
use crate::{Error, MAX_DISKS};

/// The host's Toolstack's volume of this name is the last partition of the pool's first disk.
pub const UPDATES: &str = "host-updates";
const UPDATES_TYPE: GptPartitionType =
    GptPartitionType(guid!("b1c7a9e4-6f52-4d0b-9a38-786f61720003"));

/// What a disk says of its pool. It is the GUID of the pool's partitions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Membership {
    pub pool: u64,
    /// The disks count from 0, in the order in which they joined.
    pub index: u8,
    /// This is the page of the first disk at which the store starts. It has 48 bits.
    pub store: u64,
}

impl Membership {
    pub fn of(gpt: &Gpt) -> Result<Self, Error> {
        let mut found = None;
        for (number, entry) in (1..).zip(gpt.entries()).filter(|(_, entry)| entry.is_used()) {
            let guid = u128::from_le_bytes({ entry.unique_partition_guid }.to_bytes());
            let store = (guid >> 80) as u64;
            let claim = Self { pool: guid as u64, index: (guid >> 64) as u8, store };
            let is_ours = [POOL_TYPE, UPDATES_TYPE].contains(&{ entry.partition_type_guid });
            if !is_ours
                || usize::from(claim.index) >= MAX_DISKS
                || *found.get_or_insert(claim) != claim
            {
                return Err(Error::Damaged(format!("partition {number} is no part of the pool")));
            }
        }
        found.ok_or_else(|| Error::Damaged("the pool's partition is gone".into()))
    }

    /// Makes the table say so, unless it does already. `updates` is in bytes.
    pub fn publish(self, gpt: &mut Gpt, updates: Option<Range<u64>>) -> Result<(), Error> {
        let (sector, end) = (gpt.medium.sector_size(), gpt.end_of_partitions());
        let updates = updates.map(|place| place.start..place.end.next_multiple_of(sector));
        let hole = updates.clone().unwrap_or(end..end);
        let mut entries = vec![GptPartitionEntry::default(); ENTRIES];
        for (index, place, kind, name) in [
            (0, ALIGNMENT..hole.start, POOL_TYPE, "xoar-pool"),
            (1, hole.end..end, POOL_TYPE, "xoar-pool"),
            (ENTRIES - 1, hole, UPDATES_TYPE, UPDATES),
        ] {
            let upper = u64::from(self.index) | (index as u64) << 8 | self.store << 16;
            let guid = u128::from(self.pool) | u128::from(upper) << 64;
            let mut label = [0; size_of::<GptPartitionName>()];
            label.iter_mut().step_by(2).zip(name.bytes()).for_each(|(unit, byte)| *unit = byte);
            if !place.is_empty() {
                entries[index] = GptPartitionEntry {
                    partition_type_guid: kind,
                    unique_partition_guid: Guid::from_bytes(guid.to_le_bytes()),
                    starting_lba: LbaLe::from_u64(place.start / sector),
                    ending_lba: LbaLe::from_u64(place.end / sector - 1),
                    attributes: GptPartitionAttributes(U64Le::from_u64(0)),
                    name: GptPartitionName(label),
                };
            }
        }
        if entries == gpt.entries() { Ok(()) } else { gpt.store(entries) }
    }
}
