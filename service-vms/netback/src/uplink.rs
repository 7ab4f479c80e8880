//! The NIC that is in use, as the switch's wire. Frames cross a packet socket behind a `virtio_net_hdr`, so
//! offloaded work passes both ways, and Linux does what the NIC cannot. Neither the wire nor a NIC VM,
//! which passes frames on with that header, is trusted.

use std::io::{ErrorKind, IoSlice, IoSliceMut};

use anyhow::Result;
use linux_agent::Poller;
use nic::Socket;
use nic::connection::Connection;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::checksum;
use crate::frame::{self, Ip};
use crate::offload::{Offload, Pending};
use crate::segments::Segments;
use crate::switch::{Arrival, Wire};

/// Where a VLAN tag goes in a frame.
const ADDRESSES: usize = 12;

/// Linux leaves the Ethernet header out of its limit, so a frame can exceed netif's by this.
const EXCESS: usize = 64;

const NEEDS_CHECKSUM: u8 = 1;
const DATA_VALID: u8 = 2;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    flags: u8,
    segment_kind: u8,
    header_size: u16,
    segment_size: u16,
    checksum_start: u16,
    checksum_offset: u16,
}

/// What becomes of a frame from the NIC.
enum Intake {
    Whole(Offload),
    /// It is coalesced in a way that netif cannot describe.
    Cut(Segments),
}

impl Header {
    /// `excess` is the end of the frame, for which there was no room. `None` drops the frame.
    fn intake(&self, frame: &mut [u8], excess: &[u8]) -> Option<Intake> {
        let segment_size = Some(self.segment_size).filter(|_| self.segment_kind != 0);
        let start = Some(usize::from(self.checksum_start));
        let start = start.filter(|_| self.flags & NEEDS_CHECKSUM != 0);
        if start.is_none() && segment_size.is_none() {
            let offload =
                if self.flags & DATA_VALID != 0 { Offload::Verified } else { Offload::Nothing };
            return excess.is_empty().then_some(Intake::Whole(offload));
        }
        // A frontend looks for the work in the outermost transport header alone.
        let is_outermost = |ip: Ip| start.is_none_or(|start| start == ip.transport);
        if excess.is_empty()
            && Ip::parse(frame).is_some_and(is_outermost)
            && let Some(pending) = Pending::prepare(frame, segment_size)
        {
            return Some(Intake::Whole(Offload::Pending(pending)));
        }
        if let Some(size) = segment_size {
            return Segments::new([frame, excess].concat(), size).map(Intake::Cut);
        }
        let offset = usize::from(self.checksum_offset);
        let summed =
            frame.get_mut(start?..).filter(|it| offset + 2 <= it.len() && excess.is_empty());
        checksum::complete(summed?, offset);
        Some(Intake::Whole(Offload::Nothing))
    }
}

/// One worker's way to the NIC.
pub enum Line {
    Socket(Socket),
    Pipes(Connection),
}

impl Line {
    fn receive(&mut self, parts: &mut [IoSliceMut]) -> Option<(usize, Option<u16>)> {
        match self {
            Self::Pipes(connection) => connection.pipes.receive(parts),
            Self::Socket(socket) => match socket.receive(parts) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => None,
                received => Some(received.unwrap_or_default()),
            },
        }
    }
}

#[derive(Default)]
pub struct Uplink {
    /// There is none in a NetBack that has no NIC, or whose NIC VM is away.
    line: Option<Line>,
    /// The rest of the frame that is being cut, and its VLAN.
    cutting: Option<(Segments, Option<u16>)>,
    /// The poller also wakes when the socket has room.
    awaits_room: bool,
}

impl Uplink {
    pub fn open(line: Option<Line>, poller: &Poller, key: u64) -> Result<Self> {
        match &line {
            Some(Line::Socket(socket)) => poller.add(socket, key)?,
            Some(Line::Pipes(connection)) => poller.add(&connection.port, key)?,
            None => {}
        }
        Ok(Self { line, ..Self::default() })
    }

    /// Call it when the poller has found the uplink ready.
    pub fn clear(&self) -> Result<()> {
        if let Some(Line::Pipes(connection)) = &self.line {
            connection.port.clear()?;
        }
        Ok(())
    }

    /// Ends a round. The poller will wake for frames, and if `room` also for that. True if it
    /// must not be waited for.
    pub fn rest(&mut self, room: bool, poller: &Poller, key: u64) -> Result<bool> {
        match &mut self.line {
            Some(Line::Pipes(connection)) => return Ok(connection.rest(true, room)),
            Some(Line::Socket(socket)) if self.awaits_room != room => {
                poller.choose(socket, key, true, room)?;
                self.awaits_room = room;
            }
            _ => {}
        }
        Ok(false)
    }
}

impl Wire for Uplink {
    fn receive(&mut self, buffer: &mut [u8]) -> Option<Arrival> {
        let unusable = Arrival { size: 0, offload: Offload::Nothing, vlan: None };
        if let Some((segments, vlan)) = &mut self.cutting
            && let Some(segment) = segments.next()
        {
            let Some(room) = buffer.get_mut(..segment.len()) else { return Some(unusable) };
            room.copy_from_slice(&segment);
            return Some(Arrival { size: segment.len(), offload: Offload::Verified, vlan: *vlan });
        }
        self.cutting = None;

        let (mut header, mut excess) = (Header::default(), [0; EXCESS]);
        let mut parts = [header.as_mut_bytes(), buffer, &mut excess].map(IoSliceMut::new);
        let (whole, vlan) = self.line.as_mut()?.receive(&mut parts)?;
        let whole = whole.saturating_sub(size_of::<Header>());
        let size = whole.min(buffer.len());
        let excess = excess.get(..whole - size);
        match excess.and_then(|excess| header.intake(&mut buffer[..size], excess)) {
            Some(Intake::Whole(offload)) => Some(Arrival { size, offload, vlan }),
            Some(Intake::Cut(segments)) => {
                self.cutting = Some((segments, vlan));
                self.receive(buffer)
            }
            None => Some(unusable),
        }
    }

    fn send(&mut self, frame: &[u8], offload: Offload, vlan: Option<u16>) -> bool {
        let (Some(line), Some((addresses, rest))) =
            (&mut self.line, frame.split_at_checked(ADDRESSES))
        else {
            return false;
        };
        let tag = vlan.map(|vlan| [frame::VLAN.to_be_bytes(), vlan.to_be_bytes()]);
        let tag = tag.as_ref().map_or(&[][..], |tag| tag.as_flattened());
        let mut header = Header::default();
        if let Offload::Pending(pending) = offload {
            header.flags = NEEDS_CHECKSUM;
            header.checksum_start = pending.start.saturating_add(tag.len() as u16);
            header.checksum_offset = pending.offset;
            if let Some(size) = pending.segment_size {
                header.segment_kind = if pending.ipv6 { GSO_TCPV6 } else { GSO_TCPV4 };
                header.segment_size = size;
            }
        }
        let parts = [header.as_bytes(), addresses, tag, rest].map(IoSlice::new);
        match line {
            Line::Socket(socket) => socket.send(&parts),
            Line::Pipes(connection) => connection.pipes.send(&parts, None),
        }
    }

    fn is_congested(&mut self) -> bool {
        match &mut self.line {
            Some(Line::Socket(socket)) => socket.is_congested(),
            Some(Line::Pipes(connection)) => connection.pipes.is_congested(),
            None => false,
        }
    }
}

#[cfg(test)]
mod tests;
