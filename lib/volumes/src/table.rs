//! Volumes as GPT entries, and the free space between them. Checks every entry that it reads.

use std::ops::Range;

use gpt_disk_types::{
    GptPartitionAttributes, GptPartitionEntry, GptPartitionName, Guid, LbaLe, U64Le,
};
use sha2::{Digest, Sha256};

use crate::gpt::{ALIGNMENT, Gpt, VOLUME_TYPE};
use crate::limits::ENTRIES;
use crate::{Error, MAX_NAME, Medium, Origin, check_name};

/// Of the 16 attribute bits that GPT leaves to a type, the low 12 count the bytes that the last
/// sector has to spare, and the rest hold the [`State`].
const ATTRIBUTES_SHIFT: u32 = 48;
const SPARE_BITS: u32 = 12;
/// The [`Origin`] fills the bits between those and the three that GPT defines.
const ORIGIN_SHIFT: u32 = ATTRIBUTES_SHIFT - Origin::BITS;

/// A Toolstack, by the start of the SHA-256 of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner([u8; 8]);

impl Owner {
    pub fn named(toolstack: &str) -> Self {
        let hash = Sha256::digest(toolstack);
        Self(std::array::from_fn(|index| hash[index]))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Ready = 0,
    /// It is being imported or deleted, and no guest can use it.
    Unfinished = 1,
    /// No volume: the part of one that has been filled so far, or the place that one has left.
    Scratch = 2,
}

/// Where a volume lies, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub owner: Owner,
    pub id: u64,
    pub name: String,
    pub offset: u64,
    pub bytes: u64,
    pub origin: Origin,
    pub(crate) state: State,
}

impl Extent {
    pub fn is_complete(&self) -> bool {
        self.state == State::Ready
    }

    fn encode(&self, sector: u64) -> GptPartitionEntry {
        let rounded = self.bytes.next_multiple_of(sector);
        let attributes = (rounded - self.bytes) | (self.state as u64) << SPARE_BITS;
        let origin = (self.origin.0 % (1 << Origin::BITS)) << ORIGIN_SHIFT;
        let attributes = attributes << ATTRIBUTES_SHIFT | origin;
        let mut guid = [0; 16];
        guid[..8].copy_from_slice(&self.id.to_le_bytes());
        guid[8..].copy_from_slice(&self.owner.0);
        // Names are ASCII, and the longest leaves no room for a terminator.
        let mut label = [0; 2 * MAX_NAME];
        label.iter_mut().step_by(2).zip(self.name.bytes()).for_each(|(unit, byte)| *unit = byte);
        GptPartitionEntry {
            partition_type_guid: VOLUME_TYPE,
            unique_partition_guid: Guid::from_bytes(guid),
            starting_lba: LbaLe::from_u64(self.offset / sector),
            ending_lba: LbaLe::from_u64((self.offset + rounded) / sector - 1),
            attributes: GptPartitionAttributes(U64Le::from_u64(attributes)),
            name: GptPartitionName(label),
        }
    }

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

/// A disk's room for volumes, in bytes.
pub struct Space {
    pub free: u64,
    /// The largest volume that would fit.
    pub largest: u64,
}

/// The volumes on one disk.
pub struct Table<M> {
    pub(crate) gpt: Gpt<M>,
    /// By partition number.
    slots: Vec<Option<Extent>>,
}

impl<M: Medium> Table<M> {
    /// Never writes to a disk that has no table of ours.
    pub fn open(medium: M) -> Result<Self, Error> {
        Self::decode(Gpt::open(medium)?)
    }

    /// Gives a blank disk a table, or with `erase` any disk that has no readable table of ours.
    /// A disk that has one is opened.
    pub fn format(medium: M, erase: bool) -> Result<Self, Error> {
        Self::decode(Gpt::format(medium, erase)?)
    }

    fn decode((gpt, entries): (Gpt<M>, Vec<GptPartitionEntry>)) -> Result<Self, Error> {
        let mut slots = Vec::<Option<Extent>>::with_capacity(ENTRIES);
        for (number, entry) in (1..).zip(&entries) {
            let damaged = |fault| Error::Damaged(format!("partition {number} {fault}"));
            if !entry.is_used() {
                slots.push(None);
                continue;
            }
            let new = Extent::decode(entry, gpt.medium.sector_size(), &gpt.usable())
                .ok_or_else(|| damaged("is no volume"))?;
            let overlaps = |old: &Extent| {
                old.offset < new.offset + new.bytes && new.offset < old.offset + old.bytes
            };
            if slots.iter().flatten().any(overlaps) {
                return Err(damaged("overlaps another"));
            }
            slots.push(Some(new));
        }
        Ok(Self { gpt, slots })
    }

    pub fn medium(&self) -> &M {
        &self.gpt.medium
    }

    /// The parts of the table that opening it has repaired. Each is given once.
    pub fn take_repairs(&mut self) -> Vec<&'static str> {
        std::mem::take(&mut self.gpt.repaired)
    }

    /// Every owner's volumes.
    pub fn extents(&self) -> impl Iterator<Item = &Extent> {
        self.slots.iter().flatten().filter(|extent| extent.state != State::Scratch)
    }

    /// Another owner's volume is not found, just as one that does not exist.
    pub fn find(&self, owner: Owner, name: &str) -> Result<&Extent, Error> {
        check_name(name)?;
        let mut own = self.extents().filter(|extent| extent.owner == owner);
        own.find(|extent| extent.name == name).ok_or_else(|| Error::NotFound(name.into()))
    }

    pub fn space(&self) -> Space {
        let sizes = || self.gaps().into_iter().map(|gap| gap.end - gap.start);
        Space { free: sizes().sum(), largest: sizes().max().unwrap_or(0) }
    }

    /// The id of the long request that was under way, if any.
    pub fn unfinished(&self) -> Option<u64> {
        self.scratch().map(|scratch| scratch.id)
    }

    pub(crate) fn scratch(&self) -> Option<&Extent> {
        self.slots.iter().flatten().find(|extent| extent.state == State::Scratch)
    }

    /// The free ranges. Scratch counts as free, as it is cleared before any new allocation.
    pub(crate) fn gaps(&self) -> Vec<Range<u64>> {
        let usable = self.gpt.usable();
        let mut used: Vec<_> = self.extents().map(|e| (e.offset, e.offset + e.bytes)).collect();
        used.sort_unstable();
        used.push((usable.end, usable.end));
        let mut start = usable.start;
        let gap_before = |(offset, end): (u64, u64)| {
            std::mem::replace(&mut start, end.next_multiple_of(ALIGNMENT))..offset
        };
        used.into_iter().map(gap_before).filter(|gap| !gap.is_empty()).collect()
    }

    /// Removes `old` and adds `new`, all or nothing.
    pub(crate) fn replace(
        &mut self,
        old: Option<&Extent>,
        new: Option<&Extent>,
    ) -> Result<(), Error> {
        self.replace_all(&[(old, new)])
    }

    /// Makes several replacements in one update.
    pub(crate) fn replace_all(
        &mut self,
        changes: &[(Option<&Extent>, Option<&Extent>)],
    ) -> Result<(), Error> {
        let mut slots = self.slots.clone();
        for &(old, new) in changes.iter().filter(|change| **change != (None, None)) {
            let slot = slots.iter_mut().find(|slot| slot.as_ref() == old);
            *slot.ok_or(Error::TooMany)? = new.cloned();
        }
        let is_updates = |it: &Extent| it.name == crate::UPDATES && it.is_complete();
        if let Some(at) = slots.iter().rposition(|slot| slot.as_ref().is_some_and(is_updates)) {
            slots.swap(at, ENTRIES - 1);
        }
        let sector = self.gpt.medium.sector_size();
        let encode = |slot: &Option<Extent>| slot.as_ref().map(|extent| extent.encode(sector));
        let entries: Vec<_> = slots.iter().map(encode).map(Option::unwrap_or_default).collect();
        self.gpt.store(&entries)?;
        self.slots = slots;
        Ok(())
    }
}
