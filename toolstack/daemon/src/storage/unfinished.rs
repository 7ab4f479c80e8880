//! Frees the volumes whose import or deletion was cut off, as by a power failure or a restart of
//! this Toolstack. No list shows them, so nobody else would.

use linux_agent::log;
use volumes::Error::{Io, Store, Timeout};
use xen_abi::Info;

use crate::Toolstack;
use crate::error::Result;
use crate::sync::Monitor;

static IMPORTS: Monitor<Imports> =
    Monitor::new(Imports { names: Vec::new(), begun: 0, may_have_leftovers: true });

struct Imports {
    /// Of the volumes that are being filled.
    names: Vec<String>,
    /// How many imports have begun since this VM's last rollback.
    begun: u64,
    may_have_leftovers: bool,
}

/// Keeps an unfinished volume of that name from being freed, until it is dropped.
pub(super) struct Filling<'a>(&'a str);

impl<'a> Filling<'a> {
    pub fn begin(name: &'a str) -> Self {
        let mut imports = IMPORTS.lock();
        imports.names.push(name.into());
        imports.begun += 1;
        Self(name)
    }
}

impl Drop for Filling<'_> {
    fn drop(&mut self) {
        let names = &mut IMPORTS.lock().names;
        if let Some(index) = names.iter().position(|name| name == self.0) {
            names.remove(index);
        }
    }
}

/// Call this when BlkBack has failed in the middle of a request.
pub(super) fn expect_leftovers() {
    IMPORTS.lock().may_have_leftovers = true;
}

impl Toolstack {
    /// Asks the BlkBacks only if there may be something to free.
    pub(super) fn free_unfinished(&self, backends: &[Info]) {
        if std::mem::take(&mut IMPORTS.lock().may_have_leftovers) {
            for backend in backends {
                if self.free_unfinished_on(backend) != Ok(true) {
                    expect_leftovers();
                }
            }
        }
    }

    /// Says whether none is left.
    fn free_unfinished_on(&self, backend: &Info) -> Result<bool> {
        let imports = IMPORTS.lock();
        let (filling, begun) = (imports.names.clone(), imports.begun);
        drop(imports);
        let mut unfinished = match self.volume_client(backend)?.list() {
            Ok(volumes) => volumes,
            Err(Io(_) | Timeout(_) | Store(_)) => return Ok(false),
            // The disk has no table that can be used.
            Err(_) => return Ok(true),
        };
        unfinished.retain(|volume| !volume.complete);
        // An import that began meanwhile may be in the list.
        if IMPORTS.lock().begun != begun {
            return Ok(unfinished.is_empty());
        }
        for volume in unfinished.iter().filter(|volume| !filling.contains(&volume.name)) {
            self.change_volumes(backend)?.delete(volume)?;
            log!("the unfinished volume {} on {} is freed", volume.name, backend.name());
        }
        Ok(unfinished.iter().all(|volume| !filling.contains(&volume.name)))
    }
}
