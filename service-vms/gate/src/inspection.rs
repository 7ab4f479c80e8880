//! Reads what a guest sends on the web's ports, where many sites share one address. No byte goes on
//! before it has been cleared here.

use alloc::vec::Vec;

use manifest::Carrier;

use crate::http::{self, Body, Head};
use crate::tls;

/// The longest TLS hello, or head of a request.
pub const MAX_HEAD: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Incomplete,
    Malformed,
}

/// What comes next in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inspection {
    Hello,
    Request,
    Chunk,
    EndOfChunk {
        is_last: bool,
    },
    /// Nothing that can be read.
    Opaque,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Finding {
    /// That many bytes may go on, if the name is allowed.
    pub bytes: u64,
    /// In lower case, and with no dot at the end.
    pub name: Option<Vec<u8>>,
}

impl Inspection {
    pub fn on(port: u16) -> Self {
        match port {
            443 => Self::Hello,
            80 => Self::Request,
            _ => Self::Opaque,
        }
    }

    /// What it reads names from.
    pub fn carrier(self) -> Option<Carrier> {
        match self {
            Self::Hello => Some(Carrier::Tls),
            Self::Request | Self::Chunk | Self::EndOfChunk { .. } => Some(Carrier::Http),
            Self::Opaque => None,
        }
    }

    /// Reads the bytes that follow all those of earlier findings.
    pub fn read(&mut self, stream: &[u8]) -> Result<Finding, Flaw> {
        let (next, bytes, name) = self.step(stream).map_err(|flaw| match stream.len() {
            MAX_HEAD.. => Flaw::Malformed,
            _ => flaw,
        })?;
        *self = next;
        let plain = |name: Vec<u8>| name.strip_suffix(b".").unwrap_or(&name).to_ascii_lowercase();
        Ok(Finding { bytes, name: name.map(plain) })
    }

    fn step(self, stream: &[u8]) -> Result<(Self, u64, Option<Vec<u8>>), Flaw> {
        Ok(match self {
            Self::Opaque => (self, u64::MAX, None),
            Self::Hello => (Self::Opaque, u64::MAX, Some(tls::server_name(stream)?)),
            Self::Request => match Head::parse(stream)? {
                Head { host, size, body: Body::Sized(body) } => {
                    (self, size as u64 + body, Some(host.into()))
                }
                Head { host, size, body: Body::Chunked } => {
                    (Self::Chunk, size as u64, Some(host.into()))
                }
            },
            Self::Chunk => {
                let (line, size) = http::chunk(stream)?;
                (Self::EndOfChunk { is_last: size == 0 }, line as u64 + size, None)
            }
            Self::EndOfChunk { is_last } => (
                if is_last { Self::Request } else { Self::Chunk },
                http::end_of_line(stream)? as u64,
                None,
            ),
        })
    }
}
