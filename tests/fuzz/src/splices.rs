//! A Gate's orders and the frames that they splice, and any segments from both ends of a Gate's
//! connection.

use std::net::Ipv4Addr;
use std::time::Duration;

use gate::dns::Query;
use gate::inspection::Inspection;
use gate::{Gate, Settings, Wire};
use manifest::splice::{ORDER, Order, Splice};
use netback::frame::{ARP, Ip, TCP, UDP, be16, field};
use netback::guard::splices::{Crossing, Splices};
use netback::offload::Offload;
use tainted::Tainted;

use crate::input::split;

const GATE: [u8; 6] = [2; 6];
const GUEST: [u8; 6] = [4; 6];
const NETWORK: [u8; 6] = [6; 6];
const OWN: [u8; 4] = [192, 0, 2, 20];
const SERVER: [u8; 4] = [192, 0, 2, 80];
const STAND_IN: [u8; 4] = [198, 18, 0, 9];
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;
const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n";

/// A frame of the guest's to a stand-in, or of the server's to the Gate.
fn frame(is_guests: bool, protocol: u8, ports: [u16; 2], rest: &[&[u8]]) -> Vec<u8> {
    let (macs, addresses) = match is_guests {
        true => ([GATE, GUEST], [OWN, STAND_IN]),
        false => ([GUEST, NETWORK], [SERVER, OWN]),
    };
    let payload = [ports.map(u16::to_be_bytes).as_flattened(), &rest.concat()].concat();
    let [high, low] = (20 + payload.len() as u16).to_be_bytes();
    let fixed = [0x45, 0, high, low, 0, 0, 0, 0, 9, protocol, 0, 0];
    let mut ip = [&fixed, addresses.as_flattened()].concat();
    let sum: u32 = (0..20).step_by(2).filter_map(|at| be16(&ip, at)).map(u32::from).sum();
    ip[10..12].copy_from_slice(&(!(sum % 0xffff) as u16).to_be_bytes());
    [macs.as_flattened(), &[8, 0], &ip, &payload].concat()
}

/// `bits` are the header's size, its flags and its window.
fn segment(is_guests: bool, port: u16, numbers: [u32; 2], bits: [u8; 4], data: &[u8]) -> Vec<u8> {
    let ports = if is_guests { [5000, 80] } else { [80, port] };
    let numbers = numbers.map(u32::to_be_bytes);
    frame(is_guests, TCP, ports, &[numbers.as_flattened(), &bits, &[0; 4], data])
}

/// The input is an order, and then frames, each behind its length. No data of the guest's passes,
/// and the server's passes unchanged.
pub fn splice(input: &[u8]) {
    let Some(order) = Order::parse(input) else { return };
    let written = order.to_bytes();
    let mut rest = input.strip_prefix(&written[..]).expect("the order as it was read");
    let Order::Join(splice) = order else { return };
    let mut splices = Splices::default();
    splices.obey(order);
    while let Some((&size, after)) = rest.split_first() {
        let original;
        (original, rest) = after.split_at(after.len().min(size.into()));
        let mut frame = original.to_vec();
        if splices.outward(&mut frame, Offload::Nothing) {
            let ip = Ip::parse(&frame).unwrap();
            assert_eq!((ip.destination, ip.end), ((*splice.server.ip()).into(), 54));
            assert_eq!(
                [34, 36].map(|at| be16(&frame, at).unwrap()),
                [splice.port, splice.server.port()]
            );
            assert!(frame[46..48] == [0x50, ACK] && frame[52..].iter().all(|byte| *byte == 0));
        } else if splices.inward(&mut frame, Offload::Nothing) != Crossing::Gate {
            let data = 34 + usize::from(frame[46] >> 4) * 4;
            assert_eq!(Ip::parse(&frame).unwrap().source, splice.stand_in);
            assert_eq!(frame[data..], original[data..]);
        } else {
            assert_eq!(frame, original);
        }
    }
}

pub fn splice_seeds() -> Vec<Vec<u8>> {
    let mut seed = Order::Join(Splice {
        guest: "192.0.2.20:5000".parse().unwrap(),
        stand_in: STAND_IN.into(),
        port: 21000,
        server: "192.0.2.80:80".parse().unwrap(),
        next_hop: NETWORK,
        servers_bytes: 1,
        guests_bytes: 2,
        received: 9,
        room: 4000,
        room_shift: 2,
        window_shift: 7,
    })
    .to_bytes();
    for frame in [
        segment(false, 21000, [1, 5], [0x60, ACK, 1, 0], b"\x01\x01\x01\x01data"),
        segment(true, 0, [7, 6], [0x50, ACK, 1, 0], b""),
    ] {
        seed.push(frame.len() as u8);
        seed.extend(frame);
    }
    vec![seed]
}

#[derive(Default)]
struct Frames(Vec<Vec<u8>>);

impl Wire for Frames {
    fn has_room(&mut self) -> bool {
        true
    }

    fn send(&mut self, frame: &[u8], _: bool, _: Option<u16>) {
        self.0.push(frame.into());
    }
}

/// A network that answers ARP, DNS and a SYN, and keeps the bytes that the server is sent.
struct Network {
    gate: Gate<Frames>,
    now: Duration,
    /// The Gate's port, and the number of its first byte.
    call: (u16, u32),
    stream: Vec<u8>,
}

impl Network {
    fn give(&mut self, frame: &[u8]) {
        self.gate.receive(Tainted::new(frame), true, self.now);
        self.gate.poll(self.now);
        for frame in std::mem::take(&mut self.gate.wire().0) {
            if frame[6..12] != GATE {
                self.answer(&frame);
            } else if be16(&frame, 12) == Some(ORDER) {
                assert!(Order::parse(&frame[14..]).is_some());
            }
        }
    }

    fn answer(&mut self, sent: &[u8]) {
        if be16(sent, 12) == Some(ARP) {
            let start = [&GUEST[..], &NETWORK, &sent[12..21], &[2], &NETWORK];
            return self.give(&[&start.concat(), &sent[38..42], &sent[22..32]].concat());
        }
        let port = be16(sent, 34).unwrap();
        if sent[23] == UDP {
            let answer = Query::parse(&sent[42..]).unwrap().answer(Some(SERVER.into()));
            let size = (8 + answer.len() as u16).to_be_bytes();
            return self.give(&frame(false, UDP, [53, port], &[&size, &[0; 2], &answer]));
        }
        let number = u32::from_be_bytes(field(sent, 38).unwrap());
        if sent[47] == SYN {
            (self.call, self.stream) = ((port, number.wrapping_add(1)), Vec::new());
            let options = [1, 3, 3, 2, 1, 1, 4, 2];
            let bits = [0x70, SYN | ACK, 9, 0];
            return self.give(&segment(false, port, [u32::MAX, self.call.1], bits, &options));
        }
        let data = &sent[34 + usize::from(sent[46] >> 4) * 4..];
        // A keep-alive is one zero in the place of a byte that has been acknowledged.
        if !data.is_empty() && data != [0] {
            let known = &self.stream.get(number.wrapping_sub(self.call.1) as usize..);
            let Some(known) = known else { return };
            assert!(known.iter().zip(data).all(|(old, new)| old == new), "a byte has changed");
            self.stream.extend(data.iter().skip(known.len()));
        }
    }
}

/// Each step of the input is a segment from either end. The server is sent only whole heads with the
/// allowed name and their bodies, and never two versions of a byte.
pub fn connection(mut input: &[u8]) {
    let dns = vec![Ipv4Addr::from(SERVER)];
    let settings = Settings { prefix: Some(24), gateway: None, dns, mtu: 1500 };
    let mut gate = Gate::new(Frames::default(), GATE, settings, || u32::MAX.into());
    gate.set_rules("tcp:a.test:80".parse().unwrap());
    let mut network = Network { gate, now: Duration::ZERO, call: (0, 0), stream: Vec::new() };
    network.give(&segment(true, 0, [u32::MAX, 0], [0x70, SYN, 9, 0], &[1, 3, 3, 7, 1, 1, 4, 2]));
    network.give(&segment(true, 0, [0, 0], [0x50, ACK, 9, 0], REQUEST));
    assert_eq!(network.stream, REQUEST);

    while !input.is_empty() {
        let ([kind, size, number, ack], rest) = split(input);
        let (bits, rest) = split(rest);
        let data;
        (data, input) = rest.split_at(rest.len().min(size.into()));
        network.now += Duration::from_secs(u64::from(kind >> 4).pow(2));
        let far = |byte: u8, bit: u8| u32::from(byte) << if kind & bit == 0 { 0 } else { 24 };
        let (is_guests, (port, first)) = (kind & 1 == 0, network.call);
        let ack = far(ack, 4).wrapping_add(if is_guests { 0 } else { first });
        network.give(&segment(is_guests, port, [far(number, 2), ack], bits, data));

        let (mut inspection, mut stream) = (Inspection::on(80), &network.stream[..]);
        while let (false, Ok(finding)) = (stream.is_empty(), inspection.read(stream)) {
            assert!(finding.name.is_none_or(|name| name == b"a.test"));
            stream = stream.get(finding.bytes as usize..).unwrap_or_default();
        }
    }
}

pub fn connection_seeds() -> Vec<Vec<u8>> {
    let step = |kind, [number, ack]: [u8; 2], flags, data: &[u8]| {
        [&[kind, data.len() as u8, number, ack, 0x50, flags, 9, 0], data].concat()
    };
    let other = b"GET / HTTP/1.1\r\nHost: b.test\r\n\r\n";
    let steps = [
        step(1, [0, 32], ACK, b"page"),
        step(0, [40, 4], ACK, &REQUEST[8..]),
        step(0, [32, 4], ACK, &REQUEST[..8]),
        step(0x20, [32, 4], ACK, other),
        step(1, [4, 64], ACK | 1, b""),
        step(0, [64, 5], ACK | 1, b""),
        step(1, [5, 65], ACK, b""),
    ];
    vec![steps.concat(), step(0, [32, 0], ACK, other)]
}
