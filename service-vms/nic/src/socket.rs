//! A packet socket on the active NIC, which knows when the NIC's queue is long.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use linux_agent::PacketSocket;

/// The socket's queue is looked at whenever about this much has been added to it.
const UNCHECKED_BYTES: usize = 128 << 10;
/// What a frame takes of that queue beyond its bytes.
const FRAME_OVERHEAD: usize = 1 << 10;

pub struct Socket {
    socket: PacketSocket,
    /// What has been sent since the queue was last found short.
    unchecked: usize,
}

impl Socket {
    /// The sockets of several workers divide the wire's frames among them by flow.
    pub(crate) fn open(interface: &str, workers: usize) -> Result<Self> {
        let socket = PacketSocket::open(interface)?;
        if workers > 1 {
            socket.share_by_flow(interface)?;
        }
        Ok(Self { socket, unchecked: 0 })
    }

    /// It answers as [`PacketSocket::receive`] does.
    pub fn receive(&self, parts: &mut [IoSliceMut]) -> io::Result<(usize, Option<u16>)> {
        self.socket.receive(parts)
    }

    /// False if the frame is lost.
    pub fn send(&mut self, parts: &[IoSlice]) -> bool {
        self.unchecked += parts.iter().map(|part| part.len()).sum::<usize>() + FRAME_OVERHEAD;
        self.socket.send(parts).is_ok()
    }

    /// Whether so much waits to be sent that there is room only for a little more.
    pub fn is_congested(&mut self) -> bool {
        if self.unchecked >= UNCHECKED_BYTES && self.socket.is_writable() {
            self.unchecked = 0;
        }
        self.unchecked >= UNCHECKED_BYTES
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
