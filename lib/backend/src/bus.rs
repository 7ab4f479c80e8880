//! Finds the devices of one kind, and decides which of them to look at next.
//! Trusts XenStore's events only as hints: they say where to look, and never what is there.

mod handshake;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use linux_agent::log;
use xenstore_client::{Client, Errno, Error, Event, Transport};

use crate::cache::Cache;
use crate::driver::{DeviceId, Driver};
use crate::ring::Start;
use crate::tasks::{Task, Tasks};

/// The token of the watch on the backend nodes. A frontend's has `<kind>/<device>`.
const BACKENDS: &str = "backends";

/// A device that the driver has open.
struct Device<D: Driver> {
    spec: D::Spec,
    features: Vec<(&'static str, String)>,
    /// While it is connected.
    link: Option<D::Link>,
    /// It came from the recovery box and has not been compared with XenStore yet.
    cached: bool,
}

impl<D: Driver> Device<D> {
    /// What the recovery box keeps of it, which is nothing unless it is connected.
    fn saved(&self, id: DeviceId) -> Option<(DeviceId, &D::Spec, &D::Link)> {
        Some((id, &self.spec, self.link.as_ref()?))
    }
}

/// Call [`Bus::notice`] with every XenStore event, and [`Bus::step`] while [`Bus::is_busy`].
pub struct Bus<D: Driver> {
    cache: Cache,
    devices: BTreeMap<DeviceId, Device<D>>,
    /// The devices whose frontends are watched.
    watched: BTreeSet<DeviceId>,
    /// The reasons that have yet to reach a device's `error` node.
    refusals: BTreeMap<DeviceId, String>,
    tasks: Tasks,
    /// New devices and events, which wait until the devices from before the restart have their
    /// claims back. `None` from then on.
    deferred: Option<Tasks>,
}

impl<D: Driver> Bus<D> {
    /// Connects the devices in the recovery box at once, with no XenStore request.
    pub fn start(mut cache: Cache, driver: &mut D) -> Self {
        let saved = cache.load::<(DeviceId, D::Spec, D::Link)>();
        let (mut devices, watched, refusals) = <(BTreeMap<_, Device<D>>, _, _)>::default();
        for (id, spec, link) in saved {
            if devices.contains_key(&id) {
                continue;
            }
            // Whatever is wrong with it is found again, and reported, when XenStore is read.
            let Ok(features) = driver.open(id, &spec) else { continue };
            if driver.connect(id, &link, Start::Live).is_ok() {
                devices.insert(id, Device { spec, features, link: Some(link), cached: true });
            } else {
                driver.close(id);
            }
        }
        cache.fill(devices.iter().filter_map(|(id, device)| Some((*id, device.saved(*id)?))));
        let (mut tasks, deferred) = (Tasks::default(), Some(Tasks::default()));
        tasks.push(Task::Watch);
        Self { cache, devices, watched, refusals, tasks, deferred }
    }

    pub fn is_busy(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// Whether every device from before the restart has been opened again.
    pub fn has_recovered(&self) -> bool {
        self.deferred.is_none()
    }

    /// Notes what an event may have changed. Other watches' events are ignored.
    pub fn notice(&mut self, event: &Event) {
        let path = match event.token.strip_prefix(D::KIND) {
            Some(device) => device,
            None if event.token == BACKENDS => {
                event.path.strip_prefix(&Self::directory()).unwrap_or_default()
            }
            None => return,
        };
        let mut parts = path.split('/').skip(1);
        match (parts.next().map(str::parse), parts.next().map(str::parse), parts.next()) {
            (None, ..) => self.notice_directory(None),
            (Some(Ok(domid)), None, _) => self.notice_directory(Some(domid)),
            (Some(Ok(domid)), Some(Ok(number)), None | Some("state" | "online")) => {
                self.schedule_news(Task::Visit(DeviceId { domid, number }));
            }
            _ => {}
        }
    }

    /// Ends a device whose frontend has broken the protocol.
    pub fn fail(&mut self, driver: &mut D, id: DeviceId, reason: &anyhow::Error) {
        // Where the fault may be the recovery box's, the device gets another try.
        if !self.devices.get(&id).is_some_and(|device| device.cached) {
            self.refusals.insert(id, format!("{reason:#}"));
        }
        self.close(driver, id);
        self.tasks.push(Task::Visit(id));
    }

    /// Follows a change that the Toolstack has made to an open device's nodes, so that the recovery
    /// box agrees with XenStore.
    pub fn revise(&mut self, id: DeviceId, change: impl FnOnce(&mut D::Spec)) {
        if let Some(device) = self.devices.get_mut(&id) {
            change(&mut device.spec);
            self.save(id);
        }
    }

    /// Does a few XenStore requests' worth of work, so that the rings can be served in between.
    /// Fails only if XenStore is out of reach.
    pub fn step(&mut self, store: &mut Client<impl Transport>, driver: &mut D) -> Result<()> {
        let Some(task) = self.tasks.pop() else { return Ok(()) };
        let result = match task {
            Task::Watch => self.watch(store),
            Task::Follow(id) => self.follow(store, id),
            Task::Scan(domid) => self.scan(store, domid),
            Task::Visit(id) => self.visit(store, driver, id),
        };
        if let Err(error) = result {
            match (error.downcast_ref(), task) {
                (Some(Error::Transport(_) | Error::BadReply), _) => return Err(error),
                // The request was cut short, which says nothing about the device.
                (Some(Error::Refused { errno: Errno::Io | Errno::Conflict, .. }), _) => {
                    self.tasks.push(task);
                }
                (_, Task::Visit(id)) if !self.refusals.contains_key(&id) => {
                    self.fail(driver, id, &error);
                }
                (_, Task::Visit(id)) => log!("{} {id}: {error:#}", D::KIND),
                // The visit tries again, and reports it.
                (_, Task::Follow(_)) => {}
                _ => return Err(error),
            }
        }
        if self.tasks.is_empty() {
            self.tasks = self.deferred.take().unwrap_or_default();
        }
        Ok(())
    }

    /// The devices that it knows come first: they may be gone, and hold what a new one needs.
    fn notice_directory(&mut self, only: Option<u16>) {
        let all = *DeviceId::all_of(0).start()..=*DeviceId::all_of(u16::MAX).end();
        let ids = only.map_or(all, DeviceId::all_of);
        let open = self.devices.range(ids.clone()).map(|(id, _)| id);
        for id in Vec::from_iter(open.chain(self.watched.range(ids)).copied()) {
            self.schedule_news(Task::Visit(id));
        }
        self.schedule_news(Task::Scan(only));
    }

    fn directory() -> String {
        format!("backend/{}", D::KIND)
    }

    /// The node in which a device's frontend has its state, and the token of the watch on it.
    fn frontend_watch(id: DeviceId) -> (String, String) {
        (format!("{}/state", Self::frontend(id)), format!("{}/{id}", D::KIND))
    }

    fn frontend(id: DeviceId) -> String {
        format!("/local/domain/{}/device/{}/{}", id.domid, D::KIND, id.number)
    }

    fn schedule_news(&mut self, task: Task) {
        if !self.tasks.contains(task) {
            self.deferred.as_mut().unwrap_or(&mut self.tasks).push(task);
        }
    }

    /// Each watch fires once when it is set. All are set before the first visit, so that this event
    /// causes no second one.
    fn watch(&mut self, store: &mut Client<impl Transport>) -> Result<()> {
        store.watch(&Self::directory(), BACKENDS)?;
        for task in [Task::Follow, Task::Visit] {
            self.devices.keys().for_each(|id| self.tasks.push(task(*id)));
        }
        self.tasks.push(Task::Scan(None));
        Ok(())
    }

    fn follow(&mut self, store: &mut Client<impl Transport>, id: DeviceId) -> Result<()> {
        if !self.watched.contains(&id) {
            let (path, token) = Self::frontend_watch(id);
            store.watch(&path, &token)?;
            self.watched.insert(id);
        }
        Ok(())
    }

    fn scan(&mut self, store: &mut Client<impl Transport>, only: Option<u16>) -> Result<()> {
        let mut found = Vec::new();
        if let Some(domid) = only {
            let names = store.directory(&format!("{}/{domid}", Self::directory()))?;
            let numbers = names.iter().filter_map(|name| name.parse().ok());
            let ids = numbers.map(|number| DeviceId { domid, number });
            found.extend(ids.filter(|id| !self.watched.contains(id)).map(Task::Visit));
        } else {
            let names = store.directory(&Self::directory())?;
            found
                .extend(names.iter().filter_map(|name| Some(Task::Scan(Some(name.parse().ok()?)))));
        }
        found.into_iter().for_each(|task| self.tasks.push(task));
        Ok(())
    }

    fn disconnect(&mut self, driver: &mut D, id: DeviceId) {
        if self.devices.get_mut(&id).and_then(|device| device.link.take()).is_some() {
            // First, or a restart would map grants that the frontend has put to another use.
            self.save(id);
            driver.disconnect(id);
        }
    }

    fn close(&mut self, driver: &mut D, id: DeviceId) {
        self.disconnect(driver, id);
        if self.devices.remove(&id).is_some() {
            driver.close(id);
        }
    }

    fn save(&mut self, id: DeviceId) {
        self.cache.set(id, self.devices.get(&id).and_then(|device| device.saved(id)));
    }
}
