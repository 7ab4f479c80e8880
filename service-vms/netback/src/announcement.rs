//! Makes the frames that tell a network where a station is, once it is behind another port.

use std::net::{IpAddr, Ipv6Addr};

use crate::checksum;
use crate::frame::{self, ETHERNET_HEADER, Ip, Mac};
use crate::neighbour::{NEIGHBOUR_ADVERTISEMENT, SWITCH};

const RARP: u16 = 0x8035;
const BROADCAST: Mac = [0xff; 6];
const ALL_NODES: (Mac, Ipv6Addr) =
    ([0x33, 0x33, 0, 0, 0, 1], Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));
/// The link-local address of [`SWITCH`].
const QUERIER: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0xfcff, 0xffff, 0xfeff, 0xffff);
/// Without its checksum.
const SHORTEST_FRAME: usize = 60;

fn ethernet(from: Mac, to: Mac, kind: u16, payload: &[&[u8]]) -> Vec<u8> {
    let mut frame = [&to[..], &from, &kind.to_be_bytes(), &payload.concat()].concat();
    frame.resize(frame.len().max(SHORTEST_FRAME), 0);
    frame
}

/// A request of ARP or of reverse ARP in which a station asks about itself.
fn request(kind: u16, operation: u8, mac: Mac, target: Mac, address: [u8; 4]) -> Vec<u8> {
    let header = [0, 1, 8, 0, 6, 4, 0, operation];
    ethernet(mac, BROADCAST, kind, &[&header, &mac, &address, &target, &address])
}

/// `next` is the first header after IPv6's own, and `rest` ends in an ICMPv6 message.
fn to_all_nodes(from: (Mac, Ipv6Addr), [next, hops]: [u8; 2], rest: &[u8]) -> Vec<u8> {
    let header = [0x60, 0, 0, 0, 0, rest.len() as u8, next, hops];
    let packet = [&header[..], &from.1.octets(), &ALL_NODES.1.octets(), rest];
    let mut frame = ethernet(from.0, ALL_NODES.0, frame::IPV6, &packet);
    if let Some(ip) = Ip::parse(&frame) {
        checksum::fill_transport(&mut frame, &ip, 2);
    }
    frame
}

/// A reverse ARP request, which teaches switches a MAC and means nothing to hosts.
pub fn of_mac(mac: Mac) -> Vec<u8> {
    request(RARP, 3, mac, mac, [0; 4])
}

/// A gratuitous ARP request, or an unsolicited neighbour advertisement of a host.
pub fn of_address(mac: Mac, address: IpAddr) -> Vec<u8> {
    const OVERRIDE: u8 = 0x20;
    const TARGET_MAC: [u8; 2] = [2, 1];
    match address {
        IpAddr::V4(address) => request(frame::ARP, 1, mac, [0; 6], address.octets()),
        IpAddr::V6(address) => {
            let header = [NEIGHBOUR_ADVERTISEMENT, 0, 0, 0, OVERRIDE, 0, 0, 0];
            let message = [&header[..], &address.octets(), &TARGET_MAC, &mac].concat();
            to_all_nodes((mac, address), [frame::ICMPV6, 255], &message)
        }
    }
}

/// General queries of IGMPv3 and MLDv2. A guest answers within a second with the groups that it
/// has joined, from which switches that filter multicasts learn where to send them.
pub fn multicast_queries() -> [Vec<u8>; 2] {
    const ROBUSTNESS_AND_INTERVAL: [u8; 2] = [2, 125];
    let [robustness, interval] = ROBUSTNESS_AND_INTERVAL;
    let header = [0x46, 0xc0, 0, 36, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 0, 0, 224, 0, 0, 1];
    let (router_alert, query) = ([0x94, 4, 0, 0], [0x11, 10, 0, 0, 0, 0, 0, 0]);
    let packet = [&header[..], &router_alert, &query, &[robustness, interval, 0, 0]];
    let mut igmp = ethernet(SWITCH, [1, 0, 0x5e, 0, 0, 1], frame::IPV4, &packet);
    checksum::fill(&mut igmp, ETHERNET_HEADER..ETHERNET_HEADER + 24, 10);
    checksum::fill(&mut igmp, ETHERNET_HEADER + 24..ETHERNET_HEADER + 36, 2);

    let (router_alert, query) =
        ([frame::ICMPV6, 0, 5, 2, 0, 0, 1, 0], [130, 0, 0, 0, 3, 0xe8, 0, 0]);
    let rest = [&router_alert[..], &query, &[0; 16], &[robustness, interval, 0, 0]].concat();
    [igmp, to_all_nodes((SWITCH, QUERIER), [0, 1], &rest)]
}
