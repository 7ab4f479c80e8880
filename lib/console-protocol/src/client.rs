//! The Toolstack's side of the channel. It checks every length that the Console sends.

use core::time::Duration;

use service_channel::Transport;
use zerocopy::IntoBytes;

use crate::layout::{
    ACTIVITY, ANSWERED, ASKED, INPUT, MAX_READ, MAX_WRITE, OUTPUT, REPLY, REQUEST, Reply, Request,
    operation, status,
};

/// How often, and for how long each time, the client waits for one reply.
const WAITS: u32 = 120;
const WAIT: Duration = Duration::from_millis(500);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error<E> {
    #[error("the Console keeps no output of that VM")]
    Unknown,
    #[error("the Console does not answer; see `xoar dmesg`")]
    Silent,
    #[error("the Console and the Toolstack disagree on their protocol; rebuild the host image")]
    Protocol,
    #[error("cannot reach the Console: {0}")]
    Transport(E),
}

/// What one [`Client::read`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Output {
    /// Where the bytes start. Later than asked for if older output was overwritten.
    pub position: u64,
    pub length: usize,
    /// How much the VM has written in all.
    pub total: u64,
    /// The VM is destroyed and nothing follows these bytes.
    pub ended: bool,
}

impl Output {
    /// The position to read from next.
    pub fn next(&self) -> u64 {
        self.position.saturating_add(self.length as u64)
    }
}

/// Asks the Console. No call waits for a guest.
pub struct Client<T> {
    transport: T,
}

impl<T: Transport> Client<T> {
    pub fn new(transport: T) -> Self {
        Self { transport }
    }

    /// Returns once the Console has mapped the ring of a sealed VM. Call it before the VM first
    /// runs, and its output is kept however soon it dies.
    pub fn attach(&mut self, serial: u64) -> Result<(), Error<T::Error>> {
        self.read(serial, 0, &mut []).map(drop)
    }

    /// Copies output from `position` on. A position past the end reads as the end.
    pub fn read(
        &mut self,
        serial: u64,
        position: u64,
        buffer: &mut [u8],
    ) -> Result<Output, Error<T::Error>> {
        let length = buffer.len().min(MAX_READ) as u32;
        let reply = self.call(Request { operation: operation::READ, length, serial, position })?;
        let length = reply.length as usize;
        self.transport.read(OUTPUT, &mut buffer[..length]);
        let output = Output { position: reply.position, length, total: reply.total, ended: false };
        let ended = reply.status == status::ENDED && output.next() >= reply.total;
        Ok(Output { ended, ..output })
    }

    /// Types into a VM's console. Returns how many bytes its ring had room for, which may be none.
    pub fn write(&mut self, serial: u64, input: &[u8]) -> Result<usize, Error<T::Error>> {
        let reply = self.send(operation::WRITE, serial, &input[..input.len().min(MAX_WRITE)])?;
        Ok(reply.length as usize)
    }

    /// The serial number of this Toolstack's newest guest of that name, also if it is destroyed.
    pub fn find(&mut self, name: &str) -> Result<u64, Error<T::Error>> {
        if name.len() > MAX_WRITE {
            return Err(Error::Unknown);
        }
        Ok(self.send(operation::FIND, 0, name.as_bytes())?.serial)
    }

    /// A number that changes when a VM that was read to its end writes more or is destroyed. The
    /// Console also sends an event then. Reading it costs no request.
    pub fn activity(&self) -> u32 {
        self.transport.load(ACTIVITY)
    }

    fn send(
        &mut self,
        operation: u32,
        serial: u64,
        input: &[u8],
    ) -> Result<Reply, Error<T::Error>> {
        self.transport.write(INPUT, input);
        self.call(Request { operation, length: input.len() as u32, serial, position: 0 })
    }

    fn call(&mut self, request: Request) -> Result<Reply, Error<T::Error>> {
        let number = self.transport.load(ASKED).wrapping_add(1);
        self.transport.write(REQUEST, request.as_bytes());
        self.transport.store(ASKED, number);
        self.transport.notify().map_err(Error::Transport)?;
        let mut waits = 0..WAITS;
        while self.transport.load(ANSWERED) != number {
            waits.next().ok_or(Error::Silent)?;
            self.transport.wait(WAIT).map_err(Error::Transport)?;
        }

        let mut reply = Reply::default();
        self.transport.read(REPLY, reply.as_mut_bytes());
        match reply.status {
            status::LIVE | status::ENDED if reply.length <= request.length => Ok(reply),
            status::UNKNOWN => Err(Error::Unknown),
            _ => Err(Error::Protocol),
        }
    }
}
