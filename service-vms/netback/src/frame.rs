//! Finds the headers of an Ethernet frame. The bytes come from a guest or from the wire, so
//! every access is checked and a malformed frame is `None`.

use std::net::IpAddr;

pub const ETHERNET_HEADER: usize = 14;
/// The most that netif's length field can express.
pub const MAX_FRAME: usize = 0xffff;

pub const IPV4: u16 = 0x0800;
pub const ARP: u16 = 0x0806;
pub const VLAN: u16 = 0x8100;
pub const IPV6: u16 = 0x86dd;
pub const SERVICE_VLAN: u16 = 0x88a8;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;

pub type Mac = [u8; 6];

pub fn is_multicast(mac: Mac) -> bool {
    mac[0] & 1 != 0
}

pub fn parse_mac(text: &str) -> Option<Mac> {
    let bytes = text.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
    bytes.collect::<Option<Vec<u8>>>()?.try_into().ok()
}

pub fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

pub fn be16(bytes: &[u8], offset: usize) -> Option<u16> {
    field(bytes, offset).map(u16::from_be_bytes)
}

pub struct Ethernet {
    pub destination: Mac,
    pub source: Mac,
    pub kind: u16,
}

impl Ethernet {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (destination, source) = (field(frame, 0)?, field(frame, 6)?);
        Some(Self { destination, source, kind: be16(frame, 12)? })
    }
}

pub struct Ip {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// Where the transport header starts in the frame.
    pub transport: usize,
    /// Where the packet ends in the frame, which may be padded.
    pub end: usize,
    /// A fragment has no transport header that could be trusted.
    pub fragment: bool,
}

impl Ip {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let packet = frame.get(ETHERNET_HEADER..)?;
        let ip = match (Ethernet::parse(frame)?.kind, packet.first()? >> 4) {
            (IPV4, 4) => Self::version_4(packet),
            (IPV6, 6) => Self::version_6(packet),
            _ => None,
        };
        ip.filter(|ip| ip.transport <= ip.end && ip.end <= frame.len())
    }

    fn version_4(packet: &[u8]) -> Option<Self> {
        let header = Some(usize::from(packet.first()? & 0xf) * 4).filter(|&size| size >= 20)?;
        Some(Self {
            source: field::<4>(packet, 12)?.into(),
            destination: field::<4>(packet, 16)?.into(),
            protocol: *packet.get(9)?,
            transport: ETHERNET_HEADER + header,
            end: ETHERNET_HEADER + usize::from(be16(packet, 2)?),
            fragment: be16(packet, 6)? & 0x3fff != 0,
        })
    }

    fn version_6(packet: &[u8]) -> Option<Self> {
        const HOP_BY_HOP: u8 = 0;
        const ROUTING: u8 = 43;
        const FRAGMENT: u8 = 44;
        const AUTHENTICATION: u8 = 51;
        const DESTINATION_OPTIONS: u8 = 60;

        let (mut protocol, mut header) = (*packet.get(6)?, 40);
        while let HOP_BY_HOP | ROUTING | AUTHENTICATION | DESTINATION_OPTIONS = protocol {
            let [next, length] = field(packet, header)?;
            header += 8 + usize::from(length) * if protocol == AUTHENTICATION { 4 } else { 8 };
            protocol = next;
        }
        Some(Self {
            source: field::<16>(packet, 8)?.into(),
            destination: field::<16>(packet, 24)?.into(),
            protocol,
            transport: ETHERNET_HEADER + header,
            end: ETHERNET_HEADER + 40 + usize::from(be16(packet, 4)?),
            fragment: protocol == FRAGMENT,
        })
    }
}

/// Frames for the tests of this crate.
#[cfg(test)]
pub mod samples {
    use super::*;

    pub fn mac(number: u8) -> Mac {
        [0, 0x16, 0x3e, 0, 0, number]
    }

    pub fn ethernet(from: Mac, to: Mac, kind: u16, payload: &[u8]) -> Vec<u8> {
        [&to[..], &from, &kind.to_be_bytes(), payload].concat()
    }

    /// From `mac(1)` to `mac(2)`, and to the address that it comes from.
    pub fn ip(source: &str, protocol: u8, payload: &[u8]) -> Vec<u8> {
        let length = |header: usize| ((header + payload.len()) as u16).to_be_bytes();
        let (kind, header) = match source.parse().unwrap() {
            IpAddr::V4(address) => {
                let (fixed, address) = ([0, 1, 0x40, 0, 64, protocol, 0, 0], address.octets());
                (IPV4, [&[0x45, 0][..], &length(20), &fixed, &address, &address].concat())
            }
            IpAddr::V6(address) => {
                let (fixed, address) = ([protocol, 64], address.octets());
                (IPV6, [&[0x60, 0, 0, 0][..], &length(0), &fixed, &address, &address].concat())
            }
        };
        ethernet(mac(1), mac(2), kind, &[&header, payload].concat())
    }

    /// With sequence number 1000 and the flags CWR, ACK, PSH and FIN.
    pub fn tcp(source: &str, data: &[u8]) -> Vec<u8> {
        let header = [0, 1, 0, 2, 0, 0, 3, 0xe8, 0, 0, 0, 0, 0x50, 0x99, 1, 0, 0, 0, 0, 0];
        ip(source, TCP, &[&header, data].concat())
    }
}
