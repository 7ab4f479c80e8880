//! The little of DNS that a Gate speaks: one question, and addresses of IPv4 for an answer. Every
//! message may be hostile, so none is followed backward.

use alloc::string::String;
use alloc::vec::Vec;
use core::net::Ipv4Addr;

const HEADER: usize = 12;
const IS_ANSWER: u16 = 0x8000;
const OPCODE: u16 = 0x7800;
const WANTS_RECURSION: u16 = 0x0100;
const HAS_RECURSION: u16 = 0x0080;
const RESULT: u16 = 0x000f;
const NO_SUCH_NAME: u16 = 3;
/// The type A in the class IN.
const ADDRESS: [u8; 4] = [0, 1, 0, 1];
const MAX_NAME: usize = 253;
const STAND_IN_SECONDS: u32 = 60;
const MAX_ADDRESSES: usize = 4;

fn number(message: &[u8], at: usize) -> Option<u16> {
    message.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

/// Returns the name in a message's one question, and where that question ends. A byte that no
/// host's name has, such as a dot inside a label, becomes `?`, which no rule matches.
fn question(message: &[u8]) -> Option<(String, usize)> {
    let (mut name, mut at) = (String::new(), HEADER);
    number(message, 4).filter(|questions| *questions == 1)?;
    while let length @ 1.. = usize::from(*message.get(at)?) {
        let label = message.get(at + 1..)?.get(..length).filter(|_| length < 64)?;
        name.extend((at > HEADER).then_some('.'));
        name.extend(label.iter().map(|&byte| {
            match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
                true => char::from(byte.to_ascii_lowercase()),
                false => '?',
            }
        }));
        at += 1 + length;
    }
    let end = at + 1 + ADDRESS.len();
    (name.len() <= MAX_NAME && end <= message.len()).then_some((name, end))
}

/// What a guest asks.
pub struct Query<'a> {
    pub name: String,
    /// Its header and its question.
    message: &'a [u8],
}

impl<'a> Query<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        number(message, 2).filter(|flags| flags & (IS_ANSWER | OPCODE) == 0)?;
        question(message).map(|(name, end)| Self { name, message: &message[..end] })
    }

    /// With no address the name does not exist. With one it has no other kind of record.
    pub fn answer(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        let asked = number(self.message, 2).unwrap_or(0) & WANTS_RECURSION;
        let flags = IS_ANSWER | HAS_RECURSION | asked | address.map_or(NO_SUCH_NAME, |_| 0);
        let address = address.filter(|_| self.message.ends_with(&ADDRESS));
        let mut answer = self.message.to_vec();
        let header = [flags, 1, address.is_some().into(), 0, 0].map(u16::to_be_bytes);
        answer[2..HEADER].copy_from_slice(header.as_flattened());
        if let Some(address) = address {
            let (name, seconds) = ([0xc0, HEADER as u8], STAND_IN_SECONDS.to_be_bytes());
            answer.extend([&name[..], &ADDRESS, &seconds, &[0, 4], &address.octets()].concat());
        }
        answer
    }
}

/// Asks a resolver for the addresses of a valid name.
pub fn query(id: u16, name: &str) -> Vec<u8> {
    let mut message =
        [id, WANTS_RECURSION, 1, 0, 0, 0].map(u16::to_be_bytes).as_flattened().to_vec();
    for label in name.split('.').chain([""]) {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    message.extend(ADDRESS);
    message
}

/// What a resolver knows of a name.
#[derive(Debug, PartialEq, Eq)]
pub struct Answer {
    /// There is none if the name does not exist.
    pub addresses: Vec<Ipv4Addr>,
    pub seconds: u32,
}

impl Answer {
    /// `None` unless it answers that query, and the resolver has not failed.
    pub fn parse(message: &[u8], id: u16, name: &str) -> Option<Self> {
        let (flags, (asked, mut at)) = (number(message, 2)?, question(message)?);
        let is_answer =
            flags & (IS_ANSWER | OPCODE) == IS_ANSWER && message[..at].ends_with(&ADDRESS);
        if !is_answer
            || number(message, 0)? != id
            || asked != name
            || !matches!(flags & RESULT, 0 | NO_SUCH_NAME)
        {
            return None;
        }
        let mut answer = Self { addresses: Vec::new(), seconds: u32::MAX };
        // The records before the addresses are the aliases that lead to them.
        for _ in 0..number(message, 6)? {
            let Some((fields, data)) = record(message, &mut at) else { break };
            answer.seconds = answer.seconds.min(u32::from_be_bytes(*fields.last_chunk()?));
            if let (true, Ok(address)) = (fields.starts_with(&ADDRESS), <[u8; 4]>::try_from(data)) {
                answer.addresses.push(address.into());
            }
        }
        answer.addresses.truncate(MAX_ADDRESSES);
        Some(answer)
    }
}

/// Reads a record's type, class and lifetime, and its data.
fn record<'a>(message: &'a [u8], at: &mut usize) -> Option<(&'a [u8], &'a [u8])> {
    while let length @ 1..64 = *message.get(*at)? {
        *at += 1 + usize::from(length);
    }
    // A name ends with an empty label, or with a pointer of two bytes.
    let start = *at + if message[*at] == 0 { 1 } else { 2 };
    *at = start + 10 + usize::from(number(message, start + 8)?);
    Some((&message[start..start + 8], message.get(start + 10..*at)?))
}
