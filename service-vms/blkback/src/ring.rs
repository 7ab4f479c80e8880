//! A frontend's ring in either x86 layout. A 32-bit frontend, such as GRUB for PVH, aligns its
//! 64-bit fields to 4 bytes, and so lacks one word of padding in each request and reply.

use backend::{Broken, Start};
use linux_agent::SharedPages;
use serde::{Deserialize, Serialize};
use tainted::Tainted;
use zerocopy::{FromZeros, IntoBytes};

use crate::blkif::{Reply, Request};

const WORD: usize = 4;
type NarrowRequest = [u8; size_of::<Request>() - WORD];
type NarrowReply = [u8; size_of::<Reply>() - WORD];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Layout {
    Wide,
    Narrow,
}

pub enum Ring {
    Wide(backend::Ring<Request, Reply>),
    Narrow(backend::Ring<NarrowRequest, NarrowReply>),
}

macro_rules! either {
    ($self:ident, $ring:ident => $work:expr) => {
        match $self {
            Self::Wide($ring) => $work,
            Self::Narrow($ring) => $work,
        }
    };
}

impl Ring {
    pub fn attach(pages: SharedPages, layout: Layout, start: Start) -> Result<Self, Broken> {
        match layout {
            Layout::Wide => backend::Ring::attach(pages, start).map(Self::Wide),
            Layout::Narrow => backend::Ring::attach(pages, start).map(Self::Narrow),
        }
    }

    pub fn answered(&self) -> u32 {
        either!(self, ring => ring.answered())
    }

    pub fn waiting(&self) -> Result<usize, Broken> {
        either!(self, ring => ring.waiting())
    }

    /// Copies the request that is `ahead` of the first that is waiting.
    pub fn peek(&self, ahead: usize) -> Tainted<Request> {
        match self {
            Self::Wide(ring) => ring.peek(ahead),
            Self::Narrow(ring) => ring.peek(ahead).map(widen),
        }
    }

    /// Consumes and answers the first requests that are waiting.
    pub fn answer(&mut self, replies: &[Reply]) {
        either!(self, ring => ring.consume(replies.len()));
        match self {
            Self::Wide(ring) => ring.publish(replies),
            Self::Narrow(ring) => {
                let narrow = replies.iter().filter_map(|reply| reply.as_bytes().first_chunk());
                ring.publish(&Vec::from_iter(narrow.copied()));
            }
        }
    }

    pub fn needs_notification(&mut self) -> bool {
        either!(self, ring => ring.needs_notification())
    }

    pub fn arm(&self, wanted: usize) -> Result<bool, Broken> {
        either!(self, ring => ring.arm(wanted))
    }
}

fn widen(narrow: NarrowRequest) -> Request {
    let mut request = Request::new_zeroed();
    request.as_mut_bytes()[..WORD].copy_from_slice(&narrow[..WORD]);
    request.as_mut_bytes()[2 * WORD..].copy_from_slice(&narrow[WORD..]);
    request
}
