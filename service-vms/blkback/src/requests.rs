//! Takes the Toolstacks' volume requests from XenStore and answers them.
//! Trusts XenStore-State that only Toolstack `T` writes below `backend/volumes/T`.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use linux_agent::log;
use volumes::protocol::{
    Answer, DIRECTORY, PAGE, PROGRESS, REPLY, REQUEST, Request, Space, encode,
};
use volumes::{Error, Host, Progress, Use};
use xen_abi::DOMID_SELF;
use xenstore_client::xenbus::State;
use xenstore_client::{Client, Errno, Error as StoreError, Event, Xenbus};

use crate::blkif::SECTOR;
use crate::devices::Devices;
use crate::storage::Storage;

const TOKEN: &str = "volumes";
/// A long request reports its progress no more often than this.
const INTERVAL: Duration = Duration::from_millis(500);

type Store = Client<Xenbus>;

/// A Toolstack and the id of its request.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key(u16, u64);

impl Key {
    fn path(self, node: &str) -> String {
        format!("{DIRECTORY}/{}/{}/{node}", self.0, self.1)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Task {
    Watch,
    /// Lists the requests of all Toolstacks, or of one.
    Scan(Option<u16>),
    Read(Key),
}

struct Asker<'a> {
    devices: &'a Devices,
    is_host: bool,
}

impl Host for Asker<'_> {
    fn use_of(&self, volume: volumes::Key) -> Use {
        self.devices.claims.use_of(volume)
    }

    fn is_hosts_toolstack(&self) -> bool {
        self.is_host
    }
}

/// A request that has had a step and needs more.
struct Unfinished {
    /// It gets its next step once the pool's version is another than this one.
    version: Option<(u64, u64)>,
    reported: Duration,
}

pub struct Requests {
    tasks: VecDeque<Task>,
    unfinished: BTreeMap<Key, Unfinished>,
}

impl Requests {
    pub fn new() -> Self {
        Self { tasks: [Task::Watch].into(), unfinished: BTreeMap::new() }
    }

    /// Whether any request can get further, given the pool's version.
    pub fn is_busy(&mut self, version: (u64, u64)) -> bool {
        self.wake_unless(Some(version));
        !self.tasks.is_empty()
    }

    /// Gives each unfinished request another step, though the pool may not have changed.
    pub fn wake(&mut self) {
        self.wake_unless(None);
    }

    fn wake_unless(&mut self, version: Option<(u64, u64)>) {
        for (&key, unfinished) in &mut self.unfinished {
            if unfinished.version.take_if(|seen| Some(*seen) != version).is_some() {
                self.tasks.push_back(Task::Read(key));
            }
        }
    }

    pub fn notice(&mut self, event: &Event) {
        let Some(path) = event.path.strip_prefix(DIRECTORY).filter(|_| event.token == TOKEN) else {
            return;
        };
        let mut parts = path.split('/').skip(1);
        match (parts.next().map(str::parse), parts.next().map(str::parse), parts.next()) {
            (None, ..) => self.schedule(Task::Scan(None)),
            (Some(Ok(toolstack)), None, _) => self.schedule(Task::Scan(Some(toolstack))),
            (Some(Ok(toolstack)), Some(Ok(id)), Some(REQUEST)) => {
                self.schedule(Task::Read(Key(toolstack, id)));
            }
            _ => {}
        }
    }

    /// Does a little of the work that waits. Fails only if XenStore is out of reach.
    pub fn step(&mut self, store: &mut Store, storage: &mut Storage) -> anyhow::Result<()> {
        let Some(task) = self.tasks.pop_front() else { return Ok(()) };
        match self.run(task, store, storage) {
            Ok(()) => {}
            Err(error) if matches!(error.errno(), Some(Errno::Io | Errno::Conflict)) => {
                self.schedule(task)
            }
            Err(error @ (StoreError::Refused { .. } | StoreError::BadValue(_))) => {
                log!("a volume request is dropped: {error}");
                self.unfinished.retain(|&key, _| task != Task::Read(key));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn schedule(&mut self, task: Task) {
        if !self.tasks.contains(&task) {
            self.tasks.push_back(task);
        }
    }

    fn run(
        &mut self,
        task: Task,
        store: &mut Store,
        storage: &mut Storage,
    ) -> Result<(), StoreError> {
        match task {
            // Its first event brings the first scan.
            Task::Watch => store.watch(DIRECTORY, TOKEN)?,
            Task::Scan(None) => {
                for toolstack in store.directory(DIRECTORY)?.iter().flat_map(|name| name.parse()) {
                    self.schedule(Task::Scan(Some(toolstack)));
                }
            }
            Task::Scan(Some(toolstack)) => {
                let names = store.directory(&format!("{DIRECTORY}/{toolstack}"))?;
                for id in names.iter().flat_map(|name| name.parse()) {
                    self.schedule(Task::Read(Key(toolstack, id)));
                }
            }
            Task::Read(key) => {
                if self.serve(key, store, storage)? {
                    self.unfinished.remove(&key);
                }
            }
        }
        Ok(())
    }

    /// Takes a request one step further, and says whether it is over.
    fn serve(
        &mut self,
        key: Key,
        store: &mut Store,
        storage: &mut Storage,
    ) -> Result<bool, StoreError> {
        let Some(json) = store.read(&key.path(REQUEST))? else { return Ok(true) };
        if store.exists(&key.path(REPLY))? {
            return Ok(true);
        }
        let request =
            json.validate(|json| serde_json::from_slice(&json)).map_err(|_| Error::Protocol);
        let (version, now) = (Some(storage.version()), storage.now());
        let reply = match request.clone().and_then(|request| apply(key, &request, storage)) {
            Ok(Progress::Unfinished { bytes_left }) => {
                let unfinished =
                    self.unfinished.entry(key).or_insert(Unfinished { version, reported: now });
                unfinished.version = version;
                if now >= unfinished.reported + INTERVAL {
                    unfinished.reported = now;
                    write_beside(store, key, PROGRESS, bytes_left.to_string().as_bytes())?;
                }
                return Ok(false);
            }
            Ok(Progress::Done(answer)) => Ok(answer),
            Err(error) => Err(error),
        };
        // This comes before the reply, so that it is done again after a rollback.
        if let (Ok(Request::Resize { name, .. }), Ok(_)) = (&request, &reply) {
            announce_size(key.0, name, store, storage)?;
        }
        write_beside(store, key, REPLY, &encode(&reply)).map(|()| true)
    }
}

/// Writes a node of a request, unless the request has been withdrawn.
fn write_beside(store: &mut Store, key: Key, node: &str, value: &[u8]) -> Result<(), StoreError> {
    store.transaction(|store| {
        if store.exists(&key.path(REQUEST))? { store.write(&key.path(node), value) } else { Ok(()) }
    })
}

/// Lets the frontends of a volume use all of it, and tells them of its size.
fn announce_size(
    toolstack: u16,
    name: &str,
    store: &mut Store,
    storage: &mut Storage,
) -> Result<(), StoreError> {
    let owner = storage.owner(toolstack).ok();
    let found = owner.and_then(|owner| storage.pool().ok()?.find(owner, name).ok());
    let Some((key, volume)) = found else { return Ok(()) };
    let sectors = volume.bytes.div_ceil(SECTOR);
    for id in Vec::from_iter(storage.devices.claims.holders(key, true)) {
        if let Some(device) = storage.devices.get(id) {
            device.access.bytes = sectors * SECTOR;
        }
        let node = |name| format!("backend/vbd/{id}/{name}");
        // A plain write would bring a removed directory back.
        store.transaction(|store| {
            let Some(state) = store.read_text(&node("state"))? else { return Ok(()) };
            store.write(&node("sectors"), sectors.to_string())?;
            // A frontend reads the size again whenever this state is written.
            let is_connected = state == State::Connected.to_string();
            if is_connected { store.write(&node("state"), state) } else { Ok(()) }
        })?;
    }
    Ok(())
}

fn apply(
    Key(toolstack, id): Key,
    request: &Request,
    storage: &mut Storage,
) -> Result<Progress, Error> {
    let owner = storage.owner(toolstack).map_err(|error| Error::Store(error.to_string()))?;
    let is_host = storage.xen.info(toolstack).is_ok_and(|info| info.is_host());
    let answer = match request {
        Request::Drives { skip } => {
            storage.look_for_disks();
            let failure = storage.pool().err();
            let pool = storage.pool.as_ref().ok_or(failure.as_ref().unwrap_or(&Error::Blank));
            Answer::Drives(
                storage.controller.drives(pool).into_iter().skip(*skip).take(PAGE).collect(),
            )
        }
        Request::Init { erase, serial } => {
            let is_alone =
                storage.xen.info(DOMID_SELF).is_ok_and(|this| this.delegates() == [toolstack]);
            let may_erase = is_host || is_alone;
            // Beside a pool, only a disk that is named can be erased.
            if *erase && !may_erase && (serial.is_some() || storage.pool().is_err()) {
                return Err(Error::NotManager);
            }
            storage.pool = None;
            storage.look_for_disks();
            storage.adopt(storage.controller.init(*erase && may_erase, serial.as_deref()))?;
            Answer::Done
        }
        Request::Space => {
            let paused =
                storage.devices.paused().filter(|(_, it)| it.toolstack == toolstack).count() as u64;
            Answer::Space(Space { paused, ..storage.pool()?.space(owner)? })
        }
        _ => {
            storage.pool()?;
            let (pool, host) =
                (storage.pool.as_mut(), Asker { devices: &storage.devices, is_host });
            return pool.ok_or(Error::Blank)?.apply(owner, id, request, &host);
        }
    };
    Ok(Progress::Done(answer))
}
