//! Reads ARP and IPv6's neighbour discovery, and makes the probes that ask who has an address.
//! The frames that it reads are not trusted.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::checksum;
use crate::frame::{self, ETHERNET_HEADER, Ip, Mac, be16, field};

/// The sender of NetBack's probes to its own vifs.
pub const SWITCH: Mac = xen_io::netif::BACKEND_MAC;

pub const ROUTER_SOLICITATION: u8 = 133;
pub const ROUTER_ADVERTISEMENT: u8 = 134;
pub const NEIGHBOUR_SOLICITATION: u8 = 135;
pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
pub const REDIRECT: u8 = 137;

/// Only a packet that no router has passed on has it.
const ON_LINK_HOP_LIMIT: u8 = 255;

pub struct Arp {
    pub is_reply: bool,
    pub mac: Mac,
    pub sender: Ipv4Addr,
    pub target: Ipv4Addr,
}

impl Arp {
    /// For a frame whose EtherType is ARP's.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        const ADDRESS_SIZES: [u8; 2] = [6, 4];
        let arp =
            frame.get(ETHERNET_HEADER..).filter(|arp| field(arp, 4) == Some(ADDRESS_SIZES))?;
        Some(Self {
            is_reply: be16(arp, 6)? == 2,
            mac: field(arp, 8)?,
            sender: field::<4>(arp, 14)?.into(),
            target: field::<4>(arp, 24)?.into(),
        })
    }

    pub fn answers_a_probe(&self) -> bool {
        self.is_reply && self.target.is_unspecified()
    }
}

/// The type of an ICMPv6 message that comes from this link.
pub fn on_link_message(frame: &[u8], ip: &Ip) -> Option<u8> {
    let is_icmp = ip.source.is_ipv6() && ip.protocol == frame::ICMPV6 && !ip.fragment;
    let is_on_link = is_icmp && frame[ip.start + 7] == ON_LINK_HOP_LIMIT;
    ip.payload(frame).first().copied().filter(|_| is_on_link)
}

/// The address that a neighbour solicitation or advertisement is about.
pub fn target(message: &[u8]) -> Option<IpAddr> {
    field::<16>(message, 8).map(IpAddr::from)
}

/// Whether every link-layer address among a message's options is `mac`. `None` if malformed.
pub fn names_only(mut options: &[u8], mac: Mac) -> Option<bool> {
    const LINK_LAYER_ADDRESSES: [u8; 2] = [1, 2];
    while let [kind, length, ..] = options {
        let (option, rest) = options.split_at_checked(8 * usize::from(*length))?;
        if field(option, 2)? != mac && LINK_LAYER_ADDRESSES.contains(kind) {
            return Some(false);
        }
        options = rest;
    }
    Some(true)
}

/// The MAC from which IPv6 has derived an address, if it has.
pub fn derived_from(address: IpAddr) -> Option<Mac> {
    let IpAddr::V6(address) = address else { return None };
    let [.., a, b, c, 0xff, 0xfe, d, e, f] = address.octets() else { return None };
    Some([a ^ 2, b, c, d, e, f])
}

/// The probe of RFC 5227 or RFC 4862, which teaches nobody anything about its sender.
pub fn probe(from: Mac, address: IpAddr) -> Vec<u8> {
    let ethernet = |to: Mac, kind: u16| [&to[..], &from, &kind.to_be_bytes()].concat();
    let target = match address {
        IpAddr::V6(target) => target.octets(),
        IpAddr::V4(target) => {
            let (header, request) = (ethernet([0xff; 6], frame::ARP), [0, 1, 8, 0, 6, 4, 0, 1]);
            return [&header[..], &request, &from, &[0; 10], &target.octets(), &[0; 18]].concat();
        }
    };
    let [.., a, b, c] = target;
    let solicited = Ipv6Addr::from([0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c]);
    let mut frame = [
        &ethernet([0x33, 0x33, 0xff, a, b, c], frame::IPV6)[..],
        &[0x60, 0, 0, 0, 0, 24, frame::ICMPV6, ON_LINK_HOP_LIMIT],
        &Ipv6Addr::UNSPECIFIED.octets(),
        &solicited.octets(),
        &[NEIGHBOUR_SOLICITATION, 0, 0, 0, 0, 0, 0, 0],
        &target,
    ]
    .concat();
    if let Some(ip) = Ip::parse(&frame) {
        checksum::fill_transport(&mut frame, &ip, 2);
    }
    frame
}
