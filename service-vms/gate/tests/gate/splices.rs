//! Connections whose server's data passes the Gate by.

use smoltcp::socket::tcp::{RecvError, State};
use smoltcp::wire::{Ipv4Packet, TcpPacket, TcpSeqNumber};

use crate::world::World;
use crate::{RULES, bytes};

const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: www.example.org\r\n\r\n";
const OTHER: &[u8] = b"GET / HTTP/1.1\r\nHost: www.another.org\r\n\r\n";

#[test]
fn a_download_passes_the_gate_by_and_the_next_request_does_not() {
    for knows_scales in [true, false] {
        let mut world = World::new(RULES);
        world.knows_scales = knows_scales;
        let [guest, server] = world.call("www.example.org", 80);
        for _ in 0..2 {
            assert_eq!(world.carry([guest, server], REQUEST), REQUEST);
            // The second time, NetBack has been rolled back.
            world.handled = 0;
            assert!(world.carry([server, guest], &bytes(1 << 20)) == bytes(1 << 20));
            assert!(world.handled < 5000, "{}", world.handled);
            world.splices = Default::default();
        }
        assert_eq!(world.carry([guest, server], OTHER), b"");
        assert_eq!([guest, server].map(|end| world.socket(end).state()), [State::Closed; 2]);
    }
}

#[test]
fn a_request_that_is_sent_again_with_another_name_is_not_the_one_that_arrives() {
    let mut world = World::new(RULES);
    let [guest, server] = world.call("www.example.org", 80);
    assert_eq!(world.carry([guest, server], REQUEST), REQUEST);
    // The server has no room for the request, so the Gate must keep it.
    let size = 64 << 10;
    let head =
        |size| format!("PUT / HTTP/1.1\r\nHost: www.example.org\r\nContent-Length: {size}\r\n\r\n");
    let first = [head(size).as_bytes(), &bytes(size)].concat();
    for part in [&first[..], REQUEST] {
        assert_eq!(world.socket(guest).send_slice(part), Ok(part.len()));
        world.run(2);
    }
    let mut packet = world.latest.clone();
    assert!(packet.ends_with(REQUEST));
    packet[40..].copy_from_slice(OTHER);
    for shift in [0, -9] {
        let mut ip = Ipv4Packet::new_unchecked(packet.clone());
        let (from, to) = (ip.src_addr().into(), ip.dst_addr().into());
        let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
        tcp.set_seq_number(TcpSeqNumber(tcp.seq_number().0.wrapping_add(shift)));
        tcp.fill_checksum(&from, &to);
        world.give(ip.as_ref());
    }
    let mut arrived = Vec::new();
    for _ in 0..9 {
        arrived.extend(world.read(server));
        world.run(1);
    }
    assert!(arrived == [&first[..], REQUEST].concat());
}

#[test]
fn an_echo_arrives_whole_through_losses_and_rollbacks_and_both_ends_close() {
    for (loss, rollback) in [(None, None), (Some(41), None), (None, Some(53)), (Some(29), Some(97))]
    {
        let mut world = World::new(RULES);
        let [guest, server] = world.call("a.db.test", 5432);
        (world.loss, world.rollback) = (loss, rollback);
        let (sent, mut held, mut echoed) = (bytes(1 << 20), Vec::new(), Vec::new());
        let mut rest = &sent[..];
        for _ in 0..20_000 {
            rest = &rest[world.socket(guest).send_slice(rest).unwrap()..];
            // It reads no more until it has written all.
            if held.is_empty() {
                held = world.read(server);
            }
            held.drain(..world.socket(server).send_slice(&held).unwrap());
            world.step();
            echoed.extend(world.read(guest));
            if echoed.len() >= sent.len() {
                break;
            }
        }
        assert!(echoed == sent, "{} bytes with {loss:?} and {rollback:?}", echoed.len());
        world.loss = None;
        for [first, second] in [[guest, server], [server, guest]] {
            world.socket(first).close();
            world.run(5);
            assert_eq!(world.socket(second).recv_slice(&mut [0]), Err(RecvError::Finished));
        }
        assert_eq!(world.gate.poll(Default::default()), None, "it has no connection left");
    }
}

#[test]
fn a_reset_reaches_an_end_that_is_far_ahead_of_what_the_gate_has_seen() {
    for cause in 0..3 {
        let mut world = World::new(RULES);
        let [guest, server] = world.call("a.db.test", 5432);
        assert_eq!(world.carry([server, guest], &bytes(1 << 20)).len(), 1 << 20);
        world.run(1);
        match cause {
            0 => world.gate.set_rules(Default::default()),
            1 => world.socket(guest).abort(),
            _ => world.socket(server).abort(),
        }
        world.run(3);
        assert_eq!([guest, server].map(|end| world.socket(end).state()), [State::Closed; 2]);
        assert_eq!(world.gate.poll(Default::default()), None, "it has no connection left");
        let (last, handled) = (world.latest.clone(), world.handled);
        world.give(&last);
        assert!(world.handled > handled + 60, "the splice has ended");
    }
}

#[test]
fn a_connection_outlasts_a_long_download_and_a_long_rest_but_not_a_silent_network() {
    let mut world = World::new(RULES);
    let [guest, server] = world.call("a.db.test", 5432);
    for _ in 0..100 {
        assert_eq!(world.carry([server, guest], b"drip"), b"drip");
        world.run(10);
    }
    world.run(1000);
    assert_eq!(world.carry([guest, server], b"still"), b"still");
    world.loss = Some(1);
    world.run(1000);
    assert_eq!(world.gate.poll(Default::default()), None);
}
