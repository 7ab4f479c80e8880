//! Finds the server's name in the start of a TLS connection. The guest writes it, so a hello that
//! a server could read in two ways has no name here.

use alloc::vec::Vec;

use crate::inspection::Flaw::{self, Incomplete, Malformed};

const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];
const HOST_NAME: u8 = 0;
/// The version and the random bytes.
const FIXED: usize = 34;

/// Takes a field that starts with its length in `digits` bytes.
fn field<'a>(bytes: &mut &'a [u8], digits: usize) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_at_checked(digits)?;
    let length = length.iter().fold(0, |sum, digit| sum << 8 | usize::from(*digit));
    let (field, rest) = rest.split_at_checked(length)?;
    *bytes = rest;
    Some(field)
}

/// The hello may be spread over several records.
pub fn server_name(mut stream: &[u8]) -> Result<Vec<u8>, Flaw> {
    let mut message = Vec::new();
    loop {
        stream = match stream {
            [HANDSHAKE, 3, _, rest @ ..] => rest,
            [] | [HANDSHAKE] | [HANDSHAKE, 3] => return Err(Incomplete),
            _ => return Err(Malformed),
        };
        message.extend_from_slice(field(&mut stream, 2).ok_or(Incomplete)?);
        let [CLIENT_HELLO, rest @ ..] = &message[..] else { return Err(Malformed) };
        if let Some(hello) = field(&mut &*rest, 3) {
            return name_in(hello).map(Vec::from).ok_or(Malformed);
        }
    }
}

fn name_in(hello: &[u8]) -> Option<&[u8]> {
    let (mut rest, mut name) = (hello.get(FIXED..)?, None);
    // The session, the ciphers and the methods of compression.
    [1, 2, 1].into_iter().try_for_each(|digits| field(&mut rest, digits).map(drop))?;
    let mut extensions = field(&mut rest, 2).filter(|_| rest.is_empty())?;
    while let Some((kind, after)) = extensions.split_first_chunk() {
        extensions = after;
        let mut content = field(&mut extensions, 2)?;
        if *kind == SERVER_NAME {
            let mut names = field(&mut content, 2)?.strip_prefix(&[HOST_NAME])?;
            let first = field(&mut names, 2)?;
            if name.replace(first).is_some() || !names.is_empty() || !content.is_empty() {
                return None;
            }
        }
    }
    name.filter(|_| extensions.is_empty())
}
