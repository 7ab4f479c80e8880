//! Message types, error names, and the cutting of a byte stream into messages. Trusts nobody.

use alloc::vec::Vec;
use serde::{Deserialize, Serialize};

pub const HEADER_SIZE: usize = 16;
pub const PAYLOAD_MAX: usize = 4096;

macro_rules! kinds {
    ($($name:ident = $number:literal,)*) => {
        /// A message's type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum Kind { $($name = $number,)* }

        impl Kind {
            pub fn from_number(number: u32) -> Option<Self> {
                match number { $($number => Some(Self::$name),)* _ => None }
            }
        }
    };
}

kinds! {
    Control = 0,
    Directory = 1,
    Read = 2,
    GetPerms = 3,
    Watch = 4,
    Unwatch = 5,
    TransactionStart = 6,
    TransactionEnd = 7,
    Introduce = 8,
    Release = 9,
    GetDomainPath = 10,
    Write = 11,
    Mkdir = 12,
    Rm = 13,
    SetPerms = 14,
    WatchEvent = 15,
    Error = 16,
    IsDomainIntroduced = 17,
    Resume = 18,
    SetTarget = 19,
    ResetWatches = 21,
    DirectoryPart = 22,
    // Xoar's own, for service VMs. Its number is far from those that Xen hands out.
    ReadChildren = 0x5801,
}

macro_rules! errors {
    ($($variant:ident $name:literal $meaning:literal,)*) => {
        /// An error as the store reports it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
        pub enum Errno { $(#[error("{} ({})", $meaning, $name)] $variant,)* }

        impl Errno {
            /// The name on the wire.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Unknown names become `Invalid`, as in libxenstore.
            pub fn from_name(name: &str) -> Self {
                match name { $($name => Self::$variant,)* _ => Self::Invalid }
            }
        }
    };
}

errors! {
    Invalid "EINVAL" "the request is malformed",
    Denied "EACCES" "permission denied",
    Exists "EEXIST" "it exists already",
    Absent "ENOENT" "it does not exist",
    NoMemory "ENOMEM" "the store is full, or the transaction went over a quota",
    Quota "ENOSPC" "a quota is used up",
    Io "EIO" "XenStore-Logic did not finish the request",
    Unsupported "ENOSYS" "the store has no such request",
    Busy "EBUSY" "transactions do not nest",
    Conflict "EAGAIN" "the transaction met another writer",
    TooBig "E2BIG" "too big or too many",
    OwnerFixed "EPERM" "the owner cannot be changed",
}

/// The fixed start of every message. `kind` stays a number, since a peer may send any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub kind: u32,
    pub request: u32,
    pub transaction: u32,
}

impl Header {
    pub fn new(kind: Kind, request: u32, transaction: u32) -> Self {
        Self { kind: kind as u32, request, transaction }
    }

    /// The header as it precedes a payload of `length` bytes.
    pub fn encode(self, length: u32) -> [u8; HEADER_SIZE] {
        let words = [self.kind, self.request, self.transaction, length];
        core::array::from_fn(|index| words[index / 4].to_le_bytes()[index % 4])
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub header: Header,
    pub payload: Vec<u8>,
}

impl Message {
    pub fn is(&self, kind: Kind) -> bool {
        self.header.kind == kind as u32
    }

    pub fn encode(&self) -> Vec<u8> {
        [&self.header.encode(self.payload.len() as u32)[..], &self.payload].concat()
    }
}

/// A header announced more than [`PAYLOAD_MAX`] bytes. The stream cannot be followed past it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a message of {0} bytes is over the limit of {PAYLOAD_MAX}")]
pub struct Oversized(pub u32);

/// Collects the bytes of one message at a time.
#[derive(Debug, Default)]
pub struct Framer {
    bytes: Vec<u8>,
}

impl Framer {
    fn word(&self, index: usize) -> Option<u32> {
        Some(u32::from_le_bytes(*self.bytes.get(index * 4..)?.first_chunk()?))
    }

    /// How many bytes complete the header or, once that is known, the message.
    pub fn missing(&self) -> Result<usize, Oversized> {
        match self.word(3).unwrap_or(0) {
            length if length as usize > PAYLOAD_MAX => Err(Oversized(length)),
            length => Ok((HEADER_SIZE + length as usize).saturating_sub(self.bytes.len())),
        }
    }

    /// Adds at most [`Self::missing`] bytes, and returns the message that they complete.
    pub fn push(&mut self, bytes: &[u8]) -> Option<Message> {
        self.bytes.reserve_exact(self.missing().unwrap_or(0));
        self.bytes.extend_from_slice(bytes);
        if self.missing() != Ok(0) {
            return None;
        }
        let header =
            Header { kind: self.word(0)?, request: self.word(1)?, transaction: self.word(2)? };
        let payload = core::mem::take(&mut self.bytes).split_off(HEADER_SIZE);
        Some(Message { header, payload })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_reassembled_from_single_bytes() {
        for payload in [&b""[..], b"a/b\0", &[7; PAYLOAD_MAX]] {
            let sent = Message { header: Header::new(Kind::Read, 1, 2), payload: payload.into() };
            let mut framer = Framer::default();
            let seen: Vec<_> = sent.encode().iter().filter_map(|b| framer.push(&[*b])).collect();
            assert_eq!(seen, [sent]);
            assert_eq!(framer.missing(), Ok(HEADER_SIZE));
        }
    }

    #[test]
    fn an_oversized_header_stops_the_stream() {
        let mut framer = Framer::default();
        assert_eq!(framer.push(&Header::default().encode(4097)), None);
        assert_eq!(framer.missing(), Err(Oversized(4097)));
    }
}
