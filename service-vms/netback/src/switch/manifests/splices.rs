//! What a Gate can have NetBack do for it.

use manifest::splice::{MAX_SPLICES, ORDER, Order, Splice};

use super::*;
use crate::checksum;
use crate::frame::Ip;
use crate::frame::samples::ethernet;
use crate::netif::ERROR;
use crate::switch::tests::statuses;

const RULES: &str = "tcp:example.org:443";
const SERVER: &str = "192.0.2.7";
const STAND_IN: &str = "198.18.0.9";

fn splice() -> Splice {
    Splice {
        guest: "10.0.0.1:5000".parse().unwrap(),
        stand_in: STAND_IN.parse().unwrap(),
        port: 21000,
        server: "192.0.2.7:443".parse().unwrap(),
        next_hop: mac(OUTSIDE),
        servers_bytes: 1000,
        guests_bytes: 2000,
        received: 2020,
        room: 4000,
        room_shift: 2,
        window_shift: 1,
    }
}

fn segment(ports: [u16; 2], numbers: [u32; 2], window: u16, data: &[u8]) -> Vec<u8> {
    let header = with(header(ports[0], ports[1], ACK), 14, &window.to_be_bytes());
    [&with(header, 4, numbers.map(u32::to_be_bytes).as_flattened())[..], data].concat()
}

fn summed(mut frame: Vec<u8>) -> Vec<u8> {
    let ip = Ip::parse(&frame).unwrap();
    checksum::fill(&mut frame, 14..34, 10);
    checksum::fill_transport(&mut frame, &ip, 16);
    frame
}

/// The server's data and the guest's acknowledgement, each as it is sent and as it is to arrive.
fn data() -> [Vec<u8>; 2] {
    [
        inward(SERVER, TCP, &segment([443, 21000], [10, 20], 9, b"data")),
        inward(STAND_IN, TCP, &segment([443, 5000], [1010, 2020], 1000, b"data")),
    ]
    .map(summed)
}

fn ack() -> [Vec<u8>; 2] {
    [
        outward(STAND_IN, TCP, &segment([5000, 443], [2020, 1014], 7, b"")),
        with(outward(SERVER, TCP, &segment([21000, 443], [20, 14], 14, b"")), 18, &[0, 0]),
    ]
    .map(summed)
}

impl Scene {
    fn order(&mut self, gate: &Frontend, order: Order) {
        gate.send(&ethernet(mac(gate.domid as u8), mac(1), ORDER, &order.to_bytes()), None);
        self.host.settle();
    }

    /// What the guest gets for a frame from the wire.
    fn got(&mut self, frame: Vec<u8>) -> Vec<Vec<u8>> {
        self.guest.offer(1);
        self.host.cable.arriving.push_back((frame, None));
        self.host.settle();
        frames(&mut self.guest)
    }

    /// What the wire gets for a frame from the guest.
    fn sent(&mut self, frame: Vec<u8>) -> Vec<Vec<u8>> {
        self.guest.send(&frame, None);
        self.host.settle();
        self.host.cable.sent.drain(..).map(|sent| sent.0).collect()
    }

    /// Whether anything passes inward and outward.
    fn passes(&mut self) -> [bool; 2] {
        let ([data, _], [ack, _]) = (data(), ack());
        [!self.got(data).is_empty(), !self.sent(ack).is_empty()]
    }
}

fn spliced() -> (Scene, Frontend) {
    let mut scene = Scene::new(RULES);
    let mut gate = scene.gate(GATE);
    scene.order(&gate, Order::Join(splice()));
    assert_eq!(scene.passes(), [true; 2]);
    assert_eq!(frames(&mut gate), [with(data()[0].clone(), 6, &mac(GATE))]);
    (scene, gate)
}

#[test]
fn a_splice_carries_the_servers_data_and_nothing_of_the_guests_but_acknowledgements() {
    let ((mut scene, mut gate), [data, arrived], [ack, passed]) = (spliced(), data(), ack());
    assert_eq!(scene.got(data.clone()), std::slice::from_ref(&arrived));
    assert_eq!(
        scene.got(with(data, 54, b"D")),
        [with(arrived, 54, b"D")],
        "its checksum stays wrong"
    );
    // It has a service class, an id, hops, an urgent pointer and padding.
    let marked = [15, 19, 22, 53].into_iter().fold(ack.clone(), |it, at| with(it, at, &[3]));
    assert_eq!(scene.sent([marked, vec![3; 6]].concat()), [[passed, vec![0; 6]].concat()]);
    assert!(frames(&mut gate).is_empty());

    for frame in [
        outward(STAND_IN, TCP, &segment([5000, 443], [2020, 1014], 7, b"GET")),
        outward(STAND_IN, TCP, &segment([5000, 443], [2021, 1014], 7, b"")),
        outward(STAND_IN, TCP, &segment([5001, 443], [2020, 1014], 7, b"")),
        with(ack, 47, &[ACK | 0x01]),
    ] {
        assert!(scene.sent(frame.clone()).is_empty());
        assert_eq!(frames(&mut gate), [with(frame, 0, &mac(GATE))]);
    }
    let strangers = inward("192.0.2.8", TCP, &segment([443, 21000], [10, 20], 9, b"data"));
    assert!(scene.got(strangers.clone()).is_empty());
    assert_eq!(frames(&mut gate), [strangers]);
}

#[test]
fn a_splice_ends_with_its_gate_its_rules_or_its_connection() {
    let ends: [fn(&mut Scene, &Frontend); 6] = [
        |scene, _| scene.host.switch.remove(id(GATE)),
        |scene, _| scene.host.switch.set_rings(id(GATE), None),
        |scene, _| scene.host.switch.set_rules(id(1), "tcp:other.test:443".parse().unwrap()),
        |scene, gate| scene.order(gate, Order::Part(21000)),
        |scene, _| _ = scene.got(with(data()[0].clone(), 47, &[ACK | 0x01])),
        |scene, gate| {
            for port in (22000..).take(MAX_SPLICES) {
                scene.order(gate, Order::Join(Splice { port, ..splice() }));
            }
        },
    ];
    for (index, end) in ends.into_iter().enumerate() {
        let (mut scene, gate) = spliced();
        end(&mut scene, &gate);
        assert_eq!(scene.passes(), [false; 2], "{index}");
    }
}

#[test]
fn a_gate_splices_only_its_own_ports_to_the_named_ones_for_its_own_guest() {
    let mut scene = Scene::new(RULES);
    let (mut gate, strangers) = (scene.gate(GATE), scene.gate(TENANT));
    scene.order(&strangers, Order::Join(splice()));
    assert_eq!(scene.passes(), [false; 2]);
    let ssh = Splice { server: "192.0.2.7:22".parse().unwrap(), ..splice() };
    for splice in [ssh, Splice { port: 5000, ..splice() }, Splice { window_shift: 40, ..splice() }]
    {
        scene.order(&gate, Order::Join(splice));
        assert_eq!(statuses(&mut gate), [ERROR], "{splice:?}");
    }
}
