//! Takes the Toolstacks' volume requests from XenStore and answers them.
//! Trusts XenStore-State that only Toolstack `T` writes below `backend/volumes/T`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use linux_agent::log;
use volumes::protocol::{Answer, DIRECTORY, PAGE, PROGRESS, REPLY, REQUEST, Reply, Request};
use volumes::{Error, Extent, Host, Progress, Table, Use};
use xen_abi::DOMID_SELF;
use xenstore_client::{Client, Errno, Error as StoreError, Event, Xenbus};

use crate::devices::{Devices, Storage};

const TOKEN: &str = "volumes";
/// How long a volume is filled at a stretch, while the guests' requests wait.
const STRETCH: Duration = Duration::from_millis(100);

type Store = Client<Xenbus>;

/// A Toolstack and the id of its request.
#[derive(Clone, Copy, PartialEq)]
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

struct Stretch<'a> {
    devices: &'a Devices,
    started: Instant,
}

impl Host for Stretch<'_> {
    fn use_of(&self, volume: &Extent) -> Use {
        self.devices.use_of(volume)
    }

    fn should_pause(&self) -> bool {
        self.started.elapsed() >= STRETCH
    }
}

pub struct Requests {
    tasks: VecDeque<Task>,
    /// The long requests. Only the first is worked on.
    long: VecDeque<Key>,
}

impl Requests {
    pub fn new() -> Self {
        Self { tasks: [Task::Watch].into(), long: VecDeque::new() }
    }

    pub fn is_busy(&self) -> bool {
        !self.tasks.is_empty()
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
                self.long.retain(|&key| task != Task::Read(key));
            }
            Err(error) => return Err(error.into()),
        }
        if let Some(&key) = self.long.front() {
            self.schedule(Task::Read(key));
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
                    // What an earlier life has begun goes first, or its progress would be lost.
                    if storage.table.as_ref().and_then(Table::unfinished) == Some(id)
                        && self.long.is_empty()
                    {
                        self.long.push_back(Key(toolstack, id));
                    }
                    self.schedule(Task::Read(Key(toolstack, id)));
                }
            }
            Task::Read(key) => {
                if self.serve(key, store, storage)? {
                    self.long.retain(|&other| other != key);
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
        let request = json.validate(|json| serde_json::from_slice::<Request>(&json));
        use Request::{Copy, Create, Delete, Resize};
        if let Ok(Create { .. } | Copy { .. } | Resize { .. } | Delete { .. }) = request {
            if !self.long.contains(&key) {
                self.long.push_back(key);
            }
            if self.long.front() != Some(&key) {
                return Ok(false);
            }
        }
        let progress = request.map_err(|_| Error::Protocol).and_then(|r| apply(key, &r, storage));
        let reply: Reply = match progress {
            Ok(Progress::Unfinished) => {
                // Also for those that wait behind it, so that their Toolstacks keep waiting.
                for &key in &self.long {
                    write_beside(store, key, PROGRESS, b"0")?;
                }
                return Ok(false);
            }
            Ok(Progress::Done(answer)) => Ok(answer),
            Err(error) => Err(error),
        };
        write_beside(store, key, REPLY, &volumes::protocol::encode(&reply))?;
        Ok(true)
    }
}

/// Writes a node of a request, unless the request has been withdrawn.
fn write_beside(store: &mut Store, key: Key, node: &str, value: &[u8]) -> Result<(), StoreError> {
    store.transaction(|store| {
        if store.exists(&key.path(REQUEST))? { store.write(&key.path(node), value) } else { Ok(()) }
    })
}

fn apply(
    Key(toolstack, id): Key,
    request: &Request,
    storage: &mut Storage,
) -> Result<Progress, Error> {
    let owner = storage.owner(toolstack).map_err(|error| Error::Store(error.to_string()))?;
    let opened = storage.take_table();
    let mut table = match request {
        Request::Drives { skip } => {
            storage.table = opened.ok();
            let page = storage.controller.drives().into_iter().skip(*skip).take(PAGE);
            return Ok(Progress::Done(Answer::Drives(page.collect())));
        }
        // A disk that has been served since the last rollback may still have guests.
        Request::Init { erase, serial } if storage.disk.is_none() => {
            if *erase && !manages(toolstack, storage) {
                return Err(Error::NotManager);
            }
            let table = storage.controller.init(*erase, serial.as_deref())?;
            storage.adopt(table)
        }
        Request::Init { serial: Some(serial), .. } => {
            storage.table = Some(opened?);
            storage.controller.init(false, Some(serial))?;
            return Ok(Progress::Done(Answer::Done));
        }
        _ => opened?,
    };
    let stretch = Stretch { devices: &storage.devices, started: Instant::now() };
    let progress = table.apply(owner, id, request, &stretch);
    if !matches!(progress, Err(Error::Io(_))) {
        storage.table = Some(table);
    }
    progress
}

/// Whether a Toolstack is the host's, or the only one that this VM is delegated to.
fn manages(toolstack: u16, Storage { xen, .. }: &Storage) -> bool {
    xen.info(toolstack).is_ok_and(|info| info.is_host())
        || xen.info(DOMID_SELF).is_ok_and(|this| this.delegates() == [toolstack])
}
