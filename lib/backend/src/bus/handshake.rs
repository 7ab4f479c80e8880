//! The backend's side of the xenbus handshake for one device.
//! Trusts a Toolstack with its own devices' backend nodes, and a frontend with nothing.
//!
//! It acts on the states that it finds and never on their changes, so a restart is no special
//! case: a device that is found Connected is taken up again, and nothing is written.

use anyhow::Result;
use linux_agent::log;
use xenstore_client::xenbus::State::{self, *};
use xenstore_client::{Client, Errno, Error, Transport};

use super::{Bus, Device};
use crate::directory::Directory;
use crate::driver::{DeviceId, Driver, Nodes};
use crate::ring::Start;
use crate::tasks::Task;

/// The backend's node that says whether it has taken up the ring that the frontend's nodes name.
/// The state Closing does not tell: Windows closes a device before it first connects, and those
/// nodes are then missing, or left over from the firmware's driver.
const ATTACHED: &str = "attached";

/// In characters.
const MAX_ERROR: usize = 500;

/// One device's two directories.
struct Ends<'a, T> {
    store: &'a mut Client<T>,
    backend: Directory,
    frontend: Directory,
}

impl<T: Transport> Ends<'_, T> {
    fn state(&mut self) -> Result<Option<State>, Error> {
        readable(self.backend.read(self.store, "state"))
    }

    /// A frontend that is gone, or hides or garbles its state, has none.
    fn frontend_state(&mut self) -> Result<Option<State>, Error> {
        readable(self.frontend.read(self.store, "state"))
    }

    fn backend<R>(&mut self, read: impl FnOnce(&mut Nodes) -> R) -> R {
        read(&mut Nodes(&mut |name| self.backend.read(self.store, name)))
    }

    fn frontend<R>(&mut self, read: impl FnOnce(&mut Nodes) -> R) -> R {
        read(&mut Nodes(&mut |name| self.frontend.read(self.store, name)))
    }

    /// Whether the frontend may connect again once it has closed.
    fn is_online(&mut self) -> Result<bool> {
        self.backend(|nodes| {
            Ok(nodes.flag("online")? && nodes.optional::<String>("error")?.is_none())
        })
    }

    fn is_attached(&mut self) -> Result<bool> {
        Ok(self.backend(|nodes| nodes.optional::<u8>(ATTACHED))? != Some(0))
    }

    /// Writes `nodes` and the new state, unless the Toolstack has changed the state or removed
    /// the device meanwhile. A plain write would bring a removed directory back.
    fn switch(&mut self, from: State, to: State, nodes: &[(&str, String)]) -> Result<bool, Error> {
        let backend = &self.backend.path;
        self.store.transaction(|store| {
            let state = format!("{backend}/state");
            if readable(store.read_text(&state))? != Some(from) {
                return Ok(false);
            }
            for (name, value) in nodes {
                store.write(&format!("{backend}/{name}"), value)?;
            }
            if let InitWait | Connected = to {
                let attached = if to == Connected { "1" } else { "0" };
                store.write(&format!("{backend}/{ATTACHED}"), attached)?;
            }
            store.write(&state, to.to_string()).map(|()| true)
        })
    }
}

fn readable(state: Result<Option<String>, Error>) -> Result<Option<State>, Error> {
    match state {
        Err(Error::BadValue(_) | Error::Refused { errno: Errno::Denied, .. }) => Ok(None),
        other => Ok(other?.and_then(|text| text.parse().ok())),
    }
}

impl<D: Driver> Bus<D> {
    /// Takes one step of the handshake. Its own write of `state` brings the next visit.
    pub(super) fn visit(
        &mut self,
        store: &mut Client<impl Transport>,
        driver: &mut D,
        id: DeviceId,
    ) -> Result<()> {
        let backend = Directory::new(format!("{}/{id}", Self::directory()));
        let ends = &mut Ends { store, backend, frontend: Directory::new(Self::frontend(id)) };

        let Some(state) = ends.state()? else {
            self.close(driver, id);
            driver.forget(id);
            if self.watched.contains(&id) {
                let (path, token) = Self::frontend_watch(id);
                ends.store.unwatch(&path, &token)?;
            }
            self.watched.remove(&id);
            self.refusals.remove(&id);
            return Ok(());
        };
        if let Some(reason) = self.refusals.get(&id) {
            log!("{} {id} is refused: {reason}", D::KIND);
            let text = reason.chars().filter(|c| !c.is_control()).take(MAX_ERROR).collect();
            ends.switch(state, Closed, &[("error", text)])?;
            self.refusals.remove(&id);
            return Ok(());
        }
        self.follow(ends.store, id)?;
        self.check_cached(ends, driver, id)?;

        match (state, ends.frontend_state()?) {
            (Initialising, _) => {
                // If it is open, the Toolstack has removed it and made it anew.
                self.close(driver, id);
                driver.forget(id);
                if self.has_recovered() {
                    let spec = ends.backend(|nodes| driver.spec(id, nodes))?;
                    driver.admit(id, &spec)?;
                    let features = self.open_as(driver, id, spec)?;
                    ends.switch(state, InitWait, &features)?;
                } else {
                    self.schedule_news(Task::Visit(id));
                }
            }
            (InitWait, None | Some(Initialising)) => drop(self.open(ends, driver, id)?),
            (InitWait, Some(Initialised | Connected)) => {
                self.disconnect(driver, id);
                self.connect(ends, driver, id, Start::Fresh)?;
                // A ring is served only once it is Connected, and so is Live to a later life.
                let switched = ends.switch(state, Connected, &[]);
                if switched == Ok(true) {
                    self.save(id)
                } else {
                    self.disconnect(driver, id)
                }
                switched?;
            }
            (Connected, Some(Initialised | Connected)) => self.adopt(ends, driver, id)?,
            (Closing, Some(Initialised | Connected | Closing)) if ends.is_attached()? => {
                self.open(ends, driver, id)?;
                // A frontend that is closing may have taken its ring back, and that is no fault.
                match self.adopt(ends, driver, id) {
                    Err(error) if error.is::<Error>() => return Err(error),
                    _ => {}
                }
            }
            (Closing, Some(Closing)) if ends.is_online()? => drop(self.open(ends, driver, id)?),
            (InitWait | Connected, Some(Closing)) => {
                self.open(ends, driver, id)?;
                ends.switch(state, Closing, &[])?;
            }
            (_, frontend) => {
                self.disconnect(driver, id);
                if !ends.is_online()? {
                    self.close(driver, id);
                } else {
                    self.open(ends, driver, id)?;
                    if frontend == Some(Initialising) {
                        // A new kernel in the guest, or the driver loaded again.
                        return Ok(ends.switch(state, InitWait, &[]).map(drop)?);
                    }
                }
                if state != Closed {
                    ends.switch(state, Closed, &[])?;
                }
            }
        }
        Ok(())
    }

    /// Writes a node that is part of an open device's spec. `change` makes the same change to the
    /// spec, so that the recovery box agrees with XenStore.
    pub fn amend(
        &mut self,
        store: &mut Client<impl Transport>,
        id: DeviceId,
        name: &str,
        value: &str,
        change: impl FnOnce(&mut D::Spec),
    ) -> Result<(), Error> {
        let Some(device) = self.devices.get_mut(&id) else { return Ok(()) };
        let backend = format!("backend/{}/{id}", D::KIND);
        let is_written = store.transaction(|store| {
            // The Toolstack may have removed the device, or made another in its place.
            match readable(store.read_text(&format!("{backend}/state")))? {
                None | Some(Initialising) => Ok(false),
                Some(_) => store.write(&format!("{backend}/{name}"), value).map(|()| true),
            }
        })?;
        if is_written {
            change(&mut device.spec);
            self.save(id);
        }
        Ok(())
    }

    /// Drops a device that came from the recovery box, unless XenStore says the same.
    fn check_cached(
        &mut self,
        ends: &mut Ends<impl Transport>,
        driver: &mut D,
        id: DeviceId,
    ) -> Result<()> {
        let Some(device) = self.devices.get_mut(&id).filter(|device| device.cached) else {
            return Ok(());
        };
        device.cached = ends.backend(|nodes| driver.spec(id, nodes))? != device.spec
            || Some(ends.frontend(|nodes| driver.link(nodes))?) != device.link;
        if device.cached {
            log!("the recovery box was wrong about {} {id}; XenStore's values are used", D::KIND);
            self.close(driver, id);
        }
        Ok(())
    }

    /// Opens a device unless it is open, and returns its features.
    fn open(
        &mut self,
        ends: &mut Ends<impl Transport>,
        driver: &mut D,
        id: DeviceId,
    ) -> Result<Vec<(&'static str, String)>> {
        if let Some(device) = self.devices.get(&id) {
            return Ok(device.features.clone());
        }
        let spec = ends.backend(|nodes| driver.spec(id, nodes))?;
        self.open_as(driver, id, spec)
    }

    fn open_as(
        &mut self,
        driver: &mut D,
        id: DeviceId,
        spec: D::Spec,
    ) -> Result<Vec<(&'static str, String)>> {
        let features = driver.open(id, &spec)?;
        self.devices
            .insert(id, Device { spec, features: features.clone(), link: None, cached: false });
        Ok(features)
    }

    fn connect(
        &mut self,
        ends: &mut Ends<impl Transport>,
        driver: &mut D,
        id: DeviceId,
        start: Start,
    ) -> Result<()> {
        self.open(ends, driver, id)?;
        let link = ends.frontend(|nodes| driver.link(nodes))?;
        driver.connect(id, &link, start)?;
        self.devices.entry(id).and_modify(|device| device.link = Some(link));
        Ok(())
    }

    /// Takes up the ring of a device that an earlier life has connected.
    fn adopt(
        &mut self,
        ends: &mut Ends<impl Transport>,
        driver: &mut D,
        id: DeviceId,
    ) -> Result<()> {
        if self.devices.get(&id).is_none_or(|device| device.link.is_none()) {
            self.connect(ends, driver, id, Start::Live)?;
            self.save(id);
        }
        Ok(())
    }
}
