//! What every machine needs in order to be on a network at all, and so passes with no rule. A guest
//! could put anything into such a packet, so only those pass that no router forwards.

use std::net::IpAddr;

use manifest::Rules;

use super::{Packet, Passage};
use crate::dhcp;
use crate::frame::{self, ICMPV6, UDP, be16, field};
use crate::neighbour::{self, NEIGHBOUR_ADVERTISEMENT, ROUTER_SOLICITATION};

const ICMP: u8 = 1;
const IGMP: u8 = 2;
const MLD_QUERY: u8 = 130;
const MLD_REPORTS: [u8; 3] = [131, 132, 143];
/// An ARP packet with the padding of the shortest frame.
const MAX_ARP_FRAME: usize = 64;

pub fn is_arp(frame: &[u8]) -> bool {
    be16(frame, 12) == Some(frame::ARP) && frame.len() <= MAX_ARP_FRAME
}

pub fn is_group(address: IpAddr) -> bool {
    address.is_multicast() || matches!(address, IpAddr::V4(address) if address.is_broadcast())
}

fn stays_on_link(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_broadcast() || address.octets()[..3] == [224, 0, 0],
        IpAddr::V6(address) => address.is_unicast_link_local() || address.segments()[0] == 0xff02,
    }
}

/// The type of an ICMP message of the packet's own version of IP.
fn icmp_type(packet: &Packet) -> Option<u8> {
    let own = if packet.peer.is_ipv4() { ICMP } else { ICMPV6 };
    packet.payload.first().copied().filter(|_| packet.ip.protocol == own)
}

pub fn is_echo_reply(packet: &Packet) -> bool {
    icmp_type(packet) == Some(if packet.peer.is_ipv4() { 0 } else { 129 })
}

/// Whether it says that a packet was unreachable, too large, too old or malformed.
fn is_error(packet: &Packet) -> bool {
    matches!(
        (packet.peer.is_ipv4(), icmp_type(packet)),
        (true, Some(3 | 11 | 12)) | (false, Some(1..=4))
    )
}

fn is_dhcp_request(packet: &Packet) -> bool {
    let ports = match packet.peer {
        IpAddr::V4(_) => [dhcp::CLIENT, dhcp::SERVER],
        IpAddr::V6(_) => [dhcp::CLIENT_6, dhcp::SERVER_6],
    };
    packet.ip.protocol == UDP && packet.ports == ports
}

pub fn asks_for_lease(packet: &Packet) -> bool {
    let is_whole = packet.is_plain() && !packet.ip.fragment;
    is_dhcp_request(packet) && is_whole && is_group(packet.peer) && stays_on_link(packet.peer)
}

/// `Open` if the guest may send it, and `Ignored` if a kernel sends its like unasked.
pub fn outgoing(packet: &Packet, rules: &Rules) -> Option<Passage> {
    let is_local = stays_on_link(packet.peer) && !packet.ip.fragment;
    let passes = match icmp_type(packet).filter(|_| packet.peer.is_ipv6()) {
        Some(ROUTER_SOLICITATION..=NEIGHBOUR_ADVERTISEMENT) => {
            packet.is_plain() && (is_local || rules.mentions(packet.peer))
        }
        Some(kind) if MLD_REPORTS.contains(&kind) => is_local && is_group(packet.peer),
        _ if packet.ip.protocol == IGMP => is_local,
        // A client whose server does not answer asks everybody before its lease ends.
        _ if is_dhcp_request(packet) => asks_for_lease(packet),
        _ if is_error(packet) => false,
        _ => return None,
    };
    Some(if passes { Passage::Open } else { Passage::Ignored })
}

/// Whether the guest gets it with no rule.
pub fn is_welcome(packet: &Packet, frame: &[u8], rules: &Rules) -> bool {
    // An error quotes the header of the packet that it is about.
    let quoted = || match packet.peer {
        IpAddr::V4(_) => field::<4>(packet.payload, 8 + 16).map(IpAddr::from),
        IpAddr::V6(_) => field::<16>(packet.payload, 8 + 24).map(IpAddr::from),
    };
    match packet.ip.protocol {
        IGMP => stays_on_link(packet.ip.destination),
        UDP => {
            packet.ports[1] == dhcp::CLIENT_6 && packet.peer.is_ipv6() && stays_on_link(packet.peer)
        }
        _ if is_error(packet) => quoted().is_some_and(|peer| rules.mentions(peer)),
        ICMPV6 if icmp_type(packet) == Some(MLD_QUERY) => stays_on_link(packet.peer),
        _ => matches!(
            neighbour::on_link_message(frame, &packet.ip),
            Some(ROUTER_SOLICITATION..=NEIGHBOUR_ADVERTISEMENT)
        ),
    }
}
