//! How several slots of a vif's rings make one packet.
//! Every request is the frontend's, and is copied once and checked here.

use backend::{Broken, Memory, Ring};
use linux_agent::PAGE_SIZE;
use tainted::Tainted;
pub use xen_io::netif::*;
use zerocopy::transmute;

use crate::frame::ETHERNET_HEADER;
use crate::offload::Offload;

/// Linux sends at most 18 slots of data and one of extra information.
pub const MAX_SLOTS: usize = 32;

pub type TxRing<M> = Ring<TxRequest, TxReply, M>;
pub type RxRing<M> = Ring<RxRequest, RxReply, M>;

/// What ends a vif: after it, nobody can tell where the next packet starts.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Ring(#[from] Broken),
    #[error("the frontend sent a packet that does not end within {MAX_SLOTS} slots of its ring")]
    Endless,
}

/// A part of a packet, which lies within one page of the guest. Xen checks the grant as it copies.
pub struct Fragment {
    pub grant: u32,
    pub offset: u16,
    pub size: u16,
}

/// Checks the sizes and offsets in a packet's slots of data.
fn fragments(mut slots: Vec<TxRequest>) -> Option<Vec<Fragment>> {
    let (first, others) = slots.split_first_mut()?;
    let whole = Some(first.size).filter(|size| usize::from(*size) >= ETHERNET_HEADER)?;
    first.size = others.iter().try_fold(whole, |rest, slot| rest.checked_sub(slot.size))?;
    let fragment = |TxRequest { grant, offset, size, .. }| {
        let end = usize::from(offset) + usize::from(size);
        (end <= PAGE_SIZE).then_some(Fragment { grant, offset, size })
    };
    slots.into_iter().map(fragment).collect()
}

/// The requests that make one packet from a guest.
pub struct Packet {
    /// None, if their sizes or offsets make no sense.
    pub fragments: Vec<Fragment>,
    /// One for every slot, all saying [`OKAY`] so far.
    pub replies: Vec<TxReply>,
    /// Of all fragments together.
    pub size: usize,
    pub checksum_blank: bool,
    /// It is checked against the frame.
    pub segment_size: Option<Tainted<u16>>,
}

impl Packet {
    /// Reads the next packet without consuming it.
    pub fn peek(ring: &TxRing<impl Memory>) -> Result<Option<Self>, Fault> {
        let waiting = ring.waiting()?.min(MAX_SLOTS);
        if waiting == 0 {
            return Ok(None);
        }
        let slot = |ahead| (ahead < waiting).then(|| ring.peek(ahead)).ok_or(Fault::Endless);
        let has = |slot: Tainted<TxRequest>, flag: u16| slot.map(|it| it.flags & flag).is(flag);
        let okay =
            |slot: Tainted<TxRequest>| TxReply { id: slot.map(|it| it.id).token(), status: OKAY };
        let first = slot(0)?;
        let (mut replies, mut segment_size) = (vec![okay(first)], None);

        let mut more = has(first, EXTRA_INFO);
        while more {
            let extra = slot(replies.len())?.map(|slot| -> Extra {
                let [low, high, _]: [u32; 3] = transmute!(slot);
                transmute!([low, high])
            });
            if extra.map(|it| it.kind).is(EXTRA_GSO) {
                segment_size = Some(extra.map(|it| it.segment_size));
            }
            replies.push(TxReply { id: 0, status: NULL });
            more = extra.map(|it| it.flags & EXTRA_MORE).is(EXTRA_MORE);
        }

        let (mut data, mut last) = (first.map(|slot| vec![slot]), first);
        while has(last, MORE_DATA) {
            last = slot(replies.len())?;
            replies.push(okay(last));
            data = data.zip(last).map(|(mut slots, slot)| {
                slots.push(slot);
                slots
            });
        }
        let fragments = data.validate(|slots| fragments(slots).ok_or(())).unwrap_or_default();
        let size = fragments.iter().map(|fragment| usize::from(fragment.size)).sum();
        let checksum_blank = has(first, TX_CHECKSUM_BLANK);
        Ok(Some(Self { fragments, replies, size, checksum_blank, segment_size }))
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
