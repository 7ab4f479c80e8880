//! What a Toolstack and BlkBack say about volumes, in XenStore.
//!
//! Toolstack `T` writes `backend/volumes/T/<id>/request` in BlkBack's home, as JSON and with a
//! random id. BlkBack writes `reply` beside it, in postcard's encoding so that a page of a list is
//! long, and `T` removes both. A rollback can come between doing and answering, so every request
//! gives the same result when it is carried out twice. Each changes all of its volumes or none.

use serde::{Deserialize, Serialize};

use crate::{Error, Origin, Stamp};

/// This lies below BlkBack's home.
pub const DIRECTORY: &str = "backend/volumes";
pub const REQUEST: &str = "request";
pub const REPLY: &str = "reply";
/// While a long request goes on, this node has the number of bytes that it has yet to zero.
pub const PROGRESS: &str = "progress";
/// This lies below BlkBack's home. It holds the restart count, a colon, and what was repaired.
pub const REPAIRED: &str = "status/repaired";
/// This lies below BlkBack's home. Its text means nothing, but changes whenever a Toolstack's use
/// of its share crosses a step of 5%, whenever a disk pauses or goes on, and when
/// a guard has refused a read.
pub const CHANGED: &str = "status/changed";
/// A reply has at most this many bytes, so that it fits a XenStore node.
pub const MAX_REPLY: usize = 3800;
/// A reply lists at most this many disks.
pub const PAGE: usize = 12;
/// The most characters of a disk's model, and of its serial number.
pub const MAX_LABEL: usize = 40;

/// The nodes that a Toolstack may write in the backend's directory of a guest's disk.
pub mod disk {
    /// With 0 the disk offers no discard. The name is libxl's.
    pub const DISCARD: &str = "discard-enable";
    /// Without this node, or with 0, the disk's requests have no limit.
    pub const MAX_IOPS: &str = "max-iops";
    /// Without this node, or with 0, the bytes that the disk reads and writes have no limit.
    pub const MAX_BYTES_PER_SECOND: &str = "max-bytes-per-second";
    /// This names a [`Guard`](crate::Guard) for the disk.
    pub const GUARD: &str = "guard";
}

/// The columns of a disk's row in BlkBack's report of its counters.
pub mod column {
    pub const READ_BYTES: usize = 0;
    pub const WRITTEN_BYTES: usize = 1;
    pub const READS: usize = 2;
    pub const WRITES: usize = 3;
    /// The columns before this one only ever rise, and the others are gauges.
    pub const COUNTERS: usize = 4;
    pub const SIZE_BYTES: usize = 4;
    pub const MAPPED_BYTES: usize = 5;
    /// It is 1 while the disk waits for room, and otherwise 0.
    pub const PAUSED: usize = 6;
    pub const COUNT: usize = 7;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// It is random, and stays the same for the volume's whole life.
    pub id: u64,
    pub name: String,
    /// This is the exact length. A guest sees it rounded up to whole sectors.
    pub bytes: u64,
    /// Until a volume is finished, only its Toolstack can attach it.
    pub complete: bool,
    pub attached: bool,
    pub origin: Origin,
    /// A snapshot is read-only for good.
    pub read_only: bool,
    /// All of its blocks are set aside, so it needs room only to change those that it shares.
    pub reserved: bool,
    /// This counts the blocks that it has, including those that it shares.
    pub mapped_bytes: u64,
    /// Every snapshot has one. Any other volume loses its stamp with its next change.
    pub stamp: Option<Stamp>,
    /// This is the id of the volume that it was copied from.
    pub source: Option<u64>,
    /// This counts seconds since 1970. A converted volume has the time of its conversion.
    pub created: u64,
}

/// Means one volume, and not a later one of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle {
    pub name: String,
    pub id: u64,
}

impl Volume {
    pub fn handle(&self) -> Handle {
        Handle { name: self.name.clone(), id: self.id }
    }
}

/// The content of the volume `source` goes to the volume `target`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pair {
    pub source: String,
    pub target: String,
}

impl Pair {
    pub fn new(source: &str, target: &str) -> Self {
        Self { source: source.into(), target: target.into() }
    }
}

/// How an unfinished volume is finished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finish {
    pub volume: Handle,
    /// The volume is cut to this length, if it is longer.
    pub bytes: Option<u64>,
    /// The volume gets this stamp, which the Toolstack knows to be that of its content.
    pub stamp: Option<Stamp>,
    /// The volume becomes a snapshot. One that is a snapshot already stays so in any case.
    pub read_only: bool,
}

impl Finish {
    pub fn of(volume: &Volume) -> Self {
        Self { volume: volume.handle(), bytes: None, stamp: None, read_only: false }
    }
}

/// A stretch of a volume. It starts at a whole block, and ends at one or at the volume's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub offset: u64,
    pub bytes: u64,
    /// A range that is not mapped reads as zeros. Only a difference has such ranges.
    pub mapped: bool,
}

/// A part of a list. It may be empty although more follows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// This is the `from` of the request for the next part.
    pub next: Option<u64>,
}

/// The room in a pool, in bytes, as one Toolstack sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    /// The pool has this much for all Toolstacks together.
    pub size: u64,
    /// No Toolstack uses this much of it.
    pub free: u64,
    /// This Toolstack may use this much.
    pub share: u64,
    pub used: u64,
    /// This Toolstack can write this much more before its writers pause.
    pub available: u64,
    /// About this much of `used` belongs to deleted volumes that are still being zeroed.
    pub freeing: u64,
    pub volumes: u64,
    /// This many of this Toolstack's disks wait for room.
    pub paused: u64,
}

/// What tells a disk from the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub model: String,
    /// No other disk of the controller has the same.
    pub serial: String,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Volumes,
    Blank,
    Foreign,
    Damaged,
    Newer,
    /// The disk is too small, or cannot be read.
    Unusable,
}

/// A disk of BlkBack's controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drive {
    pub identity: Identity,
    pub content: Content,
}

/// The methods of [`Client`](crate::Client) say what each request does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Init { erase: bool, serial: Option<String> },
    Drives { skip: usize },
    Space,
    List { from: u64 },
    Find { name: String },
    Ranges { volume: Handle, since: Option<Handle>, from: u64 },
    Create { name: String, bytes: u64, complete: bool, reserved: bool },
    Copy { pairs: Vec<Pair>, read_only: bool, complete: bool },
    Finish { volumes: Vec<Finish> },
    Revert { pairs: Vec<Pair>, consume: bool },
    Rename { volume: Handle, name: String },
    Resize { name: String, bytes: u64 },
    Unreserve { name: String },
    SetOrigin { volume: Handle, origin: Origin },
    Delete { volume: Handle, wait: bool },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Volume(Volume),
    /// These are the volumes of the request, in its order.
    Volumes(Vec<Volume>),
    List(Page<Volume>),
    Ranges(Page<Range>),
    Space(Space),
    Drives(Vec<Drive>),
}

pub type Reply = Result<Answer, Error>;

pub fn encode(reply: &Reply) -> Vec<u8> {
    // No reply fails to serialise, and an empty one would be refused by its reader.
    postcard::to_allocvec(reply).unwrap_or_default()
}

pub fn decode(bytes: &[u8]) -> Reply {
    postcard::from_bytes(bytes).unwrap_or(Err(Error::Protocol))
}
