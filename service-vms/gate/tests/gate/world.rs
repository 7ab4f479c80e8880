//! A Gate and NetBack's splices between a guest and a network, both of which are sockets of one
//! smoltcp interface.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use gate::dns::{self, Answer, Query};
use gate::{Gate, Settings, Wire};
use manifest::splice::{ORDER, Order};
use netback::guard::splices::{Crossing, Splices};
use netback::offload::Offload;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket};
use tainted::Tainted;

const GATE: [u8; 6] = [2; 6];
const GUEST: [u8; 6] = [4; 6];
const NETWORK: [u8; 6] = [6; 6];
const OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 20);
const RESOLVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 53);
pub const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 80);
const SYN: u8 = 0x02;
const STEP: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Frames(VecDeque<Vec<u8>>);

impl Wire for Frames {
    fn has_room(&mut self) -> bool {
        self.0.len() < 8
    }

    fn send(&mut self, frame: &[u8], _: bool, _: Option<u16>) {
        self.0.push_back(frame.into());
    }
}

/// The packets to the interface, and from it.
#[derive(Default)]
struct Packets([VecDeque<Vec<u8>>; 2]);
struct Received(Vec<u8>);
struct Sending<'a>(&'a mut VecDeque<Vec<u8>>);

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Sending<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, size: usize, fill: F) -> R {
        self.0.push_back(vec![0; size]);
        fill(self.0.back_mut().unwrap())
    }
}

impl phy::Device for Packets {
    type RxToken<'a> = Received;
    type TxToken<'a> = Sending<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Received, Sending<'_>)> {
        Some((Received(self.0[0].pop_front()?), Sending(&mut self.0[1])))
    }

    fn transmit(&mut self, _: Instant) -> Option<Sending<'_>> {
        Some(Sending(&mut self.0[1]))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, 1500);
        capabilities.checksum.tcp = phy::Checksum::Tx;
        capabilities
    }
}

pub struct World {
    pub gate: Gate<Frames>,
    /// What the resolver knows. Any other name is the server's.
    pub names: BTreeMap<String, Ipv4Addr>,
    /// One in that many of the interface's packets is lost.
    pub loss: Option<u64>,
    /// NetBack forgets its splices after each that many of them.
    pub rollback: Option<u64>,
    /// Whether the server knows scales of windows.
    pub knows_scales: bool,
    /// The bytes of the frames that the Gate has been given.
    pub handled: usize,
    /// The interface's latest packet with data.
    pub latest: Vec<u8>,
    pub splices: Splices,
    interface: Interface,
    packets: Packets,
    sockets: SocketSet<'static>,
    answer: Vec<u8>,
    now: Duration,
    sent: u64,
}

fn datagram(from: SocketAddrV4, to: SocketAddrV4, data: &[u8]) -> Vec<u8> {
    let (src_addr, dst_addr, payload_len) = (*from.ip(), *to.ip(), 8 + data.len());
    let header = [from.port(), to.port(), payload_len as u16, 0].map(u16::to_be_bytes);
    let mut packet = [&[0; 20][..], header.as_flattened(), data].concat();
    Ipv4Repr { src_addr, dst_addr, next_header: IpProtocol::Udp, payload_len, hop_limit: 9 }
        .emit(&mut Ipv4Packet::new_unchecked(&mut packet), &ChecksumCapabilities::default());
    packet
}

impl World {
    pub fn new(rules: &str) -> Self {
        let settings = Settings { prefix: Some(24), gateway: None, dns: vec![RESOLVER], mtu: 1500 };
        let mut gate = Gate::new(Frames::default(), GATE, settings, || 7);
        gate.set_rules(rules.parse().unwrap());
        let mut packets = Packets::default();
        let mut interface =
            Interface::new(Config::new(HardwareAddress::Ip), &mut packets, Instant::ZERO);
        interface.set_any_ip(true);
        let (sockets, (names, loss, answer, now, sent)) =
            (SocketSet::new(Vec::new()), Default::default());
        let (rollback, handled, latest, splices) = Default::default();
        Self {
            gate,
            names,
            loss,
            rollback,
            knows_scales: true,
            handled,
            latest,
            splices,
            interface,
            packets,
            sockets,
            answer,
            now,
            sent,
        }
    }

    /// Does what NetBack does with a packet of the guest's or from the network.
    pub fn give(&mut self, packet: &[u8]) {
        let is_guests = Ipv4Packet::new_unchecked(packet).src_addr() == OWN;
        let macs = if is_guests { [GATE, GUEST] } else { [GUEST, NETWORK] };
        let mut frame = [macs.as_flattened(), &[8, 0], packet].concat();
        let crossing = match is_guests {
            true if self.splices.outward(&mut frame, Offload::Nothing) => Crossing::Guest(None),
            true => Crossing::Gate,
            false => self.splices.inward(&mut frame, Offload::Nothing),
        };
        if let Crossing::Guest(copy) = crossing {
            let ip = Ipv4Packet::new_checked(&frame[14..]).unwrap();
            let (from, to) = (ip.src_addr().into(), ip.dst_addr().into());
            assert!(TcpPacket::new_unchecked(ip.payload()).verify_checksum(&from, &to));
            self.packets.0[0].push_back(frame[14..].into());
            let Some(copy) = copy else { return };
            frame = [&GUEST[..], &GATE, &copy[12..]].concat();
        }
        self.handled += frame.len();
        self.gate.receive(Tainted::new(&frame), false, self.now);
        self.take_all();
    }

    fn take(&mut self, frame: &[u8]) {
        let packet = &frame[14..];
        if frame[12..14] == [8, 6] {
            let reply = [
                &GUEST[..],
                &NETWORK,
                &frame[12..21],
                &[2],
                &NETWORK,
                &packet[24..28],
                &packet[8..18],
            ];
            self.gate.receive(Tainted::new(&reply.concat()), false, self.now);
        } else if frame[12..14] == ORDER.to_be_bytes() {
            self.splices.obey(Order::parse(packet).unwrap());
        } else if packet[9] == u8::from(IpProtocol::Tcp) {
            let mut packet = packet.to_vec();
            if packet[33] == SYN && !self.knows_scales {
                assert_eq!(packet[44..46], [3, 3]);
                packet[44..47].fill(1);
            }
            self.packets.0[0].push_back(packet);
        } else if frame[..6] == GUEST {
            self.answer = packet[28..].into();
        } else {
            let (query, port) = (
                Query::parse(&packet[28..]).unwrap(),
                u16::from_be_bytes([packet[20], packet[21]]),
            );
            let answer = query.answer(Some(self.names.get(&query.name).copied().unwrap_or(SERVER)));
            self.give(&datagram(
                SocketAddrV4::new(RESOLVER, 53),
                SocketAddrV4::new(OWN, port),
                &answer,
            ));
        }
    }

    pub fn step(&mut self) {
        self.now += STEP;
        let now = Instant::from_micros(self.now.as_micros() as i64);
        self.interface.poll(now, &mut self.packets, &mut self.sockets);
        while let Some(packet) = self.packets.0[1].pop_front() {
            self.sent += 1;
            if self.rollback.is_some_and(|each| self.sent.is_multiple_of(each)) {
                self.splices = Splices::default();
            }
            if packet.len() > 60 {
                self.latest = packet.clone();
            }
            if self.loss.is_none_or(|loss| !self.sent.is_multiple_of(loss)) {
                self.give(&packet);
            }
        }
        self.gate.poll(self.now);
        self.take_all();
    }

    fn take_all(&mut self) {
        while let Some(frame) = self.gate.wire().0.pop_front() {
            self.take(&frame);
        }
    }

    pub fn run(&mut self, seconds: u32) {
        (0..seconds * 20).for_each(|_| self.step());
    }

    pub fn look_up(&mut self, name: &str) -> Option<Ipv4Addr> {
        self.give(&datagram(
            SocketAddrV4::new(OWN, 999),
            SocketAddrV4::new(RESOLVER, 53),
            &dns::query(1, name),
        ));
        self.step();
        Answer::parse(&self.answer, 1, name).unwrap().addresses.pop()
    }

    fn add(&mut self, size: usize) -> SocketHandle {
        let buffer = || SocketBuffer::new(vec![0; size]);
        self.sockets.add(Socket::new(buffer(), buffer()))
    }

    /// Returns the guest's socket and the server's.
    pub fn connect(&mut self, to: Ipv4Addr, port: u16) -> [SocketHandle; 2] {
        let (guest, server, own) =
            (self.add(128 << 10), self.add(64 << 10), 1000 + self.sockets.iter().count() as u16);
        self.socket(server).listen((SERVER, port)).unwrap();
        self.sockets
            .get_mut::<Socket>(guest)
            .connect(self.interface.context(), (to, port), (OWN, own))
            .unwrap();
        (0..8).for_each(|_| self.step());
        [guest, server]
    }

    pub fn call(&mut self, name: &str, port: u16) -> [SocketHandle; 2] {
        let address = self.look_up(name).unwrap();
        self.connect(address, port)
    }

    pub fn socket(&mut self, handle: SocketHandle) -> &mut Socket<'static> {
        self.sockets.get_mut(handle)
    }

    pub fn read(&mut self, handle: SocketHandle) -> Vec<u8> {
        let mut bytes = vec![0; self.socket(handle).recv_queue()];
        let _ = self.socket(handle).recv_slice(&mut bytes);
        bytes
    }

    /// Returns what arrives, once all has or nothing has for some seconds.
    pub fn carry(&mut self, [from, to]: [SocketHandle; 2], mut bytes: &[u8]) -> Vec<u8> {
        let (mut arrived, all, mut idle) = (Vec::new(), bytes.len(), 0);
        while arrived.len() < all && idle < 400 {
            bytes = &bytes[self.socket(from).send_slice(bytes).unwrap_or(0)..];
            self.step();
            let more = self.read(to);
            idle = if more.is_empty() { idle + 1 } else { 0 };
            arrived.extend(more);
        }
        arrived
    }

    pub fn log(&mut self) -> String {
        let mut text = String::new();
        self.gate.log.tally.append_to(&mut text);
        text
    }
}
