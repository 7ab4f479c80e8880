//! What BlkBack's threads share, and the locks on it. A thread takes them in the order of the fields.
//! They are fair, so a thread that takes one again and again keeps no other out.
#![allow(unsafe_code)]

use parking_lot::{Mutex, RwLock};

use crate::disk::Disk;
use crate::storage::Storage;

pub struct Shared {
    /// A lane holds it to read for a whole batch. Whatever else may close a device or change a
    /// volume holds it to write, and so finds no request half done.
    pub rings: RwLock<()>,
    /// A lane holds it to read while it uses places that the pool has told it. It holds it to write
    /// while its requests may change a map, after which a block may be another volume's.
    pub blocks: RwLock<()>,
    /// No lane holds it while Xen copies, or while its own requests are with the disk.
    pub storage: Mutex<Storage>,
}

impl Shared {
    pub fn new(storage: Storage) -> Self {
        Self { rings: RwLock::new(()), blocks: RwLock::new(()), storage: Mutex::new(storage) }
    }
}

// SAFETY: only the pool is not `Send`, because it could be on any kind of medium. Ours is on `Disk`s.
unsafe impl Send for Storage where Disk: Send {}
