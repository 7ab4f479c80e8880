//! Guests that try for addresses which are not theirs, on the whole switch and through restarts.

use std::collections::BTreeMap;

use vm_settings::{Address, Permit};

use super::frontend::Frontend;
use super::tests::{Host, LINUX, Numbered, OUTSIDE, PAUSED, TENANT, TOOLSTACK, frames, id, wanted};
use super::wiring::Wanted;
use super::*;
use crate::addresses::Verdict;
use crate::addresses::{HOLD, MAX_TAKEN};
use crate::frame::samples::*;
use crate::frame::{ICMPV6, Mac};
use crate::violation::Holder;
use crate::violation::Violation;

const SECOND: Duration = Duration::from_secs(1);
const API: &str = "10.0.0.15";
const GATEWAY: &str = "10.0.0.254";
const A: &str = "10.0.0.1";
const B: &str = "10.0.0.2";
const A6: &str = "2001:db8::1";

/// A bridge with guests, and the XenStore that outlives its NetBack.
struct Lan {
    host: Host,
    address: Option<Address>,
    guests: BTreeMap<u8, (Frontend, crate::filter::Identity)>,
    notes: BTreeMap<Option<DeviceId>, String>,
    log: Vec<Violation>,
}

impl Lan {
    fn new(guests: &[u8]) -> Self {
        let gateway = GATEWAY.parse().ok();
        Self::with(Some(Address { ip: API.parse().unwrap(), prefix: 24, gateway }), guests)
    }

    fn with(address: Option<Address>, numbers: &[u8]) -> Self {
        let (guests, notes, log) = Default::default();
        let mut lan = Self { host: Host::new(), address, guests, notes, log };
        lan.restart();
        numbers.iter().for_each(|number| lan.plug(*number, &[], &[]).unwrap());
        lan
    }

    fn plug(&mut self, number: u8, addresses: &[&str], permits: &[Permit]) -> Result<(), String> {
        let mut vif = wanted(number, None);
        vif.identity.addresses = addresses.iter().map(|text| address(text)).collect();
        vif.identity.permits = permits.into();
        let (identity, switch) = (vif.identity.clone(), &mut self.host.switch);
        let admitted = switch.admit(id(number), &vif, &Numbered);
        admitted
            .and_then(|()| switch.add(id(number), vif, &Numbered))
            .map_err(|e| e.to_string())?;
        let mut guest = Frontend::new(number.into(), self.host.copies.grants.clone());
        guest.offer(256);
        self.host.attach(&guest, LINUX, backend::Start::Fresh);
        self.guests.insert(number, (guest, identity));
        Ok(())
    }

    fn unplug(&mut self, number: u8) {
        self.host.switch.remove(id(number));
        self.guests.remove(&number);
        self.notes.remove(&Some(id(number)));
    }

    /// The newest vif is found first, so that nothing rests on the order.
    fn restart(&mut self) {
        let (toolstack, bridge, mac) =
            ("toolstack".into(), "lan".into(), "00:16:3e:00:00:28".into());
        let reservation = Reservation { toolstack, bridge, mac, address: self.address };
        let now = self.host.switch.now;
        let bridges = self.host.switch.bridges.values().cloned().collect();
        self.host.switch = Switch::new(bridges, &[reservation], 128);
        self.host.switch.now = now;
        let note = |id| self.notes.get(&id).map_or("", String::as_str);
        for (number, (guest, identity)) in self.guests.iter().rev() {
            let vif = Wanted {
                identity: identity.clone(),
                note: note(Some(id(*number))),
                ..Wanted::default()
            };
            self.host.switch.add(id(*number), vif, &Numbered).unwrap();
            self.host.attach(guest, LINUX, backend::Start::Live);
        }
        self.host.switch.addresses[0].recall(note(None), now);
        self.host.switch.has_recovered = true;
    }

    fn wait(&mut self, time: Duration) {
        self.host.switch.now += time;
        for _ in 0..3 {
            self.log.extend(self.host.round().violations.iter().map(|(_, violation)| *violation));
        }
        let (own, vifs) = self.host.switch.addresses[0].take_notes();
        self.notes.extend(own.map(|note| (None, note)));
        self.notes.extend(vifs.into_iter().map(|(id, note)| (Some(id), note)));
    }

    fn begin(&mut self, number: u8, mut frame: Vec<u8>) -> Vec<u8> {
        frame[6..12].copy_from_slice(&mac(number));
        self.host.cable.sent.clear();
        self.guests[&number].0.send(&frame, None);
        self.wait(Duration::ZERO);
        frame
    }

    fn has_left(&self, frame: &[u8]) -> bool {
        self.host.cable.sent.iter().any(|(sent, _)| sent == frame)
    }

    /// Whether a broadcast from that guest gets out, if nobody objects.
    fn sends(&mut self, number: u8, mut frame: Vec<u8>) -> bool {
        frame[..6].fill(0xff);
        let frame = self.begin(number, frame);
        self.wait(HOLD);
        self.has_left(&frame)
    }

    /// Tries an address in every way, and finds that all or none of them work.
    fn can_use(&mut self, number: u8, source: &str) -> bool {
        let claims = if address(source).is_ipv4() {
            vec![arp(number, source, GATEWAY)]
        } else {
            let own = format!("fe80::216:3eff:fe00:{number:x}");
            vec![
                ip(&own, ICMPV6, &discovery(136, source)),
                ip(source, ICMPV6, &discovery(135, "::9")),
            ]
        };
        let works = self.sends(number, tcp(source, b""));
        claims.into_iter().for_each(|claim| assert_eq!(self.sends(number, claim), works));
        works
    }

    fn arrive(&mut self, mut frame: Vec<u8>, to: Mac) {
        frame[..12].copy_from_slice(&[to, mac(OUTSIDE)].concat());
        self.host.cable.arriving.push_back((frame, None));
        self.wait(Duration::ZERO);
    }

    fn lease(&mut self, number: u8, address: &str) {
        let options = [53, 1, 5, 51, 4, 0, 0, 0, 100, 3, 4, 10, 0, 0, 253];
        self.arrive(udp(address, [67, 68], &bootp(2, number, address, &options)), mac(number));
    }

    /// Answers the probe for `source` that the guest must have had.
    fn answer(&mut self, number: u8, source: &str) {
        let received = frames(&mut self.guests.get_mut(&number).unwrap().0);
        assert!(received.contains(&neighbour::probe(SWITCH, address(source))));
        let mut reply = arp(number, source, "0.0.0.0");
        reply[..6].copy_from_slice(&SWITCH);
        self.begin(number, reply);
    }

    fn has_logged(&self, source: &str, holder: Holder) -> bool {
        self.log.contains(&Violation::Held(address(source), holder))
    }
}

#[test]
fn no_guest_takes_the_address_of_a_toolstack_or_its_gateway() {
    let mut lan = Lan::new(&[1]);
    assert!(!lan.can_use(1, API) && lan.has_logged(API, Holder::Toolstack));
    assert!(!lan.can_use(1, GATEWAY) && lan.has_logged(GATEWAY, Holder::Gateway));
    assert!(lan.can_use(1, A));
    assert!(lan.plug(2, &[API], &Permit::ALL).unwrap_err().contains("of a Toolstack"));
    assert!(lan.plug(2, &[GATEWAY], &[]).unwrap_err().contains("permit=router"));

    lan.arrive(arp(OUTSIDE, GATEWAY, A), mac(1));
    lan.restart();
    assert!(lan.plug(OUTSIDE, &[], &[]).unwrap_err().contains("MAC address is a gateway's"));
    let stolen = lan.host.switch.add(id(2), wanted(TOOLSTACK, None), &Numbered);
    assert!(stolen.unwrap_err().to_string().contains("MAC address is a Toolstack's"));
    lan.plug(TOOLSTACK, &[], &[]).unwrap();
    assert!(lan.can_use(TOOLSTACK, API));
}

#[test]
fn a_guest_that_asks_just_before_each_restart_gets_its_address_unless_the_wire_has_it() {
    for is_free in [true, false] {
        let mut lan = Lan::new(&[1]);
        let first = lan.begin(1, arp(1, A, GATEWAY));
        assert!(!lan.has_left(&first));
        lan.restart();
        lan.wait(Duration::ZERO);
        if !is_free {
            lan.arrive(arp(OUTSIDE, A, A), mac(1));
        }
        lan.wait(HOLD);
        let second = lan.begin(1, arp(1, A, GATEWAY));
        assert_eq!(lan.has_left(&second), is_free);
    }
}

#[test]
fn an_address_stays_with_its_first_user_through_a_restart_and_goes_with_the_vif() {
    for source in [A, A6] {
        let mut lan = Lan::new(&[1, 2, 3]);
        assert!(lan.can_use(2, source));
        for _ in 0..2 {
            assert!(!lan.can_use(1, source) && !lan.can_use(3, source));
            lan.restart();
        }
        assert!(lan.has_logged(source, Holder::Guest) && lan.can_use(2, source));
        assert!(
            !lan.can_use(1, "fe80::216:3eff:fe00:2")
                && !lan.can_use(1, "2001:db8::216:3eff:fe00:2")
        );
        lan.unplug(2);
        assert!(lan.can_use(3, source));
    }
}

#[test]
fn a_guest_that_reboots_gets_its_address_back() {
    for source in [A, A6] {
        let mut lan = Lan::new(&[1, 2]);
        assert!(lan.can_use(2, source));
        lan.unplug(2);
        assert!(lan.can_use(1, source));
        lan.restart();
        lan.plug(2, &[], &[]).unwrap();
        lan.begin(2, tcp(source, b""));
        assert!(!lan.can_use(1, source) && lan.can_use(2, source));
    }
}

#[test]
fn no_new_address_settles_before_the_notes_are_read() {
    let mut lan = Lan::new(&[1]);
    lan.host.switch.has_recovered = false;
    assert!(!lan.can_use(1, A));
    let vif = Wanted { note: "1 10.0.0.1", ..wanted(2, None) };
    lan.host.switch.add(id(2), vif, &Numbered).unwrap();
    lan.host.switch.has_recovered = true;
    assert!(!lan.can_use(1, A) && lan.has_logged(A, Holder::Guest));
}

#[test]
fn a_guest_that_has_never_spoken_keeps_its_address() {
    let mut lan = Lan::new(&[1, 2]);
    let theft = lan.begin(2, arp(2, A, GATEWAY));
    lan.answer(1, A);
    lan.wait(HOLD);
    assert!(!lan.has_left(&theft) && !lan.can_use(2, A) && lan.can_use(1, A));

    // Answering for everything gains nothing once a guest has an address.
    let honest = lan.begin(2, arp(2, B, GATEWAY));
    lan.guests[&1].0.send(&arp(1, B, "0.0.0.0"), None);
    lan.wait(HOLD);
    assert!(lan.has_left(&honest) && !lan.can_use(1, B));
}

#[test]
fn a_machine_on_the_wire_keeps_its_address_while_it_answers() {
    let defences = [(A, arp(OUTSIDE, A, "0.0.0.0")), (A6, ip(A6, ICMPV6, &discovery(136, A6)))];
    for (source, defence) in defences {
        let mut lan = Lan::new(&[1]);
        let probe = neighbour::probe(mac(1), address(source));
        for attempt in 0..6 {
            let theft = lan.begin(1, [&[0xff; 6], &tcp(source, b"")[6..]].concat());
            assert!(attempt > 0 || lan.has_left(&probe));
            lan.arrive(defence.clone(), mac(1));
            lan.wait(SECOND);
            assert!(!lan.has_left(&theft));
        }
        assert!(lan.has_logged(source, Holder::Wire));
        assert!((0..12).any(|_| lan.sends(1, tcp(source, b""))));
    }
}

#[test]
fn an_answer_counts_that_came_while_netback_stood_still() {
    let mut lan = Lan::new(&[1]);
    let theft = lan.begin(1, arp(1, A, B));
    lan.host.switch.now += SECOND;
    lan.arrive(arp(OUTSIDE, A, "0.0.0.0"), mac(1));
    assert!(!lan.has_left(&theft));
}

#[test]
fn a_machine_that_missed_the_probe_is_asked_again_and_a_proxy_takes_nothing() {
    let mut lan = Lan::new(&[1]);
    assert!(lan.can_use(1, A));
    lan.arrive(arp(OUTSIDE, A, B), mac(2));
    assert!(lan.can_use(1, A));
    lan.wait(10 * SECOND);
    assert!(lan.sends(1, arp(1, A, B)) && lan.has_left(&neighbour::probe(mac(1), address(A))));
    lan.arrive(arp(OUTSIDE, A, "0.0.0.0"), mac(1));
    assert!(!lan.can_use(1, A));
}

#[test]
fn an_address_that_is_given_beats_one_that_was_taken() {
    let mut lan = Lan::new(&[1, 2]);
    assert!([A, B, A6].iter().all(|source| lan.can_use(1, source)));
    assert!(lan.plug(TENANT, &[A], &[]).unwrap_err().contains("of another guest"));
    lan.plug(3, &[A], &[]).unwrap();
    lan.lease(2, B);
    let association = [&[7, 0, 0, 0, 0, 3, 0, 40][..], &[0; 12], &[0, 5, 0, 24]].concat();
    let reply = [&association[..], &octets(A6), &[0, 0, 0, 100, 0, 0, 0, 100]].concat();
    lan.arrive(udp("fe80::2", [547, 546], &reply), mac(2));
    for _ in 0..2 {
        assert!([A, B, A6, "10.0.0.253"].iter().all(|source| !lan.can_use(1, source)));
        assert!(lan.can_use(3, A) && lan.can_use(2, B) && lan.can_use(2, A6));
        lan.restart();
    }

    // The first to be given it keeps it, until its lease ends.
    assert!(lan.plug(4, &[A], &[]).is_err() && lan.plug(4, &[B], &[]).is_err());
    lan.lease(1, B);
    assert!(!lan.can_use(1, B));
    lan.wait(100 * SECOND);
    lan.lease(1, B);
    assert!(lan.can_use(1, B) && !lan.can_use(2, B));
}

#[test]
fn a_lease_that_is_routed_to_a_guest_from_afar_grants_nothing() {
    let mut lan = Lan::new(&[1, 2]);
    assert!(lan.can_use(1, A) && lan.can_use(2, B));
    let options = [53, 1, 5, 51, 4, 0, 0, 0, 100];
    lan.arrive(udp(B, [67, 68], &bootp(2, 2, A, &options)), mac(2));
    assert!(!lan.can_use(2, A));
    lan.lease(2, B);
    assert!(lan.can_use(1, "10.0.0.253"), "it has named a gateway");
}

#[test]
fn a_toolstacks_lease_beats_all_and_outlives_its_vif() {
    let mut lan = Lan::with(None, &[1, TOOLSTACK]);
    lan.plug(2, &[API], &[]).unwrap();
    lan.lease(TOOLSTACK, API);
    lan.unplug(TOOLSTACK);
    lan.restart();
    lan.lease(1, API);
    assert!(!lan.can_use(1, API) && !lan.can_use(2, API) && !lan.can_use(1, "10.0.0.253"));
    lan.plug(TOOLSTACK, &[], &[]).unwrap();
    assert!(lan.can_use(TOOLSTACK, API));
    lan.lease(TOOLSTACK, A);
    assert!(lan.can_use(2, API) && !lan.can_use(1, A));
}

#[test]
fn an_address_moves_only_when_a_running_guest_has_stopped_answering_for_it() {
    let mut lan = Lan::new(&[1, 2, PAUSED]);
    assert!(lan.can_use(1, A) && lan.can_use(PAUSED, B));
    let tries = |lan: &mut Lan, source| {
        lan.wait(SECOND);
        lan.sends(2, tcp(source, b""))
    };
    for _ in 0..12 {
        assert!(!tries(&mut lan, A) && !tries(&mut lan, B));
        lan.answer(1, A);
    }
    assert_eq!((0..12).position(|_| tries(&mut lan, A)), Some(8));
    lan.restart();
    assert!(!lan.can_use(1, A));
}

#[test]
fn a_guest_takes_only_so_many_addresses_and_cannot_flood_the_log() {
    let mut lan = Lan::new(&[1, 2]);
    let numbered = |last| format!("10.0.1.{last}");
    for last in 1..=100 {
        lan.begin(1, tcp(&numbered(last), b""));
    }
    assert_eq!(lan.log.len(), 8);
    assert_eq!(lan.log[0], Violation::TooMany(address(&numbered(MAX_TAKEN + 1))));
    assert!(!lan.can_use(1, API) && lan.has_logged(API, Holder::Toolstack));
    assert!(lan.can_use(2, &numbered(MAX_TAKEN + 1)) && lan.can_use(1, A6));
    // It answers for none of the old ones, so they make room.
    assert!((0..12).any(|_| lan.sends(1, tcp(A, b""))));
}

#[test]
fn a_neighbour_cannot_spoil_duplicate_address_detection() {
    let mut lan = Lan::new(&[1, 2]);
    let probe = ip("::", ICMPV6, &discovery(135, A6));
    assert!(lan.sends(2, probe.clone()));
    assert!(!lan.sends(1, probe.clone()) && !lan.can_use(1, A6));
    let received = frames(&mut lan.guests.get_mut(&2).unwrap().0);
    assert!(received.is_empty(), "{received:x?}");
    lan.wait(3 * SECOND);
    assert!(lan.sends(1, probe), "the holder gets no chance to answer");
}

#[test]
fn permits_let_a_guest_do_its_job_and_no_more() {
    let mut lan = Lan::new(&[1]);
    lan.plug(2, &[], &[Permit::Router, Permit::DhcpServer]).unwrap();
    assert!(lan.can_use(1, A) && lan.can_use(2, GATEWAY));
    assert!((1..50).all(|last| lan.sends(2, tcp(&format!("192.0.2.{last}"), b""))));
    assert!(!lan.sends(2, arp(2, API, A)) && !lan.sends(2, arp(2, A, B)));

    [3, 4].into_iter().for_each(|number| lan.plug(number, &[], &[Permit::Failover]).unwrap());
    assert!(lan.can_use(3, B) && lan.can_use(4, B) && lan.can_use(3, B));
    assert!(!lan.can_use(1, B) && !lan.can_use(3, A));

    let ack = bootp(2, 4, A, &[53, 1, 5, 51, 4, 0, 0, 0, 100]);
    assert!(lan.sends(2, udp(GATEWAY, [67, 68], &ack)));
    assert!(lan.can_use(4, A) && !lan.can_use(1, A));

    assert!(lan.plug(TENANT, &[], &[Permit::Router]).unwrap_err().contains("tenant_permits=yes"));
    lan.host.switch.bridges.get_mut(&0).unwrap().tenant_permits = true;
    lan.plug(TENANT, &[], &[Permit::Router]).unwrap();
}

#[test]
fn a_guests_vifs_and_its_qemuvm_share_its_addresses() {
    let mut lan = Lan::new(&[1, 2]);
    assert!(lan.can_use(1, A));
    lan.host.switch.add(id(51), wanted(1, None), &Numbered).unwrap();
    lan.host.switch.remove(id(51));
    assert!(!lan.can_use(2, A));
    let second = DeviceId { number: 1, ..id(1) };
    lan.host.switch.add(second, wanted(7, None), &Numbered).unwrap();
    let (used, now) = (crate::filter::Use::Claim(address(A)), lan.host.switch.now);
    assert_eq!(lan.host.switch.addresses[0].judge(mac(7), used, now), Ok(Verdict::Wait));
    assert!(lan.can_use(1, A));
}

#[test]
fn arp_requests_and_dhcp_reach_only_the_guests_that_they_concern() {
    const LISTED: u8 = 1;
    const TOOK: u8 = 2;
    const SILENT: u8 = 3;
    const ROUTER: u8 = 4;
    let mut lan = Lan::new(&[TOOK, SILENT]);
    lan.plug(LISTED, &[A], &[]).unwrap();
    lan.plug(ROUTER, &[], &[Permit::Router]).unwrap();
    assert!(lan.can_use(TOOK, B));
    let request = |sender, target| {
        let mut request = arp(OUTSIDE, sender, target);
        request[21] = 1;
        request
    };
    let all = [LISTED, TOOK, SILENT, ROUTER];
    for (broadcast, audience) in [
        (request(GATEWAY, A), &[LISTED, ROUTER][..]),
        (request(GATEWAY, B), &[TOOK, SILENT, ROUTER]),
        (request(GATEWAY, "10.0.0.77"), &[TOOK, SILENT, ROUTER]),
        (request("10.0.0.77", GATEWAY), &[ROUTER]),
        (request(GATEWAY, GATEWAY), &all),
        (arp(OUTSIDE, GATEWAY, A), &all),
        (udp("0.0.0.0", [68, 67], &bootp(1, OUTSIDE, "0.0.0.0", &[])), &[ROUTER]),
        (udp(GATEWAY, [67, 68], &bootp(2, SILENT, "10.0.0.9", &[53, 1, 2])), &[SILENT, ROUTER]),
        (udp(GATEWAY, [9, 9], b""), &all),
    ] {
        lan.guests.values_mut().for_each(|(guest, _)| _ = guest.received());
        lan.arrive(broadcast.clone(), [0xff; 6]);
        let guests = lan.guests.iter_mut();
        let reached =
            guests.filter_map(|(number, (guest, _))| guest.received().first().map(|_| *number));
        assert_eq!(Vec::from_iter(reached), audience, "{broadcast:x?}");
    }
}
