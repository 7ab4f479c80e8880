//! What a Toolstack asks of a Mover, and what it hears back.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use xen_abi::{DomId, Errno};

use crate::{MoveId, Ticket};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// With `copy_first`, the domain goes on before the first byte is read from the Mover.
    Capture {
        copy_first: bool,
    },
    Save,
    Migrate(Ticket),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Begins to send the domain that is attached. For a save, the window has its config.
    Send(DomId, Purpose),
    /// Begins a round over the memory that has not been sent as it is now. The guest has suspended
    /// before the last one. A capture needs no round.
    Round { is_last: bool },
    /// Asks for the stream's next bytes. There are none at the end of a round or of a capture.
    Read,
    /// Begins to receive a migration. Without it, an incoming Mover expects a saved guest.
    Invite,
    /// Names the guest that has been handed over. One that sees more memory than it may hold gets
    /// its pages of zeros on demand.
    Fill { guest: DomId, on_demand: bool },
    /// The window has the stream's next bytes.
    Write,
    /// The stream has ended, so the guest is to be sealed.
    Seal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    /// `bytes` is the exact length of a capture.
    Sending {
        id: MoveId,
        bytes: Option<u64>,
    },
    Invited(Ticket),
    /// The window has the saved guest's config, and the Mover waits for [`Request::Fill`].
    Config,
}

pub type Outcome = Result<Answer, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("{0}")]
    Encryption(#[from] age_stream::Error),
    #[error("{0}")]
    Stream(#[from] xl_stream::Error),
    #[error(
        "the other host is no peer of this one; make both images with the same moves.secret for \
         this Toolstack"
    )]
    NoPeer,
    #[error(
        "the guest needs a CPU with {0}, which this host lacks; give both hosts a cpu_baseline, \
         and reboot the guest"
    )]
    CpuLacks(String),
    #[error("Xen refuses the guest's saved state, which does not suit its config or this host")]
    BadState,
    #[error("the guest holds more memory than its config gives it, or than this host has free")]
    TooMuchMemory,
    #[error("the domain's memory is spread too widely for a Mover")]
    TooSparse,
    #[error("the Mover was asked for a step out of order")]
    OutOfOrder,
    #[error("Xen refused the Mover: {}", Errno(*.0))]
    Xen(u32),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Xen(errno.0)
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("plain data always encodes")
}

/// Ignores the bytes that follow the value.
pub fn decode<T: for<'a> Deserialize<'a>>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}
