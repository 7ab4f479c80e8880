//! Why a volume request fails. These travel from BlkBack to the Toolstack as they are.

use serde::{Deserialize, Serialize};

use crate::{MAX_BYTES, MAX_NAME, MAX_TOGETHER, MAX_VOLUMES};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} cannot name a volume; use up to {MAX_NAME} letters, digits and . _ + -, \
         with neither . nor - first"
    )]
    BadName(String),
    #[error("there is no volume {0:?}; `xoar volume list` shows those that exist")]
    NotFound(String),
    #[error("volume {0:?} exists; delete it or choose another name")]
    Exists(String),
    #[error("volume {0:?} is in use; detach it or stop its guest first")]
    InUse(String),
    #[error("the import of volume {0:?} has not finished; import it again")]
    Incomplete(String),
    #[error("volume {0:?} is a snapshot, which never changes; `xoar volume clone` copies it")]
    ReadOnly(String),
    #[error("volume {0:?} is a partition that the host boots from, and can only be deleted")]
    Plain(String),
    #[error("volume {0:?} is named twice in one request")]
    Twice(String),
    #[error("one request changes at most {MAX_TOGETHER} volumes")]
    TooManyTogether,
    #[error("a volume holds at most {} TiB", MAX_BYTES >> 40)]
    TooLarge,
    #[error(
        "no room for {wanted} bytes: this Toolstack has {available} left of its share of the pool; \
         delete a volume or a snapshot, or add a disk"
    )]
    Full { wanted: u64, available: u64 },
    #[error(
        "the controller lacks disk {0} of the pool, counting from 1 in the order in which they \
         were added; put it back"
    )]
    MissingDisk(u64),
    #[error("a pool has at most {0} disks")]
    TooManyDisks(u64),
    #[error("the request was cancelled")]
    Cancelled,
    #[error("a volume holds at least one byte")]
    Empty,
    #[error("volume {name:?} holds {bytes} bytes, and a smaller size would cut off its end")]
    WouldShrink { name: String, bytes: u64 },
    #[error(
        "no room for a partition of {wanted} bytes: the largest free extent of the pool's first \
         disk has {largest}, of {free} free; delete a volume"
    )]
    NoSpace { wanted: u64, largest: u64, free: u64 },
    #[error("this Toolstack has {MAX_VOLUMES} volumes in the pool, which is the limit; delete one")]
    TooMany,
    #[error("the disk is blank; run `xoar volume init` to keep volumes on it")]
    Blank,
    #[error(
        "the disk holds data that is not Xoar's and is left alone; \
         `xoar volume init --erase` destroys that data"
    )]
    Foreign,
    #[error("only the host's Toolstack, or one that has this disk to itself, may erase it")]
    NotManager,
    #[error("the disk's table has format {0}, which is newer than this BlkBack; upgrade BlkBack")]
    Newer(u16),
    #[error(
        "the disk is damaged: {0}; the volumes are left as they are, and from a rescue system \
         gdisk repairs a partition table and `xoar rescue` reads what is whole"
    )]
    Damaged(String),
    #[error("the controller's disks belong to several pools; take out those of all but one")]
    TwoTables,
    #[error("the controller has several disks; choose one with `--disk SERIAL`")]
    WhichDisk,
    #[error("the controller has no disk with that serial number")]
    NoSuchDisk,
    #[error("that disk belongs to another pool; `--erase` gives up its volumes")]
    OtherDisk,
    #[error("the disk has {0} bytes, which is too few for volumes")]
    TooSmall(u64),
    #[error("the disk failed: {0}")]
    Io(String),
    #[error("BlkBack and the Toolstack do not understand each other; use parts of one release")]
    Protocol,
    #[error("BlkBack has not answered for {0} s; `xoar service status` shows its state")]
    Timeout(u64),
    #[error("{0}")]
    Store(String),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

impl From<xenstore_client::Error> for Error {
    fn from(error: xenstore_client::Error) -> Self {
        Self::Store(error.to_string())
    }
}
