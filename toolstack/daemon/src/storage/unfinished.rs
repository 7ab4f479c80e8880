//! Volumes that are not finished: those that are being filled, and snapshots that last as long as
//! one request. No list shows them and no guest can use them, so this part frees each one that is
//! given up, also by a power failure or a restart of this Toolstack.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use linux_agent::log;
use ring::rand::{SystemRandom, generate};
use volumes::Error::{Io, Store, Timeout};
use volumes::protocol::{Finish, Pair};
use volumes::{Origin, Volume};
use xoar_guests::services::ServiceVm;
use xoar_guests::sync::Monitor;

use super::catalog::{Catalog, Located, is_own};
use crate::error::Result;
use crate::own_devices::OwnDisk;

/// A request whose client has gone may take this long to give up its volume.
const GIVING_UP: Duration = Duration::from_secs(20);

pub struct Unfinished {
    catalog: Arc<Catalog>,
    state: Monitor<State>,
}

struct State {
    /// These are the names that a request is using.
    held: Vec<String>,
    may_have_leftovers: bool,
}

/// Keeps an unfinished volume of that name from being taken for a leftover, until it is dropped.
pub struct Held(Arc<Unfinished>, String);

/// An unfinished volume. Dropping it deletes it, so whatever has it attached must go first.
pub struct Draft {
    pub located: Located,
    is_finished: bool,
    held: Held,
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    Ok(generate(&SystemRandom::new()).map_err(|_| xoar_guests::Error::NoRandomness)?.expose())
}

/// Returns a name for a volume that will never be finished.
pub fn temporary_name() -> Result<String> {
    Ok(format!("temporary+{}", hex::encode(random::<8>()?)))
}

impl Unfinished {
    pub fn new(catalog: &Arc<Catalog>) -> Self {
        let state = Monitor::new(State { held: Vec::new(), may_have_leftovers: true });
        Self { catalog: catalog.clone(), state }
    }

    /// Makes a volume of zeros. It replaces an unfinished one of that name that is not attached.
    pub fn create(self: &Arc<Self>, backend: &ServiceVm, name: &str, bytes: u64) -> Result<Draft> {
        // Whoever tries again at once can be quicker than the end of the first try.
        let is_free = |state: &State| state.held.iter().all(|held| held != name).then_some(());
        self.state.wait_for(Instant::now() + GIVING_UP, is_free);
        let make = |client: &mut volumes::Client| {
            Ok(vec![client.make(name, bytes, false, is_own(name))?])
        };
        Ok(self.make(backend, vec![name.into()], make)?.remove(0))
    }

    /// Takes snapshots of one instant.
    pub fn snapshots(
        self: &Arc<Self>,
        backend: &ServiceVm,
        pairs: Vec<Pair>,
    ) -> Result<Vec<Draft>> {
        let names = pairs.iter().map(|pair| pair.target.clone()).collect();
        self.make(backend, names, |client| client.snapshot(pairs, false))
    }

    pub fn snapshot(self: &Arc<Self>, Located { backend, volume }: &Located) -> Result<Draft> {
        Ok(self.snapshots(backend, vec![Pair::new(&volume.name, &temporary_name()?)])?.remove(0))
    }

    pub fn clone_of(self: &Arc<Self>, Located { backend, volume }: &Located) -> Result<Draft> {
        let name = temporary_name()?;
        let pairs = vec![Pair::new(&volume.name, &name)];
        Ok(self.make(backend, vec![name], |client| client.clone_volumes(pairs, false))?.remove(0))
    }

    /// Makes a volume that appears only once it starts with `content`.
    pub fn create_with(
        self: &Arc<Self>,
        backend: &ServiceVm,
        name: &str,
        bytes: u64,
        content: &[u8],
    ) -> Result<()> {
        let draft = self.create(backend, name, bytes)?;
        let disk = self.catalog.attach(backend, name, true)?;
        disk.file().write_all_at(content, 0).and_then(|()| disk.file().sync_data())?;
        drop(disk);
        let finish = Finish::of(&draft.located.volume);
        draft.finish(finish).map(drop)
    }

    /// Attaches a volume that the Toolstack keeps for itself. If there is none, it makes one that
    /// starts with `content`.
    pub fn attach_or_fill(
        self: &Arc<Self>,
        name: &str,
        bytes: u64,
        content: &[u8],
    ) -> Result<OwnDisk> {
        let backend = self.catalog.first_backend(None)?;
        if !self.catalog.find(backend.domain.id, name)?.is_some_and(|volume| volume.complete) {
            self.create_with(backend, name, bytes, content)?;
        }
        self.catalog.attach(backend, name, true)
    }

    fn make(
        self: &Arc<Self>,
        backend: &ServiceVm,
        names: Vec<String>,
        request: impl FnOnce(&mut volumes::Client) -> std::result::Result<Vec<Volume>, volumes::Error>,
    ) -> Result<Vec<Draft>> {
        let held = Vec::from_iter(names.iter().map(|name| self.hold(name)));
        let made = request(&mut *self.catalog.change(backend.domain.id)?);
        if let Err(Io(_) | Timeout(_) | Store(_)) = made {
            drop(held);
            self.expect_leftovers();
            return Ok(made.map(|_| Vec::new())?);
        }
        let draft = |(volume, held)| Draft {
            located: Located { backend: backend.clone(), volume },
            is_finished: false,
            held,
        };
        Ok(made?.into_iter().zip(held).map(draft).collect())
    }

    pub fn hold(self: &Arc<Self>, name: &str) -> Held {
        self.state.lock().held.push(name.into());
        Held(self.clone(), name.into())
    }

    /// Is called when BlkBack may have failed in the middle of a request.
    pub fn expect_leftovers(&self) {
        self.state.lock().may_have_leftovers = true;
    }

    /// Asks the BlkBacks only if there may be something to free.
    pub fn free_leftovers(&self, backends: &[&ServiceVm]) {
        if std::mem::take(&mut self.state.lock().may_have_leftovers) {
            for backend in backends {
                if self.free_leftovers_on(backend).is_err() {
                    self.expect_leftovers();
                }
            }
        }
    }

    fn free_leftovers_on(&self, backend: &ServiceVm) -> Result<()> {
        let all = match self.catalog.ask(backend.domain.id)?.list() {
            Ok(volumes) => volumes,
            Err(error @ (Io(_) | Timeout(_) | Store(_))) => return Err(error.into()),
            // The disk has no pool that can be used.
            Err(_) => return Ok(()),
        };
        for volume in all.iter().filter(|volume| !volume.complete) {
            if self.state.lock().held.contains(&volume.name) {
                continue;
            }
            // Its request has ended, and may have finished it after the list was made.
            let now = self.catalog.find(backend.domain.id, &volume.name)?;
            if now.is_some_and(|now| now.id == volume.id && !now.complete) {
                self.catalog.change(backend.domain.id)?.abandon(volume)?;
                log!("the unfinished volume {} on {} is freed", volume.name, backend.name);
            }
        }
        Ok(())
    }
}

impl Draft {
    pub fn set_origin(&self, origin: Origin) -> Result<()> {
        if origin != Origin::default() {
            let Located { backend, volume } = &self.located;
            self.held.0.catalog.change(backend.domain.id)?.set_origin(volume, origin)?;
        }
        Ok(())
    }

    /// Carries over the origin of the volume `name` on another host, of which this is a copy.
    pub fn inherit_origin(&self, name: &str, origin: Origin) -> Result<()> {
        self.set_origin(if self.located.volume.name == name { origin } else { origin.elsewhere() })
    }

    /// Makes it a volume like any other.
    pub fn finish(mut self, how: Finish) -> Result<Located> {
        let backend = self.located.backend.clone();
        let volume = self.held.0.catalog.change(backend.domain.id)?.finish(vec![how])?.remove(0);
        self.is_finished = true;
        Ok(Located { backend, volume })
    }

    fn delete(&self) -> Result<()> {
        let Located { backend, volume } = &self.located;
        let mut client = self.held.0.catalog.change(backend.domain.id)?;
        // Whoever tries a failed import again needs its room.
        Ok(if volume.read_only { client.abandon(volume) } else { client.delete(volume) }?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_finished && self.delete().is_err() {
            let unfinished = self.held.0.clone();
            self.held.release();
            unfinished.expect_leftovers();
        }
    }
}

impl Held {
    fn release(&mut self) {
        let own = std::mem::take(&mut self.1);
        self.0.state.update(|State { held, .. }| {
            if let Some(index) = held.iter().position(|name| *name == own) {
                held.swap_remove(index);
            }
        });
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.release();
    }
}
