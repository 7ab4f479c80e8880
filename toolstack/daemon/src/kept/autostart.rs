//! Starts the stored guests that are to run from the host's boot.

use linux_agent::log;
use xoar_api::{EventKind, StoredGuest};

use crate::Toolstack;
use crate::error::Result;
use crate::store::Store;

/// How many guests autostart has dealt with in this boot, or [`FINISHED`].
const PROGRESS: &str = "toolstack/autostart";
const FINISHED: usize = usize::MAX;

impl Toolstack {
    /// Tries each guest once in a boot, however often the Toolstack restarts.
    pub(super) fn autostart(&self) -> Result<()> {
        let mut store = Store::open()?;
        let done = store.read_as(PROGRESS)?.unwrap_or(0);
        if done == FINISHED {
            return Ok(());
        }
        let due = self.stored_guests()?.into_iter().filter(|guest| guest.autostart);
        for (count, StoredGuest { name, .. }) in (1usize..).zip(due).skip(done) {
            match self.start_stored(&name, false) {
                Ok(_) => log!("autostart: {name} runs"),
                // Somebody was quicker, or the last life had started it.
                Err(_) if self.ledger.lock().find(&name).is_some() => {}
                Err(error) => {
                    log!("autostart: {name}: {error}");
                    self.keeper.failures.lock().insert(name.clone(), error.to_string());
                    self.announce(EventKind::AutostartFailed, &name, &error);
                }
            }
            store.write(PROGRESS, count.to_string())?;
        }
        Ok(store.write(PROGRESS, FINISHED.to_string())?)
    }
}
