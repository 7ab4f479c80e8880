//! The calls. A descriptor's side is chosen when it is opened, and never changes.

use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use private_protocol::call::{
    Address, Answer, Call, Descriptor, Interest, MAX_DATA, MAX_DESCRIPTORS, Mode, Seek, Status,
};
use private_protocol::{Bundle, Resource, Side, normalise, side_of};
use tainted::Tainted;

use crate::forward::Forwarder;
use crate::machine::{Machine, Wait};
use crate::xen::Xen;
use crate::{Error, Result, private};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fd(Descriptor);

enum Open<'a> {
    File(private::File<'a>),
    Console,
    /// It is the guest's, in the session with that number.
    Guest(u64),
}

/// No call on a socket or the user interface blocks. It gives [`Error::WouldBlock`], and
/// [`Self::poll`] waits.
pub struct System<'a, M = Xen> {
    bundle: Bundle<'a>,
    guest: Forwarder<M>,
    open: Vec<Option<Open<'a>>>,
}

fn normal(path: &str) -> Result<String> {
    normalise(path).ok_or(Error::BadPath)
}

fn status(answer: Answer, _: &[u8]) -> Option<Tainted<Status>> {
    if let Answer::Status(status) = answer { Some(Tainted::new(status)) } else { None }
}

/// Calls that take a path or an address, and so are routed.
impl<'a, M: Machine> System<'a, M> {
    pub fn new(bundle: Bundle<'a>, machine: M) -> Self {
        Self { bundle, guest: Forwarder::new(machine, PATIENCE), open: Vec::new() }
    }

    /// Sets how long a call waits for `xoar-host` to appear, and then for its answer.
    pub fn set_patience(&mut self, patience: Duration) {
        self.guest.patience = patience;
    }

    /// Goes to the guest and back, and does nothing there.
    pub fn null(&mut self) -> Result<()> {
        self.guest.attach()?;
        self.guest.order(&Call::Null)
    }

    pub fn open(&mut self, path: &str, mode: Mode) -> Result<Fd> {
        let path = &normal(path)?;
        match self.route(Resource::Disk(path)) {
            Side::Private if mode != Mode::Read => Err(Error::ReadOnly),
            Side::Private => self.add(Open::File(private::open(&self.bundle.files, path)?)),
            Side::Guest => self.open_in_guest(|fd| Call::Open(fd, path, mode)),
        }
    }

    /// Opens the application's own console, or the terminal of `xoar-host`.
    pub fn open_ui(&mut self) -> Result<Fd> {
        match self.route(Resource::Ui) {
            Side::Private => self.add(Open::Console),
            Side::Guest => self.open_in_guest(Call::OpenUi),
        }
    }

    /// A Unix socket takes the place of one that nobody listens on.
    #[allow(clippy::redundant_closure, reason = "a variant alone is not generic over its lifetime")]
    pub fn listen(&mut self, address: Address) -> Result<Fd> {
        self.open_socket(address, |fd, address| Call::Listen(fd, address))
    }

    #[allow(clippy::redundant_closure, reason = "a variant alone is not generic over its lifetime")]
    pub fn connect(&mut self, address: Address) -> Result<Fd> {
        self.open_socket(address, |fd, address| Call::Connect(fd, address))
    }

    pub fn stat(&mut self, path: &str) -> Result<Tainted<Status>> {
        let path = &normal(path)?;
        if self.route(Resource::Disk(path)) == Side::Private {
            return private::status(&self.bundle.files, path).map(Tainted::new);
        }
        self.guest.attach()?;
        self.guest.call(&Call::Stat(path), &[], status)
    }

    /// Removes a file or an empty folder.
    pub fn unlink(&mut self, path: &str) -> Result<()> {
        let path = self.changeable(path)?;
        self.guest.attach()?;
        self.guest.order(&Call::Unlink(&path))
    }

    pub fn mkdir(&mut self, path: &str) -> Result<()> {
        let path = self.changeable(path)?;
        self.guest.attach()?;
        self.guest.order(&Call::Mkdir(&path))
    }

    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let (from, to) = (self.changeable(from)?, self.changeable(to)?);
        self.guest.attach()?;
        self.guest.order(&Call::Rename(&from, &to))
    }

    fn route(&self, resource: Resource) -> Side {
        side_of(&self.bundle.routes, resource).unwrap_or(Side::Guest)
    }

    fn changeable(&self, path: &str) -> Result<String> {
        let path = normal(path)?;
        match self.route(Resource::Disk(&path)) {
            Side::Private => Err(Error::ReadOnly),
            Side::Guest => Ok(path),
        }
    }

    fn open_socket(
        &mut self,
        address: Address,
        call: for<'b> fn(Descriptor, Address<'b>) -> Call<'b>,
    ) -> Result<Fd> {
        let path;
        let (resource, address) = match address {
            Address::Unix(written) => {
                path = normal(written)?;
                (Resource::Unix(&path), Address::Unix(&path))
            }
            Address::Tcp(_) => (Resource::Tcp, address),
        };
        match self.route(resource) {
            Side::Private => Err(Error::NoNetwork),
            Side::Guest => self.open_in_guest(|fd| call(fd, address)),
        }
    }

    fn open_in_guest<'b>(&mut self, call: impl FnOnce(Descriptor) -> Call<'b>) -> Result<Fd> {
        let session = self.guest.attach()?;
        self.open_in(session, call)
    }

    fn open_in<'b>(
        &mut self,
        session: u64,
        call: impl FnOnce(Descriptor) -> Call<'b>,
    ) -> Result<Fd> {
        let Fd(fd) = self.free()?;
        self.guest
            .call(&call(fd), &[], |answer, _| (answer == Answer::Opened(fd)).then_some(()))?;
        self.add(Open::Guest(session))
    }

    fn free(&self) -> Result<Fd> {
        let index = self.open.iter().position(Option::is_none).unwrap_or(self.open.len());
        (index < MAX_DESCRIPTORS).then_some(Fd(index as Descriptor)).ok_or(Error::TooManyOpen)
    }

    fn add(&mut self, open: Open<'a>) -> Result<Fd> {
        let fd = self.free()?;
        match self.open.get_mut(usize::from(fd.0)) {
            Some(slot) => *slot = Some(open),
            None => self.open.push(Some(open)),
        }
        Ok(fd)
    }
}

/// Calls on a descriptor.
impl<'a, M: Machine> System<'a, M> {
    pub fn side(&mut self, fd: Fd) -> Result<Side> {
        self.get(fd)
            .map(|it| if matches!(it, Open::Guest(_)) { Side::Guest } else { Side::Private })
    }

    /// The descriptor is free afterwards, whatever the outcome.
    pub fn close(&mut self, fd: Fd) -> Result<()> {
        let open = self.open.get_mut(usize::from(fd.0)).and_then(Option::take);
        match open.ok_or(Error::BadDescriptor)? {
            Open::Guest(session) if self.guest.machine.session() == Some(session) => {
                self.guest.order(&Call::Close(fd.0))
            }
            Open::Guest(_) => Err(Error::HostGone),
            Open::File(_) | Open::Console => Ok(()),
        }
    }

    pub fn accept(&mut self, listener: Fd) -> Result<Fd> {
        let Open::Guest(session) = *self.get(listener)? else { return Err(Error::Unsupported) };
        self.open_in(session, |new| Call::Accept { new, listener: listener.0 })
    }

    /// Returns the start of `to`, which is empty at the end of a file. It is tainted on both
    /// sides, since the config chooses the side and the program does not.
    pub fn read<'b>(&mut self, fd: Fd, to: &'b mut [u8]) -> Result<Tainted<&'b [u8]>> {
        let count = match self.get(fd)? {
            Open::File(file) => file.read(to),
            Open::Console => match self.guest.machine.read_console(to) {
                0 if !to.is_empty() => return Err(Error::WouldBlock),
                count => count,
            },
            Open::Guest(_) => {
                let most = to.len().min(MAX_DATA);
                self.guest.call(&Call::Read(fd.0, most as u32), &[], |answer, data| {
                    let room = to[..most].get_mut(..data.len()).filter(|_| answer == Answer::Data);
                    room.map(|room| room.copy_from_slice(data)).map(|()| data.len())
                })?
            }
        };
        Ok(Tainted::new(&to[..count]))
    }

    /// Returns how many bytes were taken, which is never 0 unless there were none.
    pub fn write(&mut self, fd: Fd, bytes: &[u8]) -> Result<usize> {
        match self.get(fd)? {
            Open::File(_) => Err(Error::ReadOnly),
            Open::Console => {
                self.guest.machine.write_console(bytes);
                Ok(bytes.len())
            }
            Open::Guest(_) => {
                let bytes = &bytes[..bytes.len().min(MAX_DATA)];
                let possible = bytes.len().min(1)..=bytes.len();
                self.guest.call(&Call::Write(fd.0), bytes, |answer, _| match answer {
                    Answer::Written(count) => {
                        Some(count as usize).filter(|it| possible.contains(it))
                    }
                    _ => None,
                })
            }
        }
    }

    pub fn seek(&mut self, fd: Fd, to: Seek) -> Result<Tainted<u64>> {
        let offset = match self.get(fd)? {
            Open::File(file) => file.seek(to),
            Open::Console => Err(Error::Unsupported),
            Open::Guest(_) => self.guest.call(&Call::Seek(fd.0, to), &[], |answer, _| {
                if let Answer::Offset(offset) = answer { Some(offset) } else { None }
            }),
        };
        offset.map(Tainted::new)
    }

    pub fn fstat(&mut self, fd: Fd) -> Result<Tainted<Status>> {
        match self.get(fd)? {
            Open::File(file) => Ok(Tainted::new(file.status())),
            Open::Console => Err(Error::Unsupported),
            Open::Guest(_) => self.guest.call(&Call::Fstat(fd.0), &[], status),
        }
    }

    pub fn sync(&mut self, fd: Fd) -> Result<()> {
        match self.side(fd)? {
            Side::Private => Ok(()),
            Side::Guest => self.guest.order(&Call::Sync(fd.0)),
        }
    }

    /// Tells a socket's peer that no more will be written.
    pub fn shutdown(&mut self, fd: Fd) -> Result<()> {
        match self.side(fd)? {
            Side::Private => Err(Error::Unsupported),
            Side::Guest => self.guest.order(&Call::Shutdown(fd.0)),
        }
    }

    /// Waits up to `limit` for any of the descriptors, and returns those that are ready. It may
    /// return early with none. With no limit, a silent guest looks like an idle one.
    pub fn poll(&mut self, wanted: &[(Fd, Interest)], limit: Option<Duration>) -> Result<Vec<Fd>> {
        if wanted.len() > 2 * MAX_DESCRIPTORS {
            return Err(Error::TooManyOpen);
        }
        let (mut ready, mut consoles, mut forwarded) = (Vec::new(), Vec::new(), Vec::new());
        for &(fd, interest) in wanted {
            match (self.get(fd)?, interest) {
                (Open::Guest(_), _) => forwarded.push((fd.0, interest)),
                (Open::Console, Interest::Read) => consoles.push(fd),
                _ => ready.push(fd),
            }
        }
        let mut limit = if ready.is_empty() { limit } else { Some(Duration::ZERO) };
        if !forwarded.is_empty() {
            ready.extend(self.poll_guest(forwarded, limit, !consoles.is_empty())?);
            limit = Some(Duration::ZERO);
        }
        if !consoles.is_empty() && self.guest.machine.await_input(limit) {
            ready.extend(consoles);
        }
        ready.sort_unstable();
        ready.dedup();
        Ok(ready)
    }

    fn poll_guest(
        &mut self,
        wanted: Vec<(Descriptor, Interest)>,
        limit: Option<Duration>,
        with_console: bool,
    ) -> Result<Vec<Fd>> {
        let mut is_asked = [false; MAX_DESCRIPTORS];
        wanted.iter().for_each(|(fd, _)| is_asked[usize::from(*fd)] = true);
        let wait_ms = limit.map(|limit| limit.as_millis().try_into().unwrap_or(u32::MAX));
        let patience = self.guest.patience;
        let wait = Wait {
            limit: limit.map(|limit| limit.saturating_add(patience)),
            after_input: with_console.then_some(patience),
        };
        self.guest.call_within(wait, &Call::Poll { wanted, wait_ms }, &[], |answer, _| {
            let Answer::Ready(ready) = answer else { return None };
            let checked = |fd: Descriptor| is_asked.get(usize::from(fd))?.then_some(Fd(fd));
            ready.into_iter().map(checked).collect()
        })
    }

    fn get(&mut self, fd: Fd) -> Result<&mut Open<'a>> {
        match self.open.get_mut(usize::from(fd.0)).and_then(Option::as_mut) {
            Some(Open::Guest(it)) if self.guest.machine.session() != Some(*it) => {
                Err(Error::HostGone)
            }
            open => open.ok_or(Error::BadDescriptor),
        }
    }
}
