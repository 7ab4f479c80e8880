//! The strings and numbers that payloads are made of. Trusts nobody.

use alloc::vec::Vec;

/// A Xen domain id.
pub type DomId = u16;

/// Splits a payload of NUL-terminated UTF-8 strings. `None` if it is anything else.
pub fn strings(payload: &[u8]) -> Option<Vec<&str>> {
    let text = core::str::from_utf8(payload).ok()?;
    (text.is_empty() || text.ends_with('\0')).then(|| text.split_terminator('\0').collect())
}

/// The payload that holds each of `items` followed by a NUL.
pub fn terminated<T: AsRef<[u8]>>(items: impl IntoIterator<Item = T>) -> Vec<u8> {
    let mut payload = Vec::new();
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
