//! Finds the devices of one kind, and decides which of them to look at next.
//! Trusts XenStore's events only as hints: they say where to look, and never what is there.

mod handshake;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anyhow::Result;
use linux_agent::log;
use xenstore_client::{Client, Errno, Error, Event, Transport};

use crate::{Cache, DeviceId, Driver, Start};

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    Watch,
    /// Finds the devices of all domains, or of one.
    Scan(Option<u16>),
    /// Brings a device in line with its nodes.
    Visit(DeviceId),
}

/// Call [`Bus::notice`] with every XenStore event, and [`Bus::step`] while [`Bus::is_busy`].
pub struct Bus<D: Driver> {
    cache: Cache,
    devices: BTreeMap<DeviceId, Device<D>>,
    /// The devices whose frontends are watched.
    watched: BTreeSet<DeviceId>,
    /// The reasons that have yet to reach a device's `error` node.
    refusals: BTreeMap<DeviceId, String>,
    tasks: VecDeque<Task>,
    /// New devices and events, which wait until the devices from before the restart have their
    /// claims back. `None` from then on.
    deferred: Option<Vec<Task>>,
}

impl<D: Driver> Bus<D> {
    /// Connects the devices in the recovery box at once, with no XenStore request.
    pub fn start(cache: Cache, driver: &mut D) -> Self {
        let saved = cache.load::<(DeviceId, D::Spec, D::Link)>();
        let (mut devices, watched, refusals) = <(BTreeMap<_, _>, _, _)>::default();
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
        let (tasks, deferred) = ([Task::Watch].into(), Some(Vec::new()));
        let bus = Self { cache, devices, watched, refusals, tasks, deferred };
        bus.save();
        bus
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
        self.schedule(Task::Visit(id));
    }

    /// Does a few XenStore requests' worth of work, so that the rings can be served in between.
    /// Fails only if XenStore is out of reach.
    pub fn step(&mut self, store: &mut Client<impl Transport>, driver: &mut D) -> Result<()> {
        let Some(task) = self.tasks.pop_front() else { return Ok(()) };
        let result = match task {
            Task::Watch => self.watch(store),
            Task::Scan(domid) => self.scan(store, domid),
            Task::Visit(id) => self.visit(store, driver, id),
        };
        if let Err(error) = result {
            match (error.downcast_ref(), task) {
                (Some(Error::Transport(_) | Error::BadReply), _) => return Err(error),
                // The request was cut short, which says nothing about the device.
                (Some(Error::Refused { errno: Errno::Io | Errno::Conflict, .. }), _) => {
                    self.schedule(task);
                }
                (_, Task::Visit(id)) if !self.refusals.contains_key(&id) => {
                    self.fail(driver, id, &error);
                }
                (_, Task::Visit(id)) => log!("{} {id}: {error:#}", D::KIND),
                _ => return Err(error),
            }
        }
        if self.tasks.is_empty() {
            self.tasks.extend(self.deferred.take().into_iter().flatten());
        }
        Ok(())
    }

    /// The devices that it knows come first: they may be gone, and hold what a new one needs.
    fn notice_directory(&mut self, only: Option<u16>) {
        let known = self.devices.keys().chain(&self.watched).copied();
        for id in Vec::from_iter(known.filter(|id| only.is_none_or(|domid| domid == id.domid))) {
            self.schedule_news(Task::Visit(id));
        }
        self.schedule_news(Task::Scan(only));
    }

    fn directory() -> String {
        format!("backend/{}", D::KIND)
    }

    fn schedule(&mut self, task: Task) {
        if !self.tasks.contains(&task) {
            self.tasks.push_back(task);
        }
    }

    fn schedule_news(&mut self, task: Task) {
        match &mut self.deferred {
            Some(deferred) if deferred.contains(&task) || self.tasks.contains(&task) => {}
            Some(deferred) => deferred.push(task),
            None => self.schedule(task),
        }
    }

    fn watch(&mut self, store: &mut Client<impl Transport>) -> Result<()> {
        store.watch(&Self::directory(), BACKENDS)?;
        self.tasks.extend(self.devices.keys().copied().map(Task::Visit));
        self.schedule(Task::Scan(None));
        Ok(())
    }

    fn scan(&mut self, store: &mut Client<impl Transport>, only: Option<u16>) -> Result<()> {
        let mut found = Vec::new();
        if let Some(domid) = only {
            let names = store.directory(&format!("{}/{domid}", Self::directory()))?;
            let numbers = names.iter().filter_map(|name| name.parse().ok());
            found.extend(numbers.map(|number| Task::Visit(DeviceId { domid, number })));
        } else {
            let names = store.directory(&Self::directory())?;
            found
                .extend(names.iter().filter_map(|name| Some(Task::Scan(Some(name.parse().ok()?)))));
        }
        found.into_iter().for_each(|task| self.schedule(task));
        Ok(())
    }

    fn disconnect(&mut self, driver: &mut D, id: DeviceId) {
        if self.devices.get_mut(&id).and_then(|device| device.link.take()).is_some() {
            // First, or a restart would map grants that the frontend has put to another use.
            self.save();
            driver.disconnect(id);
        }
    }

    fn close(&mut self, driver: &mut D, id: DeviceId) {
        self.disconnect(driver, id);
        if self.devices.remove(&id).is_some() {
            driver.close(id);
        }
    }

    fn save(&self) {
        let devices = self.devices.iter();
        self.cache.store(devices.filter_map(|(id, d)| Some((id, &d.spec, d.link.as_ref()?))));
    }
}
