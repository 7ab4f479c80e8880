//! A quick look at the commonest frame: a whole TCP segment in IPv4 with no IP options.

use std::net::{Ipv4Addr, SocketAddrV4};

use super::{ACK, SYN};
use crate::frame::{ETHERNET_HEADER, IPV4, TCP, is_multicast};

/// Where the parts of such a frame start.
pub const IP: usize = ETHERNET_HEADER;
pub const IP_CHECKSUM: usize = IP + 10;
pub const SOURCE: usize = IP + 12;
pub const DESTINATION: usize = IP + 16;
pub const PORTS: usize = IP + 20;
pub const SEQUENCE: usize = PORTS + 4;
pub const ACKNOWLEDGED: usize = PORTS + 8;
pub const HEADER_SIZE: usize = PORTS + 12;
pub const FLAGS: usize = PORTS + 13;
pub const WINDOW: usize = PORTS + 14;
pub const CHECKSUM: usize = PORTS + 16;
pub const OPTIONS: usize = PORTS + 20;

/// Its headers, up to TCP's options.
#[derive(Clone, Copy)]
pub struct Segment<'a>(&'a [u8; OPTIONS]);

impl<'a> Segment<'a> {
    /// `None` unless it is for one MAC, and in the middle of a connection.
    #[inline]
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let it = Self(frame.first_chunk()?);
        let is_plain = it.be16(12) == IPV4 && it.0[IP] == 0x45 && it.be16(IP + 6) & 0x3fff == 0;
        let is_whole = it.0[IP + 9] == TCP && (OPTIONS..=frame.len()).contains(&it.end());
        let continues = it.0[FLAGS] & (SYN | ACK) == ACK;
        (is_plain && is_whole && continues && !is_multicast(it.field(0))).then_some(it)
    }

    #[inline]
    pub fn field<const N: usize>(self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("a field of the headers")
    }

    pub fn be16(self, at: usize) -> u16 {
        u16::from_be_bytes(self.field(at))
    }

    pub fn be32(self, at: usize) -> u32 {
        u32::from_be_bytes(self.field(at))
    }

    pub fn flags(self) -> u8 {
        self.0[FLAGS]
    }

    pub fn source(self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::from(self.field(SOURCE)), self.be16(PORTS))
    }

    pub fn destination(self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::from(self.field(DESTINATION)), self.be16(PORTS + 2))
    }

    /// Where its sender says that the data starts.
    pub fn data(self) -> usize {
        PORTS + usize::from(self.0[HEADER_SIZE] >> 4) * 4
    }

    pub fn end(self) -> usize {
        IP + usize::from(self.be16(IP + 2))
    }
}
