//! The NIC, as the switch's wire. Frames cross a packet socket behind a `virtio_net_hdr`, so
//! offloaded work passes both ways, and Linux does what the NIC cannot. The wire is not trusted.

use std::io::{ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use linux_agent::network::{self, PacketSocket};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::frame::{self, MAX_FRAME};
use crate::offload::{Offload, Pending};
use crate::switch::{Arrival, Wire};

const NIC: &str = "eth0";
/// Where a VLAN tag goes in a frame.
const ADDRESSES: usize = 12;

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

/// It has no socket in a NetBack whose bridges have no uplink.
#[derive(Default)]
pub struct Uplink(Option<PacketSocket>);

impl Uplink {
    pub fn open() -> Result<Self> {
        network::wait_for_interface(NIC, Duration::from_secs(30))
            .context("no driver took the NIC; docs/linux.md lists those that there are")?;
        network::set_promiscuous(NIC)?;
        network::set_up(NIC)?;
        Ok(Self(Some(PacketSocket::open(NIC)?)))
    }

    /// A NIC that was reset drops what it is given until it has a link again.
    pub fn wait_for_link(&self, timeout: Duration) -> bool {
        self.0.is_none() || network::wait_for_link(NIC, timeout)
    }

    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(AsFd::as_fd)
    }
}

impl Wire for Uplink {
    fn receive(&mut self, buffer: &mut [u8]) -> Option<Arrival> {
        let unusable = Arrival { size: 0, offload: Offload::Nothing, vlan: None };
        let mut header = Header::default();
        let mut parts = [IoSliceMut::new(header.as_mut_bytes()), IoSliceMut::new(buffer)];
        let (size, vlan) = match self.0.as_ref()?.receive(&mut parts) {
            Ok((size, vlan)) => (size.saturating_sub(size_of::<Header>()), vlan),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(_) => return Some(unusable),
        };
        let segment_size = Some(header.segment_size).filter(|_| header.segment_kind != 0);
        let offload = if size > MAX_FRAME {
            None
        } else if header.flags & NEEDS_CHECKSUM != 0 || segment_size.is_some() {
            Pending::prepare(&mut buffer[..size], segment_size).map(Offload::Pending)
        } else if header.flags & DATA_VALID != 0 {
            Some(Offload::Verified)
        } else {
            Some(Offload::Nothing)
        };
        Some(offload.map_or(unusable, |offload| Arrival { size, offload, vlan }))
    }

    fn send(&mut self, frame: &[u8], offload: Offload, vlan: Option<u16>) {
        let (Some(socket), Some((addresses, rest))) = (&self.0, frame.split_at_checked(ADDRESSES))
        else {
            return;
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
        // A frame that the NIC cannot take is lost, as on any switch.
        let _ = socket.send(&[header.as_bytes(), addresses, tag, rest].map(IoSlice::new));
    }
}
