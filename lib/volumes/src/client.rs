//! The Toolstack's side of the volume protocol. Trusts BlkBack with volumes, and no further:
//! replies are checked and bounded, and waits have a deadline.

use std::time::{Duration, Instant};

use xenstore_client::{DomId, Xenbus, path::home};

use crate::protocol::{Answer, DIRECTORY, Drive, PAGE, REPLY, REQUEST, Reply, Request};
use crate::random::random_id;
use crate::{Error, MAX_VOLUMES, Origin, Volume, check_name};

/// How long BlkBack may show no sign of work.
const SILENCE: Duration = Duration::from_secs(120);
/// How long it may work on one request.
const PATIENCE: Duration = Duration::from_secs(6 * 3600);
/// The most disks of one controller that are listed.
const MAX_DRIVES: usize = 256;

/// One Toolstack's volumes on one BlkBack. Any number of clients may ask at once.
pub struct Client {
    store: xenstore_client::Client<Xenbus>,
    directory: String,
}

impl Client {
    pub fn open(blkback: DomId, toolstack: DomId) -> Result<Self, Error> {
        let directory = format!("{}/{DIRECTORY}/{toolstack}", home(blkback));
        Ok(Self { store: xenstore_client::Client::open()?, directory })
    }

    /// Withdraws every request of this Toolstack, as it must after its own restart.
    pub fn withdraw_all(&mut self) -> Result<(), Error> {
        Ok(self.store.rm(&self.directory)?)
    }

    /// Gives a blank disk its table, or with `erase` one that holds other data.
    /// A disk that has a table keeps it, with its volumes.
    pub fn init(&mut self, erase: bool, serial: Option<String>) -> Result<(), Error> {
        self.ask(&Request::Init { erase, serial }).map(drop)
    }

    pub fn drives(&mut self) -> Result<Vec<Drive>, Error> {
        let mut all = Vec::new();
        while all.len() <= MAX_DRIVES {
            let Answer::Drives(page) = self.ask(&Request::Drives { skip: all.len() })? else {
                break;
            };
            let last = page.len() < PAGE;
            all.extend(page);
            if last {
                return Ok(all);
            }
        }
        Err(Error::Protocol)
    }

    pub fn list(&mut self) -> Result<Vec<Volume>, Error> {
        let mut all = Vec::<Volume>::new();
        while all.len() <= MAX_VOLUMES {
            let after = all.last().map(|last| last.name.clone()).unwrap_or_default();
            let Answer::Volumes(page) = self.ask(&Request::List { after })? else { break };
            page.iter().try_for_each(|volume| check_name(&volume.name))?;
            let last = page.len() < PAGE;
            all.extend(page);
            if last {
                return Ok(all);
            }
        }
        Err(Error::Protocol)
    }

    /// Also finds a volume that is not `complete`.
    pub fn find(&mut self, name: &str) -> Result<Volume, Error> {
        self.ask_about(name, |name| Request::Find { name })
    }

    /// Makes a volume of zeros.
    pub fn create(&mut self, name: &str, bytes: u64) -> Result<Volume, Error> {
        self.ask_about(name, |name| Request::Create { name, bytes, complete: true })
    }

    /// Makes a volume of zeros that no guest can use. The Toolstack attaches it to itself,
    /// fills it, detaches it and calls [`Self::finish_import`]. A new volume of the same name
    /// replaces one that was never finished.
    pub fn begin_import(&mut self, name: &str, bytes: u64) -> Result<Volume, Error> {
        self.ask_about(name, |name| Request::Create { name, bytes, complete: false })
    }

    pub fn finish_import(&mut self, volume: &Volume) -> Result<Volume, Error> {
        self.ask_about(&volume.name, |name| Request::Finish { name, id: volume.id })
    }

    /// Makes `name` a copy of `source`, which must have no writer.
    pub fn clone_volume(&mut self, source: &str, name: &str) -> Result<Volume, Error> {
        check_name(source)?;
        self.ask_about(name, |name| Request::Clone { source: source.into(), name })
    }

    /// Grows a volume that is not attached.
    pub fn resize(&mut self, name: &str, bytes: u64) -> Result<Volume, Error> {
        self.ask_about(name, |name| Request::Resize { name, bytes })
    }

    pub fn set_origin(&mut self, volume: &Volume, origin: Origin) -> Result<(), Error> {
        self.ask(&Request::SetOrigin { id: volume.id, origin }).map(drop)
    }

    /// Zeroes a volume and frees its space. A later volume of the same name is left alone.
    pub fn delete(&mut self, volume: &Volume) -> Result<(), Error> {
        self.ask(&Request::Delete { id: volume.id }).map(drop)
    }

    fn ask_about(
        &mut self,
        name: &str,
        request: impl FnOnce(String) -> Request,
    ) -> Result<Volume, Error> {
        check_name(name)?;
        match self.ask(&request(name.into()))? {
            Answer::Volume(volume) if volume.name == name => Ok(volume),
            _ => Err(Error::Protocol),
        }
    }

    fn ask(&mut self, request: &Request) -> Reply {
        let node = format!("{}/{}", self.directory, random_id()?);
        let json = serde_json::to_vec(request).map_err(|_| Error::Protocol)?;
        self.store.write(&format!("{node}/{REQUEST}"), json)?;
        let reply = self.wait_for_reply(&node);
        self.store.rm(&node)?;
        reply
    }

    fn wait_for_reply(&mut self, node: &str) -> Reply {
        self.store.watch(node, "volumes")?;
        let started = Instant::now();
        let reply = loop {
            if self.store.wait_event_for(SILENCE)?.is_none() || started.elapsed() > PATIENCE {
                break Err(Error::Timeout(SILENCE.as_secs()));
            }
            if let Some(json) = self.store.read_text(&format!("{node}/{REPLY}"))? {
                break serde_json::from_str(&json).unwrap_or(Err(Error::Protocol));
            }
        };
        self.store.unwatch(node, "volumes")?;
        reply
    }
}
