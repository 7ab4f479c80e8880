//! The slots of a vif's two rings and its nodes in XenStore, as in `io/netif.h`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The nodes that both a frontend and a backend here use.
pub mod node {
    /// In both directories: the vif's MAC.
    pub const MAC: &str = "mac";
    /// In the backend's directory: the vif's `ip=`, separated by spaces.
    pub const IP: &str = "ip";
    pub const TX_RING: &str = "tx-ring-ref";
    pub const RX_RING: &str = "rx-ring-ref";
    pub const PORT: &str = "event-channel";
    /// The frontend offers pages for the backend to copy frames into.
    pub const RX_COPY: &str = "request-rx-copy";
    /// The frontend sends an event when it offers pages.
    pub const RX_NOTIFY: &str = "feature-rx-notify";
    /// The frontend takes no IPv4 packet whose checksum is left to it.
    pub const NO_CHECKSUM_OFFLOAD: &str = "feature-no-csum-offload";
}

/// Reads the value of [`node::MAC`].
pub fn parse_mac(text: &str) -> Option<[u8; 6]> {
    let (mut mac, mut parts) = ([0; 6], text.trim().split(':'));
    for byte in &mut mac {
        *byte = u8::from_str_radix(parts.next()?, 16).ok()?;
    }
    parts.next().is_none().then_some(mac)
}

/// The MAC that Xen's backends have always had for themselves.
pub const BACKEND_MAC: [u8; 6] = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xff];

pub const TX_CHECKSUM_BLANK: u16 = 1;
pub const RX_VALIDATED: u16 = 1;
pub const RX_CHECKSUM_BLANK: u16 = 2;
pub const MORE_DATA: u16 = 4;
pub const EXTRA_INFO: u16 = 8;

pub const OKAY: i16 = 0;
pub const ERROR: i16 = -1;
/// The reply to a slot of extra information.
pub const NULL: i16 = 1;

pub const EXTRA_GSO: u8 = 1;
pub const EXTRA_MORE: u8 = 1;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TxRequest {
    pub grant: u32,
    pub offset: u16,
    pub flags: u16,
    pub id: u16,
    /// In a packet's first slot, the size of the whole packet.
    pub size: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct TxReply {
    pub id: u16,
    pub status: i16,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxRequest {
    pub id: u16,
    pub padding: u16,
    pub grant: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RxReply {
    pub id: u16,
    pub offset: u16,
    pub flags: u16,
    /// The number of bytes, or [`ERROR`].
    pub status: i16,
}

/// Takes the place of a request or a reply, after a packet's first slot.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Extra {
    pub kind: u8,
    pub flags: u8,
    pub segment_size: u16,
    /// 1 for TCP over IPv4, 2 over IPv6.
    segment_kind: u8,
    padding: [u8; 3],
}

impl Extra {
    pub fn segmentation(segment_size: u16, ipv6: bool) -> Self {
        let segment_kind = 1 + u8::from(ipv6);
        Self { kind: EXTRA_GSO, flags: 0, segment_size, segment_kind, padding: [0; 3] }
    }
}
