//! Finds volumes on the BlkBacks, and reads them. Every request to a BlkBack starts here, so that
//! no remembered answer outlasts a change.

use std::io::{self, Read};
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use volumes::Volume;
use xen_abi::{Class, DomId};
use xoar_guests::services::ServiceVm;
use xoar_guests::sync::Monitor;

use super::lookups::Lookups;
use crate::error::{Error, Result};
use crate::own_devices::{OwnDevices, OwnDisk};
use crate::state::file::VOLUME as STATE_VOLUME;
use crate::vm::Vm;

/// A spool for another key has a dot and a hash after this name.
pub const SPOOL_VOLUME: &str = "audit-spool";
/// BlkBack lets go of a volume soon after its guest's end, and is asked this often meanwhile.
const RELEASE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_millis(50));

/// Says whether the Toolstack keeps such a volume for itself. Those have all their room set aside
/// and share no block, so that they can be written in a full pool.
pub fn is_own(name: &str) -> bool {
    let (stem, hash) = name.split_once('.').unwrap_or((name, ""));
    name == STATE_VOLUME || stem == SPOOL_VOLUME && hex::decode(hash).is_ok()
}

pub struct Catalog {
    vm: Arc<Vm>,
    devices: Arc<OwnDevices>,
    lookups: Monitor<Lookups>,
}

/// A volume and the BlkBack that holds it.
#[derive(Clone)]
pub struct Located {
    pub backend: ServiceVm,
    pub volume: Volume,
}

/// A volume's content, to its exact length.
pub struct Content {
    disk: OwnDisk,
    length: u64,
    position: u64,
}

/// A client for requests that change volumes. Nothing is remembered while one exists.
pub struct Changing<'a>(volumes::Client, &'a Monitor<Lookups>);

impl Catalog {
    pub fn new(vm: &Arc<Vm>, devices: &Arc<OwnDevices>) -> Self {
        Self { vm: vm.clone(), devices: devices.clone(), lookups: Monitor::default() }
    }

    /// Returns the delegated BlkBacks, or the one called `name`. There is at least one.
    pub fn backends(&self, name: Option<&str>) -> Result<Vec<&ServiceVm>> {
        Ok(self.vm.services().backends(Class::BlkBack, name)?)
    }

    pub fn first_backend(&self, name: Option<&str>) -> Result<&ServiceVm> {
        Ok(self.backends(name)?[0])
    }

    /// Returns a client for requests that change nothing.
    pub fn ask(&self, backend: DomId) -> Result<volumes::Client> {
        Ok(volumes::Client::open(backend, self.vm.id())?)
    }

    pub fn change(&self, backend: DomId) -> Result<Changing<'_>> {
        let client = self.ask(backend)?;
        self.lookups.lock().begin_change();
        Ok(Changing(client, &self.lookups))
    }

    pub fn find(&self, backend: DomId, name: &str) -> Result<Option<Volume>> {
        let question = (backend, name.to_owned());
        let generation = match self.lookups.lock().recall(&question) {
            Ok(answer) => return Ok(answer),
            Err(generation) => generation,
        };
        let answer = match self.ask(backend)?.find(name) {
            // BlkBack may still be at work on it, for a request from before this VM's restart.
            Ok(volume) if !volume.complete => return Ok(Some(volume)),
            Ok(volume) => Some(volume),
            Err(volumes::Error::NotFound(_)) => None,
            Err(volumes::Error::Blank | volumes::Error::Foreign) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        self.lookups.lock().learn(generation, question, answer.clone());
        Ok(answer)
    }

    /// Whether a BlkBack, or the one called `backend`, has a complete volume of that name.
    pub fn has(&self, name: &str, backend: Option<&str>) -> Result<bool> {
        for backend in self.backends(backend)? {
            if self.find(backend.domain.id, name)?.is_some_and(|volume| volume.complete) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns every complete volume of the one name that `path` means. There is at least one.
    pub fn locate(&self, path: &str, backend: Option<&str>) -> Result<Vec<Located>> {
        let mut found = self.search(&volumes::names_for(path), backend)?;
        let name = found[0].volume.name.clone();
        found.retain(|located| located.volume.complete);
        if found.is_empty() {
            return Err(volumes::Error::Incomplete(name).into());
        }
        Ok(found)
    }

    /// Returns the complete volume that `path` means, which only one BlkBack may have.
    pub fn only(&self, path: &str, backend: Option<&str>) -> Result<Located> {
        single(self.locate(path, backend)?)
    }

    /// Returns the volume of exactly that name, which only one BlkBack may have.
    pub fn named(&self, name: &str, backend: Option<&str>) -> Result<Located> {
        single(self.search(&[name.into()], backend)?)
    }

    /// As [`Self::named`], but refuses a volume that is not complete.
    pub fn finished(&self, name: &str, backend: Option<&str>) -> Result<Located> {
        let located = self.named(name, backend)?;
        let is_complete = located.volume.complete;
        if is_complete { Ok(located) } else { Err(volumes::Error::Incomplete(name.into()).into()) }
    }

    pub fn snapshot(&self, name: &str, backend: &ServiceVm) -> Result<Located> {
        let located = self.finished(name, Some(&backend.name))?;
        if located.volume.read_only { Ok(located) } else { Err(Error::NotASnapshot(name.into())) }
    }

    /// Returns the complete volumes of every BlkBack, or of the one that is named.
    pub fn all(&self, backend: Option<&str>) -> Result<Vec<Located>> {
        let (backends, mut all) = (self.backends(backend)?, Vec::new());
        for &backend in &backends {
            let volumes = match self.ask(backend.domain.id)?.list() {
                Err(volumes::Error::Blank | volumes::Error::Foreign) if backends.len() > 1 => {
                    continue;
                }
                other => other.map_err(|error| Error::from(error).about(&backend.name))?,
            };
            let complete = volumes.into_iter().filter(|volume| volume.complete);
            all.extend(complete.map(|volume| Located { backend: backend.clone(), volume }));
        }
        Ok(all)
    }

    /// Returns the volumes that have the first of `names` that any has.
    fn search(&self, names: &[String], backend: Option<&str>) -> Result<Vec<Located>> {
        let (backends, mut found) = (self.backends(backend)?, Vec::new());
        for name in names {
            for &backend in &backends {
                let volume = self.find(backend.domain.id, name)?;
                found.extend(volume.map(|volume| Located { backend: backend.clone(), volume }));
            }
            if !found.is_empty() {
                return Ok(found);
            }
        }
        // Whoever tries again asks the BlkBacks themselves.
        self.lookups.lock().forget();
        Err(Error::NoSuchVolume {
            names: Vec::from_iter(names.iter().rev().map(String::as_str)).join("` or `"),
            backends: Vec::from_iter(backends.iter().map(|it| it.name.as_str())).join(" or "),
        })
    }

    /// Deletes a volume that a guest has had until just now.
    pub fn delete_once_free(&self, backend: DomId, volume: &Volume) -> Result<()> {
        let deadline = Instant::now() + RELEASE.0;
        loop {
            match self.change(backend)?.delete(volume) {
                Err(volumes::Error::InUse(_)) if Instant::now() < deadline => {
                    std::thread::sleep(RELEASE.1)
                }
                deleted => return Ok(deleted?),
            }
        }
    }

    pub fn attach(&self, backend: &ServiceVm, name: &str, writable: bool) -> Result<OwnDisk> {
        self.devices.attach(backend.domain.id, name, writable)
    }

    pub fn read(&self, Located { backend, volume }: &Located) -> Result<Content> {
        let disk = self.attach(backend, &volume.name, false)?;
        Ok(Content { disk, length: volume.bytes, position: 0 })
    }

    /// Attaches a volume that the Toolstack keeps for itself, and first makes it if need be.
    pub fn attach_or_create(&self, name: &str, bytes: u64) -> Result<OwnDisk> {
        let backend = self.first_backend(None)?.domain.id;
        match self.change(backend)?.make(name, bytes, true, true) {
            Ok(_) | Err(volumes::Error::Exists(_)) => self.devices.attach(backend, name, true),
            Err(error) => Err(error.into()),
        }
    }
}

fn single(mut found: Vec<Located>) -> Result<Located> {
    if found.len() > 1 {
        let backends =
            Vec::from_iter(found.iter().map(|it| it.backend.name.as_str())).join(" and ");
        return Err(Error::AmbiguousVolume { name: found.remove(0).volume.name, backends });
    }
    Ok(found.remove(0))
}

impl Content {
    pub fn file(&self) -> &std::fs::File {
        self.disk.file()
    }
}

impl Read for Content {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.length - self.position).min(buffer.len() as u64) as usize;
        self.file().read_exact_at(&mut buffer[..wanted], self.position)?;
        self.position += wanted as u64;
        Ok(wanted)
    }
}

impl Deref for Changing<'_> {
    type Target = volumes::Client;

    fn deref(&self) -> &volumes::Client {
        &self.0
    }
}

impl DerefMut for Changing<'_> {
    fn deref_mut(&mut self) -> &mut volumes::Client {
        &mut self.0
    }
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        self.1.lock().end_change();
    }
}
