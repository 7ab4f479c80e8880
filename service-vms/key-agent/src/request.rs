//! The agent's protocol, as OpenSSH's `PROTOCOL.agent` has it. A message is its length in four
//! bytes, and then its kind in one.

use alloc::vec;
use alloc::vec::Vec;

use tainted::Tainted;

use crate::key::{Key, put};

/// With its length. `sshd` asks for the signature of a hash, which is far shorter.
pub const MAX_REQUEST: usize = 4096;

const FAILURE: u8 = 5;
const LIST: u8 = 11;
const IDENTITIES: u8 = 12;
const SIGN: u8 = 13;
const SIGNATURE: u8 = 14;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    /// The first request has this many bytes, and all of them are there.
    Whole(usize),
    Partial,
    TooLong,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Listed,
    Signed,
    Refused,
}

pub fn frame(received: Tainted<&[u8]>) -> Frame {
    let length = received.map(|bytes| bytes.first_chunk().map(|it| u32::from_be_bytes(*it)));
    match length.check(|length| length.is_none_or(|it| it as usize <= MAX_REQUEST - 4)) {
        None => Frame::TooLong,
        Some(Some(length)) if length as usize + 4 <= received.len() => {
            Frame::Whole(length as usize + 4)
        }
        Some(_) => Frame::Partial,
    }
}

/// Returns the reply to a whole request. Both start with their lengths.
pub fn answer(key: &Key, request: Tainted<&[u8]>) -> (Vec<u8>, Outcome) {
    let known = request.validate(|request| reply(key, request).ok_or(()));
    let (body, outcome) = known.unwrap_or((vec![FAILURE], Outcome::Refused));
    let mut message = Vec::new();
    put(&mut message, &body);
    (message, outcome)
}

fn reply(key: &Key, mut request: &[u8]) -> Option<(Vec<u8>, Outcome)> {
    match take(&mut request)?.split_first()? {
        (&LIST, []) => {
            let mut body = vec![IDENTITIES, 0, 0, 0, 1];
            put(&mut body, &key.blob);
            put(&mut body, key.comment.as_bytes());
            Some((body, Outcome::Listed))
        }
        (&SIGN, mut rest) => {
            let (blob, data) = (take(&mut rest)?, take(&mut rest)?);
            // What is left are the flags, which only choose among RSA's hashes.
            (blob == key.blob && rest.len() == 4).then(|| {
                let mut body = vec![SIGNATURE];
                put(&mut body, &key.sign(data));
                (body, Outcome::Signed)
            })
        }
        _ => None,
    }
}

/// Takes a string of SSH's wire format.
fn take<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (string, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    *bytes = rest;
    Some(string)
}
