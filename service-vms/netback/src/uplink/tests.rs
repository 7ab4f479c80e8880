//! Frames as Linux's receive offload leaves them, and what a guest is given for each.

use proptest::prelude::*;

use super::*;
use crate::checksum::{fold, pseudo_header_sum, sum};
use crate::frame::samples::{ip, tcp};
use crate::frame::{IPV4, IPV6, MAX_FRAME, UDP, be16, field};

fn stream(size: usize) -> Vec<u8> {
    (0..size).map(|byte| (byte % 251) as u8).collect()
}

fn header(checksum_start: usize, segment_size: u16) -> Header {
    Header {
        flags: NEEDS_CHECKSUM,
        segment_kind: if segment_size == 0 { 0 } else { GSO_TCPV4 },
        segment_size,
        checksum_start: checksum_start as u16,
        checksum_offset: 16,
        ..Header::default()
    }
}

/// The packets for a frame that ends with a TCP header and `data` bytes.
fn cut(mut frame: Vec<u8>, data: usize, size: u16) -> Vec<Vec<u8>> {
    let header = header(frame.len() - data - 20, size);
    let excess = frame.split_off(frame.len().min(MAX_FRAME));
    match header.intake(&mut frame, &excess) {
        Some(Intake::Cut(segments)) => segments.collect(),
        Some(Intake::Whole(offload)) => panic!("it is passed on with {offload:?}"),
        None => panic!("it is dropped"),
    }
}

/// Checks the IP header at `start` as a receiver does.
fn sound(packet: &[u8], start: usize) -> Ip {
    let kind = if packet[start] >> 4 == 4 { IPV4 } else { IPV6 };
    let ip = Ip::at(packet, kind, start).unwrap();
    assert_eq!(ip.end, packet.len());
    assert!(kind == IPV6 || fold(sum(&packet[start..ip.transport])) == 0xffff);
    ip
}

/// What TCP makes of packets whose innermost IP header is at `start`.
fn reassemble(packets: &[Vec<u8>], start: usize) -> Vec<u8> {
    let mut stream = Vec::new();
    for packet in packets {
        let ip = sound(packet, start);
        let tcp = ip.payload(packet);
        assert_eq!(fold(pseudo_header_sum(&ip) + sum(tcp)), 0xffff);
        assert_eq!(u32::from_be_bytes(field(tcp, 4).unwrap()) as usize, 1000 + stream.len());
        stream.extend(&tcp[20..]);
    }
    stream
}

#[test]
fn coalesced_tcp_inside_a_tunnel_arrives() {
    let data = stream(4000);
    let bridged = [&[0, 0, 0x65, 0x58][..], &[2; 12], &[8, 0]].concat();
    let tunnels: [(&str, u8, &[u8], &str); 7] = [
        ("192.0.2.1", 4, &[], "10.0.0.1"),
        ("192.0.2.1", 41, &[], "2001:db8::1"),
        ("2001:db8::9", 4, &[], "10.0.0.1"),
        ("192.0.2.1", 47, &[0, 0, 8, 0], "10.0.0.1"),
        ("192.0.2.1", 47, &[0x20, 0, 0x86, 0xdd, 1, 2, 3, 4], "2001:db8::1"),
        ("192.0.2.1", 47, &[0xa0, 0, 8, 0, 9, 9, 0, 0, 1, 2, 3, 4], "10.0.0.1"),
        ("192.0.2.1", 47, &bridged, "10.0.0.1"),
    ];
    for (outer, protocol, tunnel, inner) in tunnels {
        let frame = ip(outer, protocol, &[tunnel, &tcp(inner, &data)[14..]].concat());
        let start = Ip::parse(&frame).unwrap().transport + tunnel.len();
        let packets = cut(frame, data.len(), 1400);
        assert_eq!((packets.len(), reassemble(&packets, start)), (3, data.clone()));
        for packet in &packets {
            let carried = sound(packet, 14).payload(packet);
            if tunnel.first() == Some(&0xa0) {
                assert_eq!((fold(sum(carried)), &carried[8..12]), (0xffff, &tunnel[8..]));
            } else {
                assert!(carried.starts_with(tunnel));
            }
        }
    }
}

#[test]
fn coalesced_tcp_that_is_too_long_or_too_fine_for_netif_arrives() {
    for (length, size) in [(65_490, 1310), (200, 10)] {
        let data = stream(length);
        assert_eq!(reassemble(&cut(tcp("10.0.0.1", &data), length, size), 14), data);
    }
}

#[test]
fn plain_coalesced_tcp_stays_in_one_frame() {
    let intake = header(34, 1400).intake(&mut tcp("10.0.0.1", &stream(4000)), &[]);
    let pending = Pending { ipv6: false, start: 34, offset: 16, segment_size: Some(1400) };
    assert!(matches!(intake, Some(Intake::Whole(Offload::Pending(it))) if it == pending));
}

/// A virtual NIC hands on what another machine's kernel has left undone.
#[test]
fn a_checksum_that_is_left_undone_inside_a_udp_tunnel_is_completed() {
    let mut inner = tcp("10.0.0.1", &stream(99));
    checksum::fill(&mut inner, 14..34, 10);
    Pending::prepare(&mut inner, None).unwrap();
    let vxlan = [0, 9, 0x12, 0xb5, 0, 169, 0, 0, 8, 0, 0, 0, 0, 0, 1, 0];
    let mut frame = ip("192.0.2.1", UDP, &[&vxlan[..], &inner].concat());
    let intake = header(84, 0).intake(&mut frame, &[]);
    assert!(matches!(intake, Some(Intake::Whole(Offload::Nothing))));
    assert_eq!((be16(&frame, 40), reassemble(&[frame], 64)), (Some(0), stream(99)));
}

proptest! {
    #[test]
    fn a_damaged_tunnel_is_dropped_or_cut(
        damage in prop::collection::vec((12..90usize, any::<u8>()), 0..4),
        start in 0..400usize,
        size in 0..200u16,
    ) {
        let gre = [&[0x80, 0, 8, 0, 0, 0, 0, 0], &tcp("10.0.0.1", &[0; 200])[14..]].concat();
        let mut frame = ip("192.0.2.1", 47, &gre);
        damage.into_iter().for_each(|(at, byte)| frame[at] = byte);
        if let Some(Intake::Cut(mut segments)) = header(start, size).intake(&mut frame, &[]) {
            prop_assert!(segments.all(|packet| Ip::parse(&packet).is_some_and(|ip| ip.end == packet.len())));
        }
    }
}
