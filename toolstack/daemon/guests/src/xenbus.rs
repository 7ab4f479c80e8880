//! A device's two directories in XenStore, laid out as libxl does. Either end may write anything
//! to its own directory, so what is read there only ever ends a wait.

use std::time::Duration;

use manifest::node;
use vm_settings::Permit;
use xen_abi::DomId;
use xenstore_client::xenbus::ANSWERED;
use xenstore_client::xenbus::State::{self, Closed, Closing, Connected, InitWait, Initialising};
use xenstore_client::{Permission, path::home};

use crate::device::{Device, Kind, address_list};
use crate::enforcer::Enforcer;
use crate::error::{Error, Result};
use crate::host::PATIENCE;
use crate::store::{Connection, Store, read_foreign};

/// The states of an end that has let go of the device, or is gone.
const GONE: [Option<State>; 2] = [None, Some(Closed)];

/// How far a device must have come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// The backend has opened the volume or found the bridge.
    Accepted,
    /// Both ends are connected.
    Connected,
}

/// The frontend and the backend of one device.
pub struct Ends {
    store: Store,
    client: DomId,
    server: DomId,
    frontend: String,
    backend: String,
}

type Nodes = Vec<(&'static str, String)>;

impl Ends {
    pub fn new(store: &Store, client: DomId, server: DomId, device: &Device) -> Self {
        let (bus, devid) = (device.bus(), device.devid);
        let frontend = format!("{}/device/{bus}/{devid}", home(client));
        let backend = format!("{}/backend/{bus}/{client}/{devid}", home(server));
        Self { store: store.clone(), client, server, frontend, backend }
    }

    pub fn backend_path(&self) -> &str {
        &self.backend
    }

    /// Returns the frontend's nodes and the backend's.
    fn nodes(&self, device: &Device) -> (Nodes, Nodes) {
        let state = ("state", Initialising.to_string());
        let mut front = vec![
            ("backend", self.backend.clone()),
            ("backend-id", self.server.to_string()),
            state.clone(),
        ];
        let mut back = vec![
            ("frontend", self.frontend.clone()),
            ("frontend-id", self.client.to_string()),
            ("online", "1".into()),
            state,
        ];
        match &device.kind {
            Kind::Disk { vdev, volume, writable, cdrom, options } => {
                let medium = ("device-type", if *cdrom { "cdrom" } else { "disk" }.to_owned());
                front.extend([("virtual-device", device.devid.to_string()), medium.clone()]);
                let mode = if *writable { "w" } else { "r" }.into();
                back.extend([("params", volume.clone()), ("mode", mode), ("dev", vdev.clone())]);
                back.push(medium);
                back.extend(options.no_discard.then(|| ("discard-enable", "0".into())));
                back.extend(options.iops.map(|most| ("max-iops", most.to_string())));
                back.extend(options.bps.map(|most| ("max-bytes-per-second", most.to_string())));
                back.extend(options.guarded.then(|| ("guard", format!("{volume}.guard"))));
            }
            Kind::Vif { mac, bridge, ip, permit, mtu, rate, manifest, recorder, .. } => {
                let both = [("handle", device.devid.to_string()), ("mac", mac.to_string())];
                front.extend(both.clone());
                back.extend(both);
                back.push(("bridge", bridge.clone()));
                front.extend(mtu.map(|mtu| ("mtu", mtu.to_string())));
                back.extend(mtu.map(|mtu| ("mtu", mtu.to_string())));
                back.extend(rate.map(|rate| ("rate", rate.to_string())));
                back.extend(recorder.map(|mac| ("recorder", mac.to_string())));
                let words = permit.iter().map(|permit| Permit::name(*permit));
                let words = Vec::from_iter(words.chain(manifest.as_ref().map(|_| node::PERMIT)));
                back.extend((!words.is_empty()).then(|| ("permit", words.join(" "))));
                back.extend(address_list(ip).map(|addresses| ("ip", addresses)));
            }
        }
        (front, back)
    }

    /// Shows the device to both ends at once.
    pub fn plug(&self, device: &Device) -> Result<()> {
        self.plug_with(device, |store| {
            let Some(manifest) = device.manifest() else { return Ok(()) };
            let enforcer = Enforcer::netback(&self.backend);
            enforcer.install(store, &manifest.rules, &[Permission::owner(self.server)])
        })
    }

    /// The same, with what `more` writes.
    pub(crate) fn plug_with(
        &self,
        device: &Device,
        more: impl Fn(&mut Connection) -> Result<()>,
    ) -> Result<()> {
        let (front, back) = self.nodes(device);
        let ends = [
            (&self.frontend, self.client, self.server, front),
            (&self.backend, self.server, self.client, back),
        ];
        self.store.connect()?.transaction(|store| {
            for (directory, owner, reader, nodes) in &ends {
                // A guest may have put nodes there beforehand.
                store.rm(directory)?;
                store.mkdir(directory)?;
                let rights = [Permission::owner(*owner), Permission::read(*reader)];
                store.set_permissions(directory, &rights)?;
                for (name, value) in nodes {
                    store.write(&format!("{directory}/{name}"), value)?;
                }
            }
            more(store)
        })
    }

    /// Returns the frontend's state and the backend's. An end that is gone has none.
    pub fn states(&self) -> Result<(Option<State>, Option<State>)> {
        let store = &mut self.store.connect()?;
        Ok((state(store, &self.frontend)?, state(store, &self.backend)?))
    }

    /// Says whether the guest may have written to the device.
    pub fn is_connected(&self) -> Result<bool> {
        Ok(matches!(self.states()?, (Some(Connected | Closing), Some(Connected | Closing))))
    }

    /// Gives each end `patience` to come that far.
    pub fn wait_until(&self, readiness: Readiness, patience: Duration) -> Result<()> {
        let least = if readiness == Readiness::Accepted { InitWait } else { Connected };
        let mut ready = self.store.wait_for(&self.backend, patience, |store| {
            if state(store, &self.backend)?.is_some_and(|it| (least..=Connected).contains(&it)) {
                return Ok(Some(()));
            }
            match read_foreign(store, &format!("{}/error", self.backend))? {
                Some(why) => Err(Error::BackendRefuses(why)),
                None if store.exists(&self.backend)? => Ok(None),
                None => Err(Error::GuestEnded),
            }
        })?;
        if ready.is_some() && readiness == Readiness::Connected {
            ready = self.await_state(&self.frontend, &[Some(Connected)], patience)?;
        }
        ready.map_or_else(|| self.stuck("connect", patience), Ok)
    }

    /// Asks both ends to close, waits for the backend to let go, and removes the nodes.
    pub fn unplug(&self, patience: Duration) -> Result<()> {
        self.store.connect()?.transaction(|store| {
            match state(store, &self.backend)? {
                // A backend that has not taken the device up has nothing to let go of.
                Some(Initialising) => self.remove_nodes(store)?,
                None | Some(Closed) => {}
                _ => {
                    store.write(&format!("{}/online", self.backend), "0")?;
                    store.write(&format!("{}/state", self.backend), Closing.to_string())?;
                }
            }
            Result::Ok(())
        })?;
        let closed = self.await_state(&self.backend, &GONE, patience)?;
        closed.map_or_else(|| self.stuck("close", patience), |()| self.remove())
    }

    /// Takes the device away without asking either end.
    pub fn remove(&self) -> Result<()> {
        self.remove_nodes(&mut self.store.connect()?)
    }

    /// Returns how many of a disk's requests BlkBack has answered, if it says so in time.
    pub(crate) fn answered(&self, patience: Duration) -> Result<Option<u32>> {
        let node = format!("{}/{ANSWERED}", self.backend);
        self.store.connect()?.transaction(|store| match store.exists(&self.backend)? {
            true => store.write(&node, ""),
            false => Ok(()),
        })?;
        self.store.wait_for(&node, patience, |store| read_foreign(store, &node))
    }

    /// Has Linux remove the device while its backend still serves it, and waits until it has.
    ///
    /// Linux drops a disk with all that is unwritten as soon as the backend is Closing. But it
    /// takes a directory that it may not read for one that is gone, and then syncs the disk's file
    /// systems before it closes. The nodes inside keep their permissions.
    pub(crate) fn withdraw(&self, toolstack: DomId) -> Result<()> {
        let rights = [Permission::owner(toolstack), Permission::read(self.server)];
        self.store.connect()?.set_permissions(&self.frontend, &rights)?;
        let closed = self.await_state(&self.frontend, &GONE, PATIENCE)?;
        closed.map_or_else(|| self.stuck("close", PATIENCE), Ok)
    }

    fn remove_nodes(&self, store: &mut Connection) -> Result<()> {
        store.rm(&self.backend)?;
        Ok(store.rm(&self.frontend)?)
    }

    fn await_state(
        &self,
        end: &str,
        wanted: &[Option<State>],
        patience: Duration,
    ) -> Result<Option<()>> {
        self.store.wait_for(&format!("{end}/state"), patience, |store| {
            Ok(wanted.contains(&state(store, end)?).then_some(()))
        })
    }

    fn stuck(&self, verb: &'static str, patience: Duration) -> Result<()> {
        let (front, back) = self.states()?;
        let [frontend, backend] = [front, back].map(|state| state.map_or("unknown", State::name));
        Err(Error::Stuck { verb, patience, frontend, backend })
    }
}

fn state(store: &mut Connection, directory: &str) -> Result<Option<State>> {
    read_foreign(store, &format!("{directory}/state"))
}
