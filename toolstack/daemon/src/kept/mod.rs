//! What a Toolstack keeps across boots of the host, in a volume on its first BlkBack. The volume
//! is made when there is first something to keep, which as a rule is the list of revocations.

mod autostart;
mod devices;
mod file;
mod guests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use linux_agent::log;
use serde::{Deserialize, Serialize};
use xen_abi::Class;
use xoar_api::ErrorKind;

use crate::Toolstack;
use crate::access::ListHeader;
use crate::error::{Result, refusal};
use crate::sync::Monitor;
use file::KeptFile;

pub const VOLUME: &str = "toolstack-state";
pub const RETRY: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Kept {
    guests: BTreeMap<String, guests::Definition>,
    /// Key ids.
    pub revoked: BTreeSet<String>,
    /// Without it, `revoked` is no whole list, and lets nobody in.
    pub list: Option<ListHeader>,
}

#[derive(Default)]
pub struct Keeper {
    /// Held while the disk is read or written.
    file: Monitor<Option<KeptFile>>,
    /// `None` until the disk has been read.
    content: Monitor<Option<Kept>>,
    /// Why autostart failed, by guest.
    failures: Monitor<BTreeMap<String, String>>,
}

impl Toolstack {
    /// Does what the first life of a boot owes to the disk, or what an earlier one left undone.
    pub fn resume_from_disk(&'static self) {
        std::thread::spawn(|| self.keep_revocations());
        let mut trouble = String::new();
        while let Err(error) = self.autostart() {
            if std::mem::replace(&mut trouble, error.to_string()) != trouble {
                log!("cannot read the stored guests: {error}");
            }
            std::thread::sleep(RETRY);
        }
    }

    pub fn with_kept<R>(&self, look: impl FnOnce(&Kept) -> R) -> Result<R> {
        if self.keeper.content.lock().is_none() {
            let mut file = self.keeper.file.lock();
            if self.keeper.content.lock().is_none() {
                self.load_kept(&mut file)?;
            }
        }
        Ok(look(self.keeper.content.lock().get_or_insert_default()))
    }

    /// A change takes effect only once it is on the disk.
    pub fn change_kept<R>(&self, change: impl FnOnce(&mut Kept) -> Result<R>) -> Result<R> {
        let mut slot = self.keeper.file.lock();
        // The volume may have been imported since the boot.
        self.load_kept(&mut slot)?;
        let mut kept = self.keeper.content.lock().get_or_insert_default().clone();
        let result = change(&mut kept)?;
        let file = match &mut *slot {
            Some(file) => file,
            None => slot.insert(self.open_kept()?.0),
        };
        file.save(&kept)?;
        *self.keeper.content.lock() = Some(kept);
        Ok(result)
    }

    /// Reads the volume, if there is one and it is not open yet. The content is known afterwards.
    fn load_kept(&self, slot: &mut Option<KeptFile>) -> Result<()> {
        if slot.is_none() && self.has_kept_volume()? {
            let (file, kept) = self.open_kept()?;
            (*slot, *self.keeper.content.lock()) = (Some(file), Some(kept));
        }
        self.keeper.content.lock().get_or_insert_default();
        Ok(())
    }

    fn has_kept_volume(&self) -> Result<bool> {
        let found = self.backends(Class::BlkBack, None);
        match found.and_then(|all| self.holders(VOLUME, Some(all[0].name()))) {
            Ok(held) if held[0].volume.bytes == file::BYTES => Ok(true),
            Ok(_) => Err(refusal!(Conflict, "volume {VOLUME} holds other data; delete it")),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn open_kept(&self) -> Result<(KeptFile, Kept)> {
        let open = || {
            let disk = self.own_volume_holding(VOLUME, file::BYTES, &file::empty()?)?;
            let opened = KeptFile::open(disk.file.try_clone()?)?;
            if let Some(part) = opened.0.repaired {
                self.announce(xoar_api::EventKind::DiskRepaired, VOLUME, part);
            }
            // It stays attached, so that BlkBack lets nobody delete it or write to it.
            std::mem::forget(disk);
            Result::Ok(opened)
        };
        open().map_err(|error| error.about(format!("volume {VOLUME}")))
    }
}
