//! Guests with manifests, and their Gates.

mod splices;

use manifest::Sighting;

use super::frontend::Frontend;
use super::tests::{BROADCAST, Host, OUTSIDE, TENANT, frame, frames, id, wanted};
use super::wiring::Wanted;
use crate::frame::samples::{address, arp, bootp, discovery, ip, mac, octets, udp};
use crate::frame::{ICMPV6, TCP, UDP};

const OWN: [&str; 2] = ["10.0.0.1", "2001:db8::1"];
const GATE: u8 = 9;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// Guest 1 has the rules.
struct Scene {
    host: Host,
    guest: Frontend,
}

fn addressed(mut frame: Vec<u8>, macs: [u8; 2], to: &str) -> Vec<u8> {
    let (start, to) = (if address(to).is_ipv4() { 30 } else { 38 }, octets(to));
    frame[start..][..to.len()].copy_from_slice(&to);
    frame[..12].copy_from_slice(&[mac(macs[1]), mac(macs[0])].concat());
    frame
}

fn own(peer: &str) -> &'static str {
    OWN[usize::from(address(peer).is_ipv6())]
}

fn outward(peer: &str, protocol: u8, payload: &[u8]) -> Vec<u8> {
    addressed(ip(own(peer), protocol, payload), [1, OUTSIDE], peer)
}

fn inward(peer: &str, protocol: u8, payload: &[u8]) -> Vec<u8> {
    addressed(ip(peer, protocol, payload), [OUTSIDE, 1], own(peer))
}

/// It also does for UDP, which has its ports in the same place.
fn header(from: u16, to: u16, flags: u8) -> Vec<u8> {
    [&from.to_be_bytes()[..], &to.to_be_bytes(), &[0; 8], &[0x50, flags], &[0; 6]].concat()
}

fn with(mut frame: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    frame[at..][..bytes.len()].copy_from_slice(bytes);
    frame
}

impl Scene {
    fn new(rules: &str) -> Self {
        let mut host = Host::new();
        host.switch.has_recovered = true;
        let mut vif = Wanted { rules: Some(rules.parse().unwrap()), ..wanted(1, None) };
        vif.identity.addresses = OWN.map(address).into();
        let guest = host.plug(1, vif);
        Self { host, guest }
    }

    fn gate(&mut self, number: u8) -> Frontend {
        self.host.plug(number, Wanted { gate_for: Some(1), ..wanted(number, None) })
    }

    /// Whether it reaches the wire.
    fn sends(&mut self, frame: Vec<u8>) -> bool {
        self.guest.send(&frame, None);
        self.is_on_wire(&frame)
    }

    fn is_on_wire(&mut self, frame: &[u8]) -> bool {
        self.host.settle();
        std::mem::take(&mut self.host.cable.sent).iter().any(|sent| sent.0 == frame)
    }

    fn gets(&mut self, frame: Vec<u8>) -> bool {
        self.guest.offer(1);
        self.host.cable.arriving.push_back((frame.clone(), None));
        self.host.settle();
        frames(&mut self.guest).contains(&frame)
    }

    fn log(&mut self) -> (String, u64) {
        let ((mut tally, refusals), mut text) =
            (self.host.switch.take_sightings(id(1)), String::new());
        tally.append_to(&mut text);
        assert_eq!(Sighting::all_in(&text).count(), text.split_whitespace().count());
        (text, refusals)
    }
}

#[test]
fn a_connection_opens_only_in_its_rules_direction() {
    let mut scene = Scene::new("tcp:192.0.2.0/24:443 in:tcp:[2001:db8::]/32:22");
    let (server, client) = ("192.0.2.7", "2001:db8::7");
    assert!(scene.sends(outward(server, TCP, &header(5000, 443, SYN))));
    assert!(scene.gets(inward(server, TCP, &header(443, 5000, SYN | ACK))));
    assert!(!scene.gets(inward(server, TCP, &header(443, 22, SYN))));
    assert!(!scene.sends(outward(server, TCP, &header(5000, 444, ACK))));
    assert!(!scene.sends(outward("192.0.3.7", TCP, &header(5000, 443, SYN))));
    assert!(!scene.sends(outward(server, UDP, &header(5000, 443, 0))));

    assert!(scene.gets(inward(client, TCP, &header(5000, 22, SYN))));
    assert!(scene.sends(outward(client, TCP, &header(22, 5000, SYN | ACK))));
    for flags in [SYN, SYN | 0x04, SYN | 0x01, 0] {
        assert!(!scene.sends(outward(client, TCP, &header(22, 80, flags))));
    }
    let log = "1,refused,out,tcp,192.0.2.7,444 1,refused,out,tcp,192.0.3.7,443 \
        4,refused,out,tcp,2001:db8::7,80 1,refused,out,udp,192.0.2.7,443 \
        1,refused,in,tcp,192.0.2.7,22 1,allowed,out,tcp,192.0.2.7,443 1,allowed,in,tcp,2001:db8::7,22 ";
    assert_eq!(scene.log(), (log.into(), 7));
}

#[test]
fn a_verdict_on_a_connection_holds_for_no_other_frame_and_no_other_rules() {
    let mut scene = Scene::new("tcp:192.0.2.7:443");
    let mut neighbour = scene.host.plug(2, wanted(2, None));
    let sent = outward("192.0.2.7", TCP, &header(5000, 443, ACK));
    let answer = inward("192.0.2.7", TCP, &header(443, 5000, ACK));
    assert!(scene.sends(sent.clone()) && scene.gets(answer.clone()));
    for (at, bytes) in [(0, &mac(2)[..]), (0, &BROADCAST), (20, &[0x20]), (23, &[UDP]), (33, &[8])]
    {
        assert!(!scene.sends(with(sent.clone(), at, bytes)), "{at}");
    }
    assert!(frames(&mut neighbour).is_empty());
    assert!(!scene.gets(with(answer.clone(), 47, &[SYN])));
    scene.host.switch.set_rules(id(1), Default::default());
    assert!(!scene.sends(sent) && !scene.gets(answer));
}

#[test]
fn udp_and_ping_are_answered_only_when_asked() {
    let mut scene = Scene::new("udp:any:53 in:udp:any:123 icmp:any");
    let peer = "192.0.2.7";
    let answers = |scene: &mut Scene| {
        [
            scene.gets(inward(peer, UDP, &header(53, 5000, 0))),
            scene.sends(outward(peer, UDP, &header(123, 6000, 0))),
            scene.gets(inward(peer, 1, &[0; 8])),
        ]
    };
    assert_eq!(answers(&mut scene), [false; 3]);
    assert!(scene.sends(outward(peer, UDP, &header(5000, 53, 0))));
    assert!(scene.gets(inward(peer, UDP, &header(6000, 123, 0))));
    assert!(scene.sends(outward(peer, 1, &[8; 8])));
    assert_eq!(answers(&mut scene), [true; 3]);
    assert!(!scene.gets(inward(peer, UDP, &header(53, 5001, 0))));
    assert!(!scene.gets(inward(peer, 1, &[8; 8])));
    scene.host.switch.set_rules(id(1), Default::default());
    assert_eq!(answers(&mut scene), [false; 3]);
}

#[test]
fn an_allowed_address_carries_nothing_to_other_machines() {
    let mut scene = Scene::new("udp:192.0.2.7:9 tcp:192.0.2.7:9 udp:[2001:db8::7]:9");
    let mut neighbour = scene.host.plug(2, wanted(2, None));
    let allowed = outward("192.0.2.7", UDP, &header(9, 9, 0));
    let later_fragment = with(allowed.clone(), 20, &[0, 1]);
    let routed = [&[UDP, 0, 0, 0, 0, 0, 0, 0][..], &header(9, 9, 0)].concat();
    for frame in [
        with(allowed.clone(), 0, &BROADCAST),
        with(allowed.clone(), 0, &mac(2)),
        with(
            outward("192.0.2.7", UDP, &[&[0x83, 3, 4, 0][..], &header(9, 9, 0)].concat()),
            14,
            &[0x46],
        ),
        outward("2001:db8::7", 43, &routed),
        later_fragment.clone(),
        with(outward("192.0.2.7", TCP, &header(9, 9, ACK)), 20, &[0x20, 0]),
    ] {
        assert!(!scene.sends(frame.clone()), "{frame:?}");
    }
    assert!(frames(&mut neighbour).is_empty());
    assert_eq!(scene.log().1, 6);
    assert!(scene.sends(with(allowed, 20, &[0x20, 0])) && scene.sends(later_fragment));
}

#[test]
fn with_no_rules_a_guest_gets_an_address_and_sends_nothing_past_a_router() {
    let mut scene = Scene::new("");
    let request =
        |from, to| addressed(udp(from, [68, 67], &bootp(1, 1, "0.0.0.0", &[])), [1, OUTSIDE], to);
    let solicit = |to| outward(to, ICMPV6, &discovery(135, "2001:db8::7"));
    assert!(scene.sends(with(request("0.0.0.0", "255.255.255.255"), 0, &BROADCAST)));
    assert!(scene.sends(arp(1, OWN[0], "10.0.0.2")) && scene.sends(solicit("ff02::1:ff00:7")));
    assert!(scene.gets(addressed(udp("10.0.0.2", [67, 68], &[0; 20]), [OUTSIDE, 1], OWN[0])));
    for frame in
        [request(OWN[0], "192.0.2.7"), solicit("2001:db9::7"), outward("192.0.2.7", 1, &[3; 40])]
    {
        assert!(!scene.sends(frame));
    }
    assert!(!scene.gets(frame(OUTSIDE, BROADCAST, 60)));
    assert_eq!(scene.log(), (String::new(), 0));
    assert!(!scene.sends([arp(1, OWN[0], "10.0.0.2"), vec![0; 100]].concat()));
    assert_eq!(scene.log(), ("1,refused,out,ethernet,,0 ".into(), 1));
}

#[test]
fn queries_and_stand_ins_reach_the_guests_own_gate_or_nobody() {
    let mut scene = Scene::new("tcp:example.org:443 any:any");
    let sent = [
        outward("192.0.2.53", UDP, &header(5000, 53, 0)),
        outward("198.19.0.1", TCP, &header(5000, 443, SYN)),
    ];
    let mut strangers = scene.gate(TENANT);
    assert!(sent.iter().all(|frame| !scene.sends(frame.clone())));
    let mut gate = scene.gate(GATE);
    assert!(sent.iter().all(|frame| !scene.sends(frame.clone())));
    assert_eq!(frames(&mut gate), sent.clone().map(|frame| with(frame, 0, &mac(GATE))));
    scene.host.switch.remove(id(GATE));
    assert!(sent.iter().all(|frame| !scene.sends(frame.clone())));
    assert!(frames(&mut strangers).is_empty());
}

#[test]
fn a_gate_speaks_only_to_its_guest_and_for_it_on_the_named_ports() {
    let mut scene = Scene::new("tcp:example.org:443");
    let (mut gate, strangers) = (scene.gate(GATE), scene.gate(TENANT));
    let mut neighbour = scene.host.plug(2, wanted(2, None));
    let call = |from, to| outward("192.0.2.7", TCP, &header(from, to, SYN));
    let forged = with(call(21000, 443), 26, &octets("10.0.0.77"));
    for (sender, frame, passes) in [
        (&gate, call(21000, 443), true),
        (&gate, outward("192.0.2.53", UDP, &header(21000, 53, 0)), true),
        (&gate, call(21000, 22), false),
        (&gate, call(5000, 443), false),
        (&gate, forged, false),
        (&gate, with(call(21000, 443), 6, &mac(GATE)), false),
        (&gate, addressed(call(21000, 443), [GATE, 2], "10.0.0.2"), false),
        (&strangers, call(21000, 443), false),
        (&strangers, addressed(call(21000, 443), [TENANT, 1], OWN[0]), false),
    ] {
        sender.send(&frame, None);
        assert_eq!(scene.is_on_wire(&frame), passes, "{frame:?}");
    }
    assert!(frames(&mut neighbour).is_empty() && frames(&mut scene.guest).is_empty());

    let inside = with(inward("198.18.0.9", TCP, &header(443, 5000, ACK)), 6, &mac(GATE));
    gate.send(&inside, None);
    assert!(!scene.is_on_wire(&inside));
    assert_eq!(frames(&mut scene.guest), [inside]);
    let answer = inward("192.0.2.7", TCP, &header(443, 21000, SYN | ACK));
    assert!(!scene.gets(answer.clone()) && !scene.gets(with(answer.clone(), 0, &mac(GATE))));
    assert_eq!(frames(&mut gate), [answer]);
}

#[test]
fn a_recorded_vif_passes_only_what_its_recorder_gets() {
    let mut scene = Scene::new("");
    scene.host.switch.remove(id(1));
    let (rules, recorder) = (Some("udp:192.0.2.1:53".parse().unwrap()), Some(mac(7)));
    let mut vif = Wanted { rules, recorder, ..wanted(1, None) };
    vif.identity.addresses = OWN.map(address).into();
    scene.guest = scene.host.plug(1, vif);
    let [allowed, refused] = [53, 54].map(|port| outward("192.0.2.1", UDP, &header(9, port, 0)));
    let answer = inward("192.0.2.1", UDP, &header(53, 9, 0));
    assert!(!scene.sends(allowed.clone()), "with no recorder");

    let mut recorder = scene.host.plug(7, Wanted { recorder, ..wanted(7, None) });
    recorder.offer(8);
    assert!(scene.sends(allowed.clone()) && !scene.sends(refused.clone()));
    assert!(scene.gets(answer.clone()));
    for to in [mac(7), BROADCAST] {
        scene.gets(with(answer.clone(), 0, &to).split_at(14).0.to_vec());
    }
    assert_eq!(frames(&mut recorder), [allowed.clone(), refused, answer.clone()]);
    let own = arp(7, "10.0.0.7", "10.0.0.8");
    recorder.send(&own, None);
    assert!(!scene.is_on_wire(&own), "a recorder sends nothing");

    scene.host.switch.remove(id(7));
    assert!(!scene.sends(allowed) && !scene.gets(answer));
}
