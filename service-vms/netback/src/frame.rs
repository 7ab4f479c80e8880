//! Finds the headers of an Ethernet frame. The bytes come from a guest or from the wire, so
//! every access is checked and a malformed frame is `None`.

use std::net::IpAddr;

pub use xen_io::netif::parse_mac;

pub const ETHERNET_HEADER: usize = 14;
pub const UDP_HEADER: usize = 8;
/// The most that netif's length field can express.
pub const MAX_FRAME: usize = 0xffff;

pub const IPV4: u16 = 0x0800;
pub const ARP: u16 = 0x0806;
pub const VLAN: u16 = 0x8100;
pub const IPV6: u16 = 0x86dd;
/// With the tags of providers, and those that switches used before there was a standard.
pub const VLAN_TAGS: [u16; 5] = [VLAN, 0x88a8, 0x9100, 0x9200, 0x9300];

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;

pub type Mac = [u8; 6];

pub fn is_multicast(mac: Mac) -> bool {
    mac[0] & 1 != 0
}

pub fn mac_text(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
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

#[derive(Clone, Copy)]
pub struct Ip {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// Where the IP header starts in the frame.
    pub start: usize,
    /// Where the transport header starts in the frame.
    pub transport: usize,
    /// Where the packet ends in the frame, which may be padded.
    pub end: usize,
    /// The packet is a part of a larger one.
    pub fragment: bool,
    /// It is not the first part, so it has no transport header.
    pub continued: bool,
}

impl Ip {
    pub fn parse(frame: &[u8]) -> Option<Self> {
        Self::at(frame, be16(frame, 12)?, ETHERNET_HEADER)
    }

    /// The packet at `start`, which the header before it says is of EtherType `kind`.
    pub fn at(frame: &[u8], kind: u16, start: usize) -> Option<Self> {
        let packet = frame.get(start..)?;
        let ip = match (kind, packet.first()? >> 4) {
            (IPV4, 4) => Self::version_4(packet, start),
            (IPV6, 6) => Self::version_6(packet, start),
            _ => None,
        };
        ip.filter(|ip| ip.transport <= ip.end && ip.end <= frame.len())
    }

    /// The transport header and its data, in the frame that this was parsed from.
    pub fn payload<'a>(&self, frame: &'a [u8]) -> &'a [u8] {
        &frame[self.transport..self.end]
    }

    fn version_4(packet: &[u8], start: usize) -> Option<Self> {
        let header = Some(usize::from(packet.first()? & 0xf) * 4).filter(|&size| size >= 20)?;
        Some(Self {
            source: field::<4>(packet, 12)?.into(),
            destination: field::<4>(packet, 16)?.into(),
            protocol: *packet.get(9)?,
            start,
            transport: start + header,
            end: start + usize::from(be16(packet, 2)?),
            fragment: be16(packet, 6)? & 0x3fff != 0,
            continued: be16(packet, 6)? & 0x1fff != 0,
        })
    }

    fn version_6(packet: &[u8], start: usize) -> Option<Self> {
        const HOP_BY_HOP: u8 = 0;
        const ROUTING: u8 = 43;
        const FRAGMENT: u8 = 44;
        const AUTHENTICATION: u8 = 51;
        const DESTINATION_OPTIONS: u8 = 60;

        let (mut protocol, mut header) = (*packet.get(6)?, 40);
        let (mut fragment, mut continued) = (false, false);
        while !continued
            && let HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS = protocol
        {
            let [next, length] = field(packet, header)?;
            header += match protocol {
                FRAGMENT => {
                    (fragment, continued) = (true, be16(packet, header + 2)? >> 3 != 0);
                    8
                }
                AUTHENTICATION => 8 + usize::from(length) * 4,
                _ => 8 + usize::from(length) * 8,
            };
            protocol = next;
        }
        Some(Self {
            source: field::<16>(packet, 8)?.into(),
            destination: field::<16>(packet, 24)?.into(),
            protocol,
            start,
            transport: start + header,
            end: start + 40 + usize::from(be16(packet, 4)?),
            fragment,
            continued,
        })
    }
}

pub fn tcp_header_size(frame: &[u8], ip: &Ip) -> Option<usize> {
    Some(usize::from(frame.get(ip.transport + 12)? >> 4) * 4).filter(|&size| size >= 20)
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
                let (fixed, address) = ([protocol, 255], address.octets());
                (IPV6, [&[0x60, 0, 0, 0][..], &length(0), &fixed, &address, &address].concat())
            }
        };
        ethernet(mac(1), mac(2), kind, &[&header, payload].concat())
    }

    pub fn address(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    pub fn octets(text: &str) -> Vec<u8> {
        match address(text) {
            IpAddr::V4(address) => address.octets().into(),
            IpAddr::V6(address) => address.octets().into(),
        }
    }

    /// A reply from `mac(from)` to everybody.
    pub fn arp(from: u8, sender: &str, target: &str) -> Vec<u8> {
        let reply = [0, 1, 8, 0, 6, 4, 0, 2];
        let body = [&reply[..], &mac(from), &octets(sender), &[0; 6], &octets(target)].concat();
        ethernet(mac(from), [0xff; 6], ARP, &body)
    }

    /// A neighbour solicitation or advertisement.
    pub fn discovery(kind: u8, target: &str) -> Vec<u8> {
        [&[kind, 0, 0, 0, 0, 0, 0, 0][..], &octets(target)].concat()
    }

    pub fn udp(source: &str, ports: [u16; 2], data: &[u8]) -> Vec<u8> {
        let header = [ports[0], ports[1], 8 + data.len() as u16, 0].map(u16::to_be_bytes);
        ip(source, UDP, &[header.as_flattened(), data].concat())
    }

    /// A DHCP message about `mac(client)`.
    pub fn bootp(operation: u8, client: u8, given: &str, options: &[u8]) -> Vec<u8> {
        let start = [&[operation, 1, 6][..], &[0; 13], &octets(given), &[0; 8], &mac(client)];
        [&start.concat()[..], &[0; 202], &[99, 130, 83, 99], options, &[255]].concat()
    }

    /// With sequence number 1000 and the flags CWR, ACK, PSH and FIN.
    pub fn tcp(source: &str, data: &[u8]) -> Vec<u8> {
        let header = [0, 1, 0, 2, 0, 0, 3, 0xe8, 0, 0, 0, 0, 0x50, 0x99, 1, 0, 0, 0, 0, 0];
        ip(source, TCP, &[&header, data].concat())
    }
}
