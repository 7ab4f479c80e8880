//! One of a NIC VM's workers, which copies frames between a packet socket and a pair of pipes.

use std::convert::Infallible;
use std::io::{ErrorKind, IoSlice, IoSliceMut};
use std::time::Duration;

use anyhow::{Context, Result};
use linux_agent::{Bell, Poller, vcpus};

use crate::adapter::Adapter;
use crate::connection::{Connection, Word};
use crate::socket::Socket;

/// The poller's keys.
const PORT: u64 = 0;
const SOCKET: u64 = 1;
const FAILOVER: u64 = 2;

/// The longest frame, with its `virtio_net_hdr` and more than it can be too long for a vif.
const LONGEST: usize = (64 << 10) + 256;
/// Neither direction gets more frames than this before the other has its turn.
const BATCH: usize = 256;

pub struct Relay<'a> {
    pub connection: Connection,
    pub adapter: &'a Adapter,
    /// It is rung when the bond's path has changed.
    pub failover: &'a Bell,
    /// This worker rings it when NetBack wants another MTU.
    pub request: &'a Bell,
}

impl Relay<'_> {
    pub fn run(mut self, vcpu: usize) -> Result<Infallible> {
        vcpus::pin(vcpu)?;
        let poller = Poller::new()?;
        poller.add(&self.connection.port, PORT)?;
        poller.add(self.failover, FAILOVER)?;
        loop {
            self.failover.clear();
            let socket = self.adapter.socket()?.context("this VM has no NIC")?;
            poller.add(&socket, SOCKET)?;
            self.relay(socket, &poller)?;
        }
    }

    /// Returns at a failover.
    fn relay(&mut self, mut socket: Socket, poller: &Poller) -> Result<()> {
        let (mut buffer, mut awaited, mut ready) = (vec![0; LONGEST], [true, false], vec![PORT]);
        while !ready.contains(&FAILOVER) {
            if ready.contains(&PORT) {
                self.connection.port.clear()?;
                if self.connection.header.get(Word::WantedMtu) != 0 {
                    self.request.ring();
                }
            }
            self.send(&mut socket, &mut buffer);
            if ready.contains(&SOCKET) {
                self.receive(&socket, &mut buffer);
            }
            let awaits = [!self.connection.pipes.is_congested(), socket.is_congested()];
            if std::mem::replace(&mut awaited, awaits) != awaits {
                poller.choose(&socket, SOCKET, awaits[0], awaits[1])?;
            }
            let is_busy = self.connection.rest(!awaits[1], !awaits[0]);
            ready = poller.wait(is_busy.then_some(Duration::ZERO))?;
        }
        Ok(())
    }

    fn send(&mut self, socket: &mut Socket, buffer: &mut [u8]) {
        for _ in 0..BATCH {
            if socket.is_congested() {
                return;
            }
            let parts = &mut [IoSliceMut::new(buffer)];
            let Some((size, _)) = self.connection.pipes.receive(parts) else { return };
            buffer.get(..size).map(|frame| socket.send(&[IoSlice::new(frame)]));
        }
    }

    fn receive(&mut self, socket: &Socket, buffer: &mut [u8]) {
        let pipes = &mut self.connection.pipes;
        for _ in 0..BATCH {
            if pipes.is_congested() {
                return;
            }
            match socket.receive(&mut [IoSliceMut::new(buffer)]) {
                Ok((size, vlan)) => {
                    buffer.get(..size).map(|frame| pipes.send(&[IoSlice::new(frame)], vlan));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => {}
            }
        }
    }
}
