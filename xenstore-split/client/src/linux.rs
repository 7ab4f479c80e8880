//! The transport through Linux's `/dev/xen/xenbus`. Trusts the kernel.

use crate::connection::{Client, Event, Transport};
use crate::error::Error;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::{format, fs::File, time::Duration};

const DEVICE: &str = "/dev/xen/xenbus";

/// An open `/dev/xen/xenbus`. It carries at most 4,080 bytes of payload in a request.
pub struct Xenbus(File);

fn failed(error: impl core::fmt::Display) -> Error {
    Error::Transport(format!("{DEVICE}: {error}"))
}

impl Xenbus {
    pub fn open() -> Result<Self, Error> {
        File::options().read(true).write(true).open(DEVICE).map(Self).map_err(failed)
    }

    /// Waits until there is something to receive, and says whether there is.
    pub fn readable(&self, timeout: Duration) -> Result<bool, Error> {
        let timeout = Timespec::try_from(timeout).ok();
        let mut files = [PollFd::new(&self.0, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut files, timeout.as_ref()))
            .map(|ready| ready > 0)
            .map_err(failed)
    }
}

impl Transport for Xenbus {
    fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        self.0.write_all(message).map_err(failed)
    }

    fn receive(&mut self, buffer: &mut [u8], wait: bool) -> Result<usize, Error> {
        if !wait && !self.readable(Duration::ZERO)? {
            return Ok(0);
        }
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return result.map_err(failed),
            }
        }
    }
}

impl Client<Xenbus> {
    /// Opens a connection with its own watches and transactions.
    pub fn open() -> Result<Self, Error> {
        Xenbus::open().map(Self::new)
    }

    /// The next event, or `None` if there is none within `timeout`.
    pub fn wait_event_for(&mut self, timeout: Duration) -> Result<Option<Event>, Error> {
        if !self.has_events() {
            self.transport().readable(timeout)?;
        }
        self.poll_event()
    }
}

/// Readable when an event has arrived; see [`Client::poll_event`].
impl AsFd for Client<Xenbus> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.transport().0.as_fd()
    }
}
