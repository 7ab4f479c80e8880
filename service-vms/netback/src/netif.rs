//! The slots of Xen's network rings (`io/netif.h`), and how several make one packet.
//! Every request is the frontend's, and is copied once and checked here.

use backend::{Broken, Memory, Ring};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::frame::ETHERNET_HEADER;
use crate::offload::Offload;

/// Linux sends at most 18 slots of data and one of extra information.
pub const MAX_SLOTS: usize = 32;

pub const TX_CHECKSUM_BLANK: u16 = 1;
pub const RX_VALIDATED: u16 = 1;
pub const RX_CHECKSUM_BLANK: u16 = 2;
pub const MORE_DATA: u16 = 4;
pub const EXTRA_INFO: u16 = 8;

pub const OKAY: i16 = 0;
pub const ERROR: i16 = -1;
/// The reply to a slot of extra information.
pub const NULL: i16 = 1;

const EXTRA_GSO: u8 = 1;
const EXTRA_MORE: u8 = 1;

pub type TxRing<M> = Ring<TxRequest, TxReply, M>;
pub type RxRing<M> = Ring<RxRequest, RxReply, M>;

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
    kind: u8,
    flags: u8,
    segment_size: u16,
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

/// What ends a vif: after it, nobody can tell where the next packet starts.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Ring(#[from] Broken),
    #[error("the frontend sent a packet that does not end within {MAX_SLOTS} slots of its ring")]
    Endless,
}

/// The requests that make one packet from a guest.
#[derive(Debug)]
pub struct Packet {
    /// The slots with data, each with its own size. None, if their sizes make no sense.
    pub fragments: Vec<TxRequest>,
    /// One for every slot, all saying [`OKAY`] so far.
    pub replies: Vec<TxReply>,
    pub size: usize,
    pub checksum_blank: bool,
    pub segment_size: Option<u16>,
}

impl Packet {
    /// Reads the next packet without consuming it.
    pub fn peek(ring: &TxRing<impl Memory>) -> Result<Option<Self>, Fault> {
        let waiting = ring.waiting()?.min(MAX_SLOTS);
        if waiting == 0 {
            return Ok(None);
        }
        // Xen checks each grant and its bounds as it copies, and ids are only echoed.
        let slot =
            |ahead| (ahead < waiting).then(|| ring.peek(ahead).opaque()).ok_or(Fault::Endless);
        let first = slot(0)?;
        let mut packet = Self {
            fragments: vec![first],
            replies: vec![TxReply { id: first.id, status: OKAY }],
            size: first.size.into(),
            checksum_blank: first.flags & TX_CHECKSUM_BLANK != 0,
            segment_size: None,
        };

        let mut more = first.flags & EXTRA_INFO != 0;
        while more {
            let [low, high, _]: [u32; 3] = transmute!(slot(packet.replies.len())?);
            let extra: Extra = transmute!([low, high]);
            if extra.kind == EXTRA_GSO {
                packet.segment_size = Some(extra.segment_size);
            }
            packet.replies.push(TxReply { id: 0, status: NULL });
            more = extra.flags & EXTRA_MORE != 0;
        }

        let mut more = first.flags & MORE_DATA != 0;
        let mut first_size = Some(first.size).filter(|_| packet.size >= ETHERNET_HEADER);
        while more {
            let next = slot(packet.replies.len())?;
            first_size = first_size.and_then(|size| size.checked_sub(next.size));
            packet.fragments.push(next);
            packet.replies.push(TxReply { id: next.id, status: OKAY });
            more = next.flags & MORE_DATA != 0;
        }
        match first_size {
            Some(size) => packet.fragments[0].size = size,
            None => packet.fragments.clear(),
        }
        Ok(Some(packet))
    }

    pub fn refuse(&mut self) {
        for reply in self.replies.iter_mut().filter(|reply| reply.status == OKAY) {
            reply.status = ERROR;
        }
    }
}

/// The flags of a frame's first reply, and the slot that follows it, if any.
pub fn describe(offload: Offload) -> (u16, Option<RxReply>) {
    match offload {
        Offload::Nothing => (0, None),
        Offload::Verified => (RX_VALIDATED, None),
        Offload::Pending(pending) => {
            let extra = pending.segment_size.map(|size| Extra::segmentation(size, pending.ipv6));
            let flags = RX_VALIDATED | RX_CHECKSUM_BLANK | extra.map_or(0, |_| EXTRA_INFO);
            (flags, extra.map(|extra| transmute!(extra)))
        }
    }
}
