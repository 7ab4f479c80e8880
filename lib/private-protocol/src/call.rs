//! The forwarded calls and their answers. A message is its head in postcard's encoding, and then
//! any data as it is. The application numbers the descriptors, so the guest can make none up.

use alloc::vec::Vec;
use core::net::SocketAddr;

use serde::{Deserialize, Serialize};
use tainted::Tainted;

/// The most that one read or write moves.
pub const MAX_DATA: usize = 32 << 10;
pub const MAX_MESSAGE: usize = MAX_DATA + 64;
pub const MAX_DESCRIPTORS: usize = 512;
/// Linux's `EAGAIN`.
pub const WOULD_BLOCK: u16 = 11;

pub type Descriptor = u16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Read,
    /// The last three create a file that is missing.
    Replace,
    Append,
    Update,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Address<'a> {
    Unix(&'a str),
    Tcp(SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Seek {
    Start(u64),
    Current(i64),
    End(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interest {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub size: u64,
    /// Linux's `st_mode`.
    pub mode: u32,
}

/// Only `Poll` waits for another process, and `Connect` for a few seconds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call<'a> {
    Null,
    Open(Descriptor, &'a str, Mode),
    /// Opens the standard input and output of `xoar-host`.
    OpenUi(Descriptor),
    Listen(Descriptor, #[serde(borrow)] Address<'a>),
    Connect(Descriptor, #[serde(borrow)] Address<'a>),
    Accept {
        new: Descriptor,
        listener: Descriptor,
    },
    Close(Descriptor),
    Read(Descriptor, u32),
    /// The data follows.
    Write(Descriptor),
    Seek(Descriptor, Seek),
    Sync(Descriptor),
    Shutdown(Descriptor),
    Fstat(Descriptor),
    Stat(&'a str),
    Unlink(&'a str),
    Mkdir(&'a str),
    Rename(&'a str, &'a str),
    Poll {
        wanted: Vec<(Descriptor, Interest)>,
        wait_ms: Option<u32>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// With Linux's number for the error.
    Failed(u16),
    Done,
    Opened(Descriptor),
    /// The data follows.
    Data,
    Written(u32),
    Offset(u64),
    Status(Status),
    Ready(Vec<Descriptor>),
}

/// Puts a call or an answer in the place of what `message` held.
pub fn encode(head: &impl Serialize, data: &[u8], message: &mut Vec<u8>) {
    message.clear();
    // Nothing but a lack of memory could make this fail.
    *message = postcard::to_extend(head, core::mem::take(message)).unwrap_or_default();
    message.extend_from_slice(data);
}

/// Splits a message into its head and its data. That it has this form says nothing of its truth.
pub fn decode<'a, T: Deserialize<'a>>(
    message: Tainted<&'a [u8]>,
) -> Option<Tainted<(T, &'a [u8])>> {
    message.validate(postcard::take_from_bytes).ok().map(Tainted::new)
}
