//! A device's two directories in XenStore, laid out as libxl does. Either end may write anything
//! to its own, so their states only ever end a wait.

use std::time::Duration;

use vm_settings::Permit;
use xen_abi::DomId;
use xenstore_client::{Permission, path::home};

use super::{Device, Kind};
use crate::PATIENCE;
use crate::error::{Result, refusal};
use crate::store::{self, Store, read_foreign};

const INITIALISING: u8 = 1;
const INIT_WAIT: u8 = 2;
const CONNECTED: u8 = 4;
const CLOSING: u8 = 5;
const CLOSED: u8 = 6;
const STATE_NAMES: [&str; 7] =
    ["unknown", "initialising", "waiting", "initialised", "connected", "closing", "closed"];

/// How far a device must have come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// The backend has opened the volume or found the bridge.
    Accepted,
    /// Both ends are connected.
    Connected,
}

/// Where a device is in XenStore.
pub struct Ends {
    client: DomId,
    server: DomId,
    pub frontend: String,
    pub backend: String,
}

type Nodes = Vec<(&'static str, String)>;

impl Ends {
    pub fn of(client: DomId, device: &Device) -> Self {
        let (server, bus, devid) = (device.backend, device.bus(), device.devid);
        let frontend = format!("{}/device/{bus}/{devid}", home(client));
        let backend = format!("{}/backend/{bus}/{client}/{devid}", home(server));
        Self { client, server, frontend, backend }
    }

    /// The frontend's nodes and the backend's.
    fn nodes(&self, device: &Device) -> (Nodes, Nodes) {
        let state = ("state", INITIALISING.to_string());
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
            Kind::Disk { vdev, volume, writable, cdrom } => {
                let medium = ("device-type", if *cdrom { "cdrom" } else { "disk" }.to_owned());
                front.extend([("virtual-device", device.devid.to_string()), medium.clone()]);
                let mode = if *writable { "w" } else { "r" }.into();
                back.extend([("params", volume.clone()), ("mode", mode), ("dev", vdev.clone())]);
                back.push(medium);
            }
            Kind::Vif { mac, bridge, ip, permit, .. } => {
                let both = [("handle", device.devid.to_string()), ("mac", mac.to_string())];
                front.extend(both.clone());
                back.extend(both);
                back.push(("bridge", bridge.clone()));
                back.extend((!permit.is_empty()).then(|| ("permit", Permit::join(permit))));
                if !ip.is_empty() {
                    back.push(("ip", Vec::from_iter(ip.iter().map(|a| a.to_string())).join(" ")));
                }
            }
        }
        (front, back)
    }

    /// Shows the device to both ends at once.
    pub fn plug(&self, store: &mut Store, device: &Device) -> Result<()> {
        let (front, back) = self.nodes(device);
        let ends = [
            (&self.frontend, self.client, self.server, front),
            (&self.backend, self.server, self.client, back),
        ];
        Ok(store.transaction(|store| {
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
            Ok::<_, xenstore_client::Error>(())
        })?)
    }

    /// The frontend's state and the backend's.
    pub fn states(&self, store: &mut Store) -> Result<(u8, u8)> {
        Ok((state(store, &self.frontend)?, state(store, &self.backend)?))
    }

    pub fn wait_until(&self, readiness: Readiness) -> Result<()> {
        self.wait_within(readiness, PATIENCE)
    }

    /// Gives each end that long.
    pub fn wait_within(&self, readiness: Readiness, patience: Duration) -> Result<()> {
        let node = |directory: &str| format!("{directory}/state");
        let least = if readiness == Readiness::Accepted { INIT_WAIT } else { CONNECTED };
        let mut ready = store::wait_for(&self.backend, patience, |store| {
            if (least..=CONNECTED).contains(&state(store, &self.backend)?) {
                return Ok(Some(()));
            }
            match read_foreign::<String>(store, &format!("{}/error", self.backend))? {
                Some(why) => Err(refusal!(Conflict, "its backend refuses it: {why}")),
                None if store.exists(&self.backend)? => Ok(None),
                None => Err(refusal!(NotFound, "the guest has ended")),
            }
        })?;
        if ready.is_some() && readiness == Readiness::Connected {
            ready = store::wait_for(&node(&self.frontend), patience, |store| {
                Ok((state(store, &self.frontend)? == CONNECTED).then_some(()))
            })?;
        }
        ready.map_or_else(|| self.stuck("connect", patience), Ok)
    }

    /// Asks both ends to close, waits for the backend to let go, and removes the nodes.
    pub fn unplug(&self, store: &mut Store, patience: Duration) -> Result<()> {
        store.transaction(|store| {
            // A backend that has not taken the device up has nothing to let go of.
            if state(store, &self.backend)? == INITIALISING {
                self.remove(store)?;
            } else if !matches!(state(store, &self.backend)?, 0 | CLOSED) {
                store.write(&format!("{}/online", self.backend), "0")?;
                store.write(&format!("{}/state", self.backend), CLOSING.to_string())?;
            }
            Ok::<_, crate::error::Error>(())
        })?;
        let closed = store::wait_for(&format!("{}/state", self.backend), patience, |store| {
            Ok(matches!(state(store, &self.backend)?, 0 | CLOSED).then_some(()))
        })?;
        closed.map_or_else(|| self.stuck("close", patience), |()| self.remove(store))
    }

    /// Whether the guest may have written to it.
    pub fn is_connected(&self, store: &mut Store) -> Result<bool> {
        Ok(matches!(self.states(store)?, (CONNECTED | CLOSING, CONNECTED | CLOSING)))
    }

    /// How many of a disk's requests BlkBack has answered, if it says so within `patience`.
    pub fn answered(&self, store: &mut Store, patience: Duration) -> Result<Option<u32>> {
        let node = format!("{}/answered", self.backend);
        store.transaction(|store| match store.exists(&self.backend)? {
            true => store.write(&node, ""),
            false => Ok(()),
        })?;
        store::wait_for(&node, patience, |store| read_foreign(store, &node))
    }

    /// Has Linux remove the device while its backend still serves it, and waits until it has.
    ///
    /// Linux drops a disk with all that is unwritten as soon as the backend is Closing. But it
    /// takes a directory that it may not read for one that is gone, and then syncs the disk's file
    /// systems before it closes. The nodes inside keep their permissions.
    pub fn withdraw(&self, store: &mut Store, toolstack: DomId) -> Result<()> {
        let rights = [Permission::owner(toolstack), Permission::read(self.server)];
        store.set_permissions(&self.frontend, &rights)?;
        let closed = store::wait_for(&format!("{}/state", self.frontend), PATIENCE, |store| {
            Ok(matches!(state(store, &self.frontend)?, 0 | CLOSED).then_some(()))
        })?;
        closed.map_or_else(|| self.stuck("close", PATIENCE), Ok)
    }

    /// Takes the device away without asking.
    pub fn remove(&self, store: &mut Store) -> Result<()> {
        store.rm(&self.backend)?;
        Ok(store.rm(&self.frontend)?)
    }

    fn stuck(&self, verb: &str, patience: Duration) -> Result<()> {
        let (front, back) = self.states(&mut Store::open()?)?;
        let [front, back] = [front, back].map(|state| STATE_NAMES[usize::from(state)]);
        Err(refusal!(
            Timeout,
            "it did not {verb} in {} s: its frontend is {front} and its backend is {back}",
            patience.as_secs_f64()
        ))
    }
}

fn state(store: &mut Store, directory: &str) -> Result<u8> {
    let state = read_foreign(store, &format!("{directory}/state"))?;
    Ok(state.filter(|state| *state <= CLOSED).unwrap_or(0))
}
