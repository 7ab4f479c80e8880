//! The Toolstack's side of the volume protocol. Trusts BlkBack with volumes, and no further:
//! replies are checked and bounded, and waits have a deadline.

use std::time::{Duration, Instant};

use xenstore_client::{DomId, Xenbus, path::home};

use crate::protocol::{
    Answer, DIRECTORY, Drive, Finish, PAGE, PROGRESS, Page, Pair, REPLY, REQUEST, Range, Reply,
    Request, Space, decode,
};
use crate::random::random_id;
use crate::{Error, MAX_TOGETHER, MAX_VOLUMES, Origin, Volume, check_name};

/// How long BlkBack may show no sign of work.
const SILENCE: Duration = Duration::from_secs(120);
/// How long it may work on one request.
const PATIENCE: Duration = Duration::from_secs(48 * 3600);
/// The most disks of one controller that are listed.
const MAX_DRIVES: usize = 256;

type Observer = Box<dyn FnMut(u64) -> bool + Send>;

/// One Toolstack's volumes on one BlkBack. Any number of clients may ask at once.
pub struct Client {
    store: xenstore_client::Client<Xenbus>,
    directory: String,
    observer: Option<Observer>,
    silence: Duration,
}

impl Client {
    pub fn open(blkback: DomId, toolstack: DomId) -> Result<Self, Error> {
        let directory = format!("{}/{DIRECTORY}/{toolstack}", home(blkback));
        let store = xenstore_client::Client::open()?;
        Ok(Self { store, directory, observer: None, silence: SILENCE })
    }

    /// Gives up on a BlkBack that shows no sign of work for that long.
    pub fn impatient(self, silence: Duration) -> Self {
        Self { silence, ..self }
    }

    /// While a long request goes on, `observer` is told how many bytes are still to be zeroed. If
    /// it returns false, the request is withdrawn and fails with [`Error::Cancelled`].
    ///
    /// A deletion then goes on by itself. A reserved volume that was being made is left
    /// unfinished, and one that was growing keeps its size.
    pub fn observe(&mut self, observer: impl FnMut(u64) -> bool + Send + 'static) {
        self.observer = Some(Box::new(observer));
    }

    /// Withdraws every request of this Toolstack, as it must after its own restart.
    pub fn withdraw_all(&mut self) -> Result<(), Error> {
        Ok(self.store.rm(&self.directory)?)
    }

    /// Gives the pool the disk with that serial number, or else every blank disk, and makes the
    /// pool if there is none. With `erase` the disk may hold other data.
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

    pub fn space(&mut self) -> Result<Space, Error> {
        match self.ask(&Request::Space)? {
            Answer::Space(space) => Ok(space),
            _ => Err(Error::Protocol),
        }
    }

    /// Returns the volumes in the order of their names, including those that are unfinished.
    pub fn list(&mut self) -> Result<Vec<Volume>, Error> {
        let (mut all, mut from, started) = (Vec::new(), 0, Instant::now());
        // Volumes may come and go meanwhile.
        while all.len() <= 2 * MAX_VOLUMES && started.elapsed() < 5 * SILENCE {
            let Answer::List(page) = self.ask(&Request::List { from })? else { break };
            page.items.iter().try_for_each(|volume| check_name(&volume.name))?;
            all.extend(page.items);
            match page.next {
                Some(next) if next > from => from = next,
                Some(_) => break,
                None => {
                    all.sort_unstable_by(|one, other| one.name.cmp(&other.name));
                    return Ok(all);
                }
            }
        }
        Err(Error::Protocol)
    }

    /// Also finds a volume that is not `complete`.
    pub fn find(&mut self, name: &str) -> Result<Volume, Error> {
        self.ask_about(name, |name| Request::Find { name })
    }

    /// Returns the next ranges of `volume` that are mapped, from the offset `from` on. With
    /// `since` they are those that may differ from that volume, which may be any other.
    ///
    /// The ranges ascend and lie within the volume. Neither volume should have a writer.
    pub fn ranges(
        &mut self,
        volume: &Volume,
        since: Option<&Volume>,
        from: u64,
    ) -> Result<Page<Range>, Error> {
        let since = since.map(Volume::handle);
        let request = Request::Ranges { volume: volume.handle(), since, from };
        let Answer::Ranges(page) = self.ask(&request)? else { return Err(Error::Protocol) };
        let end = page.items.iter().try_fold(from, |end, range| {
            range.offset.checked_add(range.bytes).filter(|_| range.offset >= end)
        });
        let goes_on = |end| page.next.is_none_or(|next| next >= end && next > from);
        let is_sound = end.is_some_and(|end| end <= volume.bytes.max(from) && goes_on(end));
        if is_sound { Ok(page) } else { Err(Error::Protocol) }
    }

    /// Makes a volume of zeros, which takes room only as it is written.
    pub fn create(&mut self, name: &str, bytes: u64) -> Result<Volume, Error> {
        self.make(name, bytes, true, false)
    }

    /// Makes a volume of zeros that no guest can use. The Toolstack attaches it to itself,
    /// fills it, detaches it and calls [`Self::finish_import`]. A new volume of the same name
    /// replaces one that was never finished.
    pub fn begin_import(&mut self, name: &str, bytes: u64) -> Result<Volume, Error> {
        self.make(name, bytes, false, false)
    }

    /// Makes a volume of zeros. One that is `reserved` gets all of its blocks at once, which is a
    /// long request, and offers no discard.
    pub fn make(
        &mut self,
        name: &str,
        bytes: u64,
        complete: bool,
        reserved: bool,
    ) -> Result<Volume, Error> {
        self.ask_about(name, |name| Request::Create { name, bytes, complete, reserved })
    }

    pub fn finish_import(&mut self, volume: &Volume) -> Result<Volume, Error> {
        Ok(self.finish(vec![Finish::of(volume)])?.remove(0))
    }

    /// Makes unfinished volumes complete.
    pub fn finish(&mut self, volumes: Vec<Finish>) -> Result<Vec<Volume>, Error> {
        let names = Vec::from_iter(volumes.iter().map(|it| it.volume.name.clone()));
        self.ask_about_all(&names, &Request::Finish { volumes })
    }

    pub fn clone_volume(&mut self, source: &str, name: &str) -> Result<Volume, Error> {
        Ok(self.clone_volumes(vec![Pair::new(source, name)], true)?.remove(0))
    }

    /// Makes each target a writable volume that shares its source's blocks, all at one instant.
    /// The sources may be in use. An unfinished source gives only an unfinished target.
    pub fn clone_volumes(
        &mut self,
        pairs: Vec<Pair>,
        complete: bool,
    ) -> Result<Vec<Volume>, Error> {
        let names = targets(&pairs)?;
        self.ask_about_all(&names, &Request::Copy { pairs, read_only: false, complete })
    }

    /// As [`Self::clone_volumes`], but the targets are read-only.
    pub fn snapshot(&mut self, pairs: Vec<Pair>, complete: bool) -> Result<Vec<Volume>, Error> {
        let names = targets(&pairs)?;
        self.ask_about_all(&names, &Request::Copy { pairs, read_only: true, complete })
    }

    /// Gives each target the content, size and stamp of its source, which may be any other volume.
    /// A target keeps its id, name and path, and must be writable and unused. With `consume`
    /// the same change deletes the sources, which must be unused too.
    pub fn revert(&mut self, pairs: Vec<Pair>, consume: bool) -> Result<Vec<Volume>, Error> {
        let names = targets(&pairs)?;
        self.ask_about_all(&names, &Request::Revert { pairs, consume })
    }

    /// Renames a volume that is not attached. It forgets its path.
    pub fn rename(&mut self, volume: &Volume, name: &str) -> Result<Volume, Error> {
        self.ask_about(name, |name| Request::Rename { volume: volume.handle(), name })
    }

    /// Grows a volume. BlkBack tells the frontends that have it attached.
    pub fn resize(&mut self, name: &str, bytes: u64) -> Result<Volume, Error> {
        self.ask_about(name, |name| Request::Resize { name, bytes })
    }

    /// Makes a reserved volume an ordinary one, which offers discard from its next attachment on.
    pub fn unreserve(&mut self, name: &str) -> Result<Volume, Error> {
        self.ask_about(name, |name| Request::Unreserve { name })
    }

    pub fn set_origin(&mut self, volume: &Volume, origin: Origin) -> Result<(), Error> {
        self.ask(&Request::SetOrigin { volume: volume.handle(), origin }).map(drop)
    }

    /// Removes a volume at once, and waits until the blocks that only it had are zeroed and free.
    /// A later volume of the same name is left alone.
    pub fn delete(&mut self, volume: &Volume) -> Result<(), Error> {
        self.ask(&Request::Delete { volume: volume.handle(), wait: true }).map(drop)
    }

    /// As [`Self::delete`], but does not wait.
    pub fn abandon(&mut self, volume: &Volume) -> Result<(), Error> {
        self.ask(&Request::Delete { volume: volume.handle(), wait: false }).map(drop)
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

    fn ask_about_all(&mut self, names: &[String], request: &Request) -> Result<Vec<Volume>, Error> {
        if names.len() > MAX_TOGETHER {
            return Err(Error::TooManyTogether);
        }
        names.iter().try_for_each(|name| check_name(name))?;
        match self.ask(request)? {
            Answer::Volumes(volumes) if volumes.iter().map(|it| &it.name).eq(names) => Ok(volumes),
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
            let event = self.store.wait_event_for(self.silence)?;
            let Some(event) = event.filter(|_| started.elapsed() < PATIENCE) else {
                break Err(Error::Timeout(self.silence.as_secs()));
            };
            if !event.path.ends_with(PROGRESS) {
                if let Some(bytes) = self.store.read(&format!("{node}/{REPLY}"))? {
                    break bytes.validate(|bytes| decode(&bytes));
                }
            } else if let Some(observer) = &mut self.observer
                && let Some(left) = self.store.read_as(&format!("{node}/{PROGRESS}"))?
                && !observer(left)
            {
                break Err(Error::Cancelled);
            }
        };
        self.store.unwatch(node, "volumes")?;
        reply
    }
}

fn targets(pairs: &[Pair]) -> Result<Vec<String>, Error> {
    pairs.iter().map(|pair| check_name(&pair.source).map(|()| pair.target.clone())).collect()
}
