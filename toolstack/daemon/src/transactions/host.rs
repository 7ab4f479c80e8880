//! The host of transactions: the state volume, the BlkBacks, the guests and Xen's audit ring.

use std::fmt;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use manifest::Sighting;
use ring::digest::{SHA256, digest};
use tainted::Tainted;
use volumes::Volume;
use volumes::protocol::Pair;
use xen_abi::DomId;
use xenstore_client::xenbus::State;
use xoar_api::{EventKind, GuestAction, WaitQuery, word};
use xoar_config::Disk;
use xoar_guests::Guests;
use xoar_guests::guest::Config;
use xoar_guests::host::{Provisioner as _, Volumes as _};
use xoar_transactions::{Breach, Fate, Found, HostResult, Record};

use crate::error::{Error, Result};
use crate::events::Events;
use crate::kernel::cache::ImageCache;
use crate::state::volume::StateVolume;
use crate::storage::{catalog::Catalog, for_guests::GuestVolumes, provisioner::Provisioner};
use crate::storage::{unfinished, unfinished::Unfinished, waiting::Waiting};
use crate::vm::Vm;

pub struct Host {
    pub vm: Arc<Vm>,
    pub state: Arc<StateVolume>,
    pub catalog: Arc<Catalog>,
    pub unfinished: Arc<Unfinished>,
    pub provisioner: Arc<Provisioner>,
    pub volumes: Arc<GuestVolumes>,
    pub images: Arc<ImageCache>,
    pub guests: Arc<Guests>,
    pub waiting: Arc<Waiting>,
    pub events: Arc<Events>,
}

impl Host {
    fn id(&self, backend: &str) -> Result<DomId> {
        Ok(self.catalog.first_backend(Some(backend))?.domain.id)
    }

    fn ask<T>(
        &self,
        backend: &str,
        request: impl FnOnce(&mut volumes::Client) -> std::result::Result<T, volumes::Error>,
    ) -> Result<T> {
        Ok(request(&mut self.catalog.ask(self.id(backend)?)?)?)
    }

    fn read(&self, backend: &str, volume: &str) -> Result<Vec<u8>> {
        let disk =
            self.catalog.attach(self.catalog.first_backend(Some(backend))?, volume, false)?;
        let mut header = [0; inspection::HEADER];
        disk.file().read_exact_at(&mut header, 0)?;
        let mut message = vec![0; inspection::length(Tainted::new(header)).unwrap_or(0)];
        disk.file().read_exact_at(&mut message, 0)?;
        Ok(message)
    }
}

impl xoar_transactions::Host for Host {
    fn records(&self) -> HostResult<Vec<Record>> {
        Ok(self.state.read(|state| state.transactions.clone())?)
    }

    fn change_records(
        &self,
        change: &mut dyn FnMut(&mut Vec<Record>) -> xoar_transactions::Result<()>,
    ) -> xoar_transactions::Result<()> {
        let changed = self.state.change(|state| Ok(change(&mut state.transactions)?));
        self.events.ring();
        changed.map_err(|error| match error {
            Error::Transaction(error) => error,
            other => xoar_guests::Error::from(other).into(),
        })
    }

    fn boot(&self) -> HostResult<String> {
        Ok(hex::encode(self.vm.xen().host()?.boot_id))
    }

    fn random(&self) -> HostResult<[u8; 6]> {
        Ok(unfinished::random()?)
    }

    fn boot_ns(&self) -> HostResult<u64> {
        let host = self.vm.xen().host()?;
        Ok(host.wallclock_ns.saturating_sub(host.uptime_ns))
    }

    fn is_shutting_down(&self) -> bool {
        self.guests.require_open().is_err()
    }

    fn first_backend(&self) -> HostResult<String> {
        Ok(self.catalog.first_backend(None)?.name.clone())
    }

    fn resolve(&self, disk: &Disk) -> HostResult<Found> {
        let cloned = disk.base.as_ref().map(|base| self.provisioner.clone_base(disk, base));
        let is_new = cloned.transpose()?.flatten().is_some();
        let (volume, backends) = self.volumes.find_disk(disk)?;
        let backends = backends.into_iter().map(|id| self.vm.services().name_of(id)).collect();
        Ok(Found { volume, backends, is_new })
    }

    fn prepare_to_write(&self, backend: &str, volume: &str, path: &str) -> HostResult<()> {
        let noted = self.state.read(|state| state.migrations.clone())?;
        xoar_guests::handover::require_not_given(noted, "", [volume].into_iter())?;
        self.volumes.prepare_to_write(self.id(backend)?, volume, Some(path))
    }

    fn user_of(&self, backend: &str, volume: &str) -> HostResult<Option<String>> {
        Ok(self.guests.users_of(self.id(backend)?, volume).pop())
    }

    fn find(&self, backend: &str, volume: &str) -> HostResult<Option<Volume>> {
        match self.ask(backend, |client| client.find(volume)) {
            Err(Error::Volume(volumes::Error::NotFound(_))) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn copy(&self, backend: &str, pairs: Vec<Pair>, read_only: bool) -> HostResult<()> {
        let mut client = self.catalog.change(self.id(backend)?)?;
        let made = if read_only {
            client.snapshot(pairs, true)
        } else {
            client.clone_volumes(pairs, true)
        };
        Ok(made.map(drop).map_err(Error::from)?)
    }

    fn replace(&self, backend: &str, pairs: Vec<Pair>) -> HostResult<()> {
        let id = self.id(backend)?;
        let replaced = self.catalog.change(id)?.revert(pairs.clone(), true);
        pairs.iter().for_each(|pair| self.images.forget(id, &pair.target));
        Ok(replaced.map(drop).map_err(Error::from)?)
    }

    fn changed(
        &self,
        backend: &str,
        [new, old]: [&Volume; 2],
        most: usize,
    ) -> HostResult<Vec<Range<u64>>> {
        let (mut changed, mut next) = (Vec::<Range<u64>>::new(), Some(0));
        while let Some(from) = next {
            let page = self.ask(backend, |client| client.ranges(new, Some(old), from))?;
            // A guest can write up to the end of the volume's last sector.
            let ranges =
                page.items.iter().map(|it| it.offset..(it.offset + it.bytes).next_multiple_of(512));
            changed.extend(ranges);
            // Two ranges and the gap between them are as good as one, and only take longer to read.
            if changed.len() > most {
                changed =
                    changed.chunks(2).map(|pair| pair[0].start..pair[pair.len() - 1].end).collect();
            }
            next = page.next;
        }
        Ok(changed)
    }

    fn create_volume(
        &self,
        backend: &str,
        volume: &str,
        bytes: u64,
        content: &[u8],
    ) -> HostResult<()> {
        Ok(self.unfinished.create_with(
            self.catalog.first_backend(Some(backend))?,
            volume,
            bytes,
            content,
        )?)
    }

    fn read_message(&self, backend: &str, volume: &str) -> HostResult<Tainted<Vec<u8>>> {
        Ok(Tainted::new(self.read(backend, volume)?))
    }

    fn delete(&self, backend: &str, volume: &str) -> HostResult<()> {
        let Some(volume) = self.find(backend, volume)? else { return Ok(()) };
        Ok(self.catalog.delete_once_free(self.id(backend)?, &volume)?)
    }

    fn create(&self, config: Config, paused: bool) -> HostResult<xoar_api::Guest> {
        self.guests.create_from(config, paused)
    }

    fn destroy(&self, guest: &str, transaction: &str) -> HostResult<()> {
        let member = self.guests.get(guest).and_then(|guest| guest.config.member);
        match member.filter(|member| member.id == transaction).map(|_| self.guests.destroy(guest)) {
            None | Some(Err(xoar_guests::Error::NoSuchGuest(_))) => Ok(()),
            Some(destroyed) => destroyed,
        }
    }

    fn fate(&self, serial: u64) -> Fate {
        match self.guests.wait_for_exit("", WaitQuery { serial: Some(serial), wait_ms: 0 }) {
            Ok(Some(exit)) => Fate::Ended(exit.reason),
            Ok(None) if self.waiting.has(serial) => Fate::WaitsForRoom,
            Ok(None) => Fate::Runs,
            Err(_) => Fate::Forgotten,
        }
    }

    fn breach(&self, serial: u64) -> Breach {
        let exit = self.guests.wait_for_exit("", WaitQuery { serial: Some(serial), wait_ms: 0 });
        match (self.guests.first_breach(serial), exit.map(|exit| exit.map(|it| it.refusals))) {
            (Some(Sighting { carrier, peer, port, .. }), _) => {
                let port = if port == 0 { String::new() } else { format!(" port {port}") };
                Breach::Some(Some(format!("{carrier} to {peer}{port}")))
            }
            (None, Ok(None | Some(Some(0)))) => Breach::None,
            (None, Ok(Some(Some(_)))) => Breach::Some(None),
            (None, Ok(Some(None)) | Err(_)) => Breach::Unknown,
        }
    }

    fn netback_of(&self, guest: &str) -> HostResult<Option<String>> {
        let vif = self.guests.vifs(guest)?.pop().map(|vif| vif.connection);
        Ok(vif.filter(|it| it.backend_state == State::Connected as u8).map(|it| it.backend))
    }

    fn ask_to_power_off(&self, guest: &str) -> HostResult<()> {
        self.guests.act(guest, GuestAction::Shutdown)
    }

    fn audit(&self, guest: &str, detail: &str, policy: &str) -> HostResult<()> {
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, policy.as_bytes()).as_ref());
        Ok(self.vm.xen().note_verdict(guest, detail, hash)?)
    }

    fn announce(&self, record: &Record) {
        self.events.announce(EventKind::Transaction, &record.guest, word(record.state));
    }

    fn log(&self, line: fmt::Arguments) {
        linux_agent::write_log(line);
    }

    fn news(&self) -> u64 {
        self.events.rings()
    }

    fn await_news(&self, seen: u64, most: Duration) {
        self.events.await_ring(seen, most);
    }
}
