//! Event channels as files that can be polled. An event carries no data, so a peer can at most
//! wake us in vain, and Linux masks its port until [`EventChannel::clear`].
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};

use crate::device;

const BIND_VIRQ: u64 = device::request(b'E', 0, 4);
const BIND_INTERDOMAIN: u64 = device::request(b'E', 1, 8);
const BIND_UNBOUND_PORT: u64 = device::request(b'E', 2, 4);
const NOTIFY: u64 = device::request(b'E', 4, 4);

/// A bound port, which is readable while an event is pending. Dropping it closes the port.
///
/// Bind ports only after the snapshot, which closes them.
#[derive(Debug)]
pub struct EventChannel {
    file: File,
    port: u32,
}

impl EventChannel {
    /// Connects to a port that `domid` has opened for this VM.
    pub fn bind(domid: u16, remote_port: u32) -> Result<Self> {
        Self::open(BIND_INTERDOMAIN, [domid.into(), remote_port])
            .with_context(|| format!("cannot bind port {remote_port} of domain {domid}"))
    }

    /// Opens a port that `domid` may connect to.
    pub fn offer(domid: u16) -> Result<Self> {
        Self::open(BIND_UNBOUND_PORT, [domid.into(), 0])
            .with_context(|| format!("cannot open a port for domain {domid}"))
    }

    pub fn port(&self) -> u32 {
        self.port
    }

    /// Subscribes to one of Xen's `VIRQ_*`.
    pub fn virq(virq: u32) -> Result<Self> {
        Self::open(BIND_VIRQ, [virq, 0]).with_context(|| format!("cannot bind VIRQ {virq}"))
    }

    fn open(request: u64, mut argument: [u32; 2]) -> Result<Self> {
        let file = device::open("/dev/xen/evtchn")?;
        // SAFETY: all ways to bind read at most two integers.
        let port = unsafe { device::ioctl(&file, request, &mut argument) }?;
        Ok(Self { file, port })
    }

    /// Sends an event. It is dropped if the peer has closed its end.
    pub fn notify(&self) -> io::Result<()> {
        let mut port = self.port;
        // SAFETY: the request reads one integer.
        unsafe { device::ioctl(&self.file, NOTIFY, &mut port) }.map(drop)
    }

    /// Takes the pending event, if any, and lets the next one in. Call it before looking for
    /// work, so that no event is lost.
    pub fn clear(&self) -> io::Result<bool> {
        let mut port = [0; 4];
        match (&self.file).read_exact(&mut port) {
            Ok(()) => (&self.file).write_all(&port).map(|()| true),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Waits for an event and takes it. False if `timeout` passed first.
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<bool> {
        wait(&[self.as_fd()], timeout)?;
        self.clear()
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Lets one thread wake another from [`wait`]. It is readable from a ring until a clear.
pub struct Bell(File);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::NONBLOCK)?.into()))
    }

    pub fn ring(&self) {
        // It fails only if it is ringing already.
        let _ = (&self.0).write_all(&1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        // It fails only if it is not ringing.
        let _ = (&self.0).read_exact(&mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Waits until one of `files` is readable or `timeout` has passed, and says which are readable.
pub fn wait(files: &[BorrowedFd], timeout: Option<Duration>) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> = files.iter().map(|file| PollFd::new(file, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
    Ok(polled.iter().map(|file| !file.revents().is_empty()).collect())
}

/// Waits for many files at a cost that does not depend on the idle ones. Closing a file removes it.
pub struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    /// Another thread may be waiting meanwhile.
    pub fn add(&self, file: impl AsFd, key: u64) -> io::Result<()> {
        Ok(epoll::add(&self.0, file, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?)
    }

    /// Chooses whether a file that was added is ready while it is readable, and while it is writable.
    pub fn choose(&self, file: impl AsFd, key: u64, read: bool, write: bool) -> io::Result<()> {
        let mut flags = epoll::EventFlags::empty();
        flags.set(epoll::EventFlags::IN, read);
        flags.set(epoll::EventFlags::OUT, write);
        Ok(epoll::modify(&self.0, file, epoll::EventData::new_u64(key), flags)?)
    }

    /// Waits until a file is readable or `timeout` has passed, and returns the keys of those that
    /// are. If there are many, the next call returns others first.
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<Vec<u64>> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events = [MaybeUninit::uninit(); 128];
        Ok(rustix::io::retry_on_intr(|| {
            let (ready, _) = epoll::wait(&self.0, &mut events, timeout.as_ref())?;
            Ok(ready.iter().map(|event| event.data.u64()).collect())
        })?)
    }
}
