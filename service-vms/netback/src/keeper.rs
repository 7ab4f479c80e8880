//! Keeps what the bridges have learnt in XenStore, which outlives a restart and an upgrade.
//!
//! A vif's note is in its backend directory, so its guest pays for it and it goes with the vif.
//! Each bridge's own note is in this VM's home.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use backend::{Bus, DeviceId};
use linux_agent::log;
use xenstore_client::{Client, Error, Transport, persistently};

use crate::control::{Control, NOTE};
use crate::shared::{Shared, State};

/// The least time between two rounds of writes, so that no guest keeps XenStore busy.
const INTERVAL: Duration = Duration::from_millis(200);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Bridge(String),
    Vif(DeviceId),
}

#[derive(Default)]
pub struct Keeper {
    unwritten: BTreeMap<Subject, String>,
    resting_until: Option<Instant>,
}

/// A bridge's name may have dots, and a path may not.
fn path(bridge: &str) -> String {
    format!("{NOTE}/{}", bridge.replace('.', "@"))
}

fn names(state: &State) -> Vec<(usize, String)> {
    state.switch.bridges().map(|(index, bridge)| (index, bridge.name.clone())).collect()
}

impl Keeper {
    /// Removes the note of a bridge that is gone.
    pub fn forget(store: &mut Client<impl Transport>, bridge: &str) -> Result<(), Error> {
        persistently(|| store.rm(&path(bridge)))
    }

    /// Gives the bridges their notes back. From then on new addresses can settle.
    pub fn recall(store: &mut Client<impl Transport>, shared: &Shared) -> Result<()> {
        let bridges = names(&shared.lock());
        for (bridge, name) in bridges {
            let note = match persistently(|| store.read_text(&path(&name))) {
                Err(Error::BadValue(_)) => None,
                note => note?,
            };
            let now = shared.now();
            shared.lock().switch.addresses[bridge].recall(&note.unwrap_or_default(), now);
        }
        shared.lock().switch.has_recovered = true;
        shared.changed.ring();
        Ok(())
    }

    /// Writes the notes that have changed. If some must wait, it says for how long.
    pub fn save(
        &mut self,
        store: &mut Client<impl Transport>,
        bus: &mut Bus<Control>,
        shared: &Shared,
    ) -> Result<Option<Duration>> {
        if let Some(rest) =
            self.resting_until.and_then(|it| it.checked_duration_since(Instant::now()))
        {
            return Ok(Some(rest));
        }
        let mut state = shared.lock();
        for (bridge, name) in names(&state) {
            let (own, vifs) = state.switch.addresses[bridge].take_notes();
            self.unwritten.extend(own.map(|note| (Subject::Bridge(name), note)));
            self.unwritten.extend(vifs.into_iter().map(|(id, note)| (Subject::Vif(id), note)));
        }
        drop(state);
        if self.unwritten.is_empty() {
            return Ok(None);
        }
        for (subject, note) in std::mem::take(&mut self.unwritten) {
            let written = match &subject {
                Subject::Bridge(bridge) => store.write(&path(bridge), &note),
                Subject::Vif(id) => {
                    bus.amend(store, *id, NOTE, &note, |spec| spec.note.clone_from(&note))
                }
            };
            match written {
                Ok(()) => {}
                Err(error) if error.is_worth_repeating() => {
                    _ = self.unwritten.insert(subject, note)
                }
                Err(error @ Error::Refused { .. }) => log!("cannot keep addresses: {error}"),
                Err(error) => return Err(error.into()),
            }
        }
        self.resting_until = Some(Instant::now() + INTERVAL);
        Ok(Some(INTERVAL))
    }
}
