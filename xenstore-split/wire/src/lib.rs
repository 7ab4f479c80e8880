//! The XenStore wire format of Xen's `io/xs_wire.h`, shared by the store and its clients.
//!
//! Trusts nobody: every parser here takes arbitrary bytes.
#![no_std]

extern crate alloc;

mod message;
pub mod path;
mod permission;

pub use message::{Errno, Framer, HEADER_SIZE, Header, Kind, Message, Oversized, PAYLOAD_MAX};
pub use permission::{Access, Permission};

/// A Xen domain id.
pub type DomId = u16;

/// Splits a payload of NUL-terminated UTF-8 strings. `None` if it is anything else.
pub fn strings(payload: &[u8]) -> Option<alloc::vec::Vec<&str>> {
    let text = core::str::from_utf8(payload).ok()?;
    (text.is_empty() || text.ends_with('\0')).then(|| text.split_terminator('\0').collect())
}

/// The payload that holds each of `items` followed by a NUL.
pub fn terminated<T: AsRef<[u8]>>(items: impl IntoIterator<Item = T>) -> alloc::vec::Vec<u8> {
    let mut payload = alloc::vec::Vec::new();
    for item in items {
        payload.extend_from_slice(item.as_ref());
        payload.push(0);
    }
    payload
}

/// Parses a number that is written in decimal digits and nothing else.
pub fn decimal<T: core::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}
