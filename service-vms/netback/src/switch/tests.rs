use backend::Start;
use proptest::prelude::*;
use xen_io::ring::REQ_PROD;
use zerocopy::transmute;

use super::frontend::{Cable, Copies, EVENTS, Frontend, RingPage, STORES_LEFT};
use super::wiring::Wanted;
use super::*;
use crate::filter::Identity;
use crate::frame::samples::{ethernet, mac, tcp};
use crate::netif::{self, ERROR, Extra, Fault, NULL, OKAY, TxRequest};
use crate::offload::Abilities;
use crate::vif::Rings;

pub const LINUX: Abilities =
    Abilities { scatter_gather: true, checksum: [true; 2], segmentation: [true; 2] };
pub const BROADCAST: [u8; 6] = [0xff; 6];
pub const OUTSIDE: u8 = 99;
pub const TOOLSTACK: u8 = 40;
/// A guest of another Toolstack, which shares the NetBack.
pub const TENANT: u8 = 41;
pub const PAUSED: u8 = 42;

/// Guest `n` has domain id `n` and `mac(n)`.
pub struct Host {
    pub switch: Switch<RingPage>,
    pub copies: Copies,
    pub cable: Cable,
}

/// Domain 50 + `n` is the QemuVM of guest `n`.
pub struct Numbered;

impl Domains for Numbered {
    fn describe(&self, domid: u16) -> Client {
        let is = |number: u8| domid == u16::from(number);
        Client {
            is_qemu: domid > 50,
            is_paused: is(PAUSED),
            toolstack: is(TOOLSTACK).then(|| "toolstack".into()),
            owner: Some(is(TENANT).into()),
            is_trusted: !is(TENANT),
        }
    }

    fn are_one_machine(&self, a: u16, b: u16) -> bool {
        a.abs_diff(b) == 50
    }
}

pub fn id(domid: u8) -> DeviceId {
    DeviceId { domid: domid.into(), number: 0 }
}

pub fn wanted(number: u8, bridge: Option<&str>) -> Wanted<'_> {
    let identity = Identity { mac: mac(number), ..Identity::default() };
    Wanted { bridge, identity, ..Wanted::default() }
}

pub fn frame(from: u8, to: [u8; 6], size: usize) -> Vec<u8> {
    let payload: Vec<_> = (14..size).map(|byte| (byte % 251) as u8).collect();
    ethernet(mac(from), to, 0x88b5, &payload)
}

pub fn frames(guest: &mut Frontend) -> Vec<Vec<u8>> {
    guest.received().into_iter().map(|received| received.bytes).collect()
}

pub fn statuses(guest: &mut Frontend) -> Vec<i16> {
    guest.replies().iter().map(|reply| reply.status).collect()
}

impl Host {
    pub fn new() -> Self {
        let bridge = |name: &str, uplink, vlan| Bridge {
            name: name.into(),
            uplink,
            vlan,
            ..Bridge::default()
        };
        let bridges = vec![
            bridge("lan", true, None),
            bridge("vlan", true, Some(7)),
            bridge("dark", false, None),
        ];
        Self {
            switch: Switch::new(bridges, &[], 128),
            copies: Copies::default(),
            cable: Cable::default(),
        }
    }

    pub fn guest(
        &mut self,
        number: u8,
        bridge: &str,
        abilities: Abilities,
        pages: usize,
    ) -> Frontend {
        let mut guest = Frontend::new(number.into(), self.copies.grants.clone());
        guest.offer(pages);
        self.switch.add(id(number), wanted(number, Some(bridge)), &Numbered).unwrap();
        self.attach(&guest, abilities, Start::Fresh);
        guest
    }

    /// Connects a Linux guest with these settings, which has offered 20 pages.
    pub fn plug(&mut self, number: u8, vif: Wanted) -> Frontend {
        let mut guest = Frontend::new(number.into(), self.copies.grants.clone());
        guest.offer(20);
        self.switch.admit(id(number), &vif, &Numbered).unwrap();
        self.switch.add(id(number), vif, &Numbered).unwrap();
        self.attach(&guest, LINUX, Start::Fresh);
        guest
    }

    /// One column of a guest's counters.
    pub fn count(&self, number: u8, column: usize) -> u64 {
        let mut all = self.switch.counters.of(0);
        all.find(|(vif, _)| *vif == id(number)).unwrap().1[column]
    }

    pub fn attach(&mut self, guest: &Frontend, abilities: Abilities, start: Start) {
        let pages = vec![[guest.tx.clone(), guest.rx.clone()]];
        let rings = Rings::attach(guest.domid, pages, abilities, start).unwrap();
        self.switch.set_rings(DeviceId { domid: guest.domid, number: 0 }, Some(rings));
    }

    pub fn round(&mut self) -> Outcome {
        let Self { switch, copies, cable } = self;
        for domid in EVENTS.take() {
            switch.wake(copies.worker, DeviceId { domid, number: 0 });
        }
        let mut round = switch.begin_round(copies, cable);
        switch.forward_round(&mut round, &copies.run().unwrap(), copies, cable, &Numbered);
        switch.publish_round(round, &copies.run().unwrap())
    }

    pub fn settle(&mut self) {
        assert!((0..100).any(|_| !self.round().busy), "the switch never rests");
    }
}

#[test]
fn a_frame_goes_only_where_it_is_addressed() {
    let mut host = Host::new();
    let [mut one, mut two, mut three] = [1, 2, 3].map(|n| host.guest(n, "lan", LINUX, 20));
    let (local, out, all) =
        (frame(1, mac(2), 9000), frame(1, mac(OUTSIDE), 60), frame(1, BROADCAST, 60));
    let inward = frame(OUTSIDE, mac(3), 1514);
    [&local, &out, &all].iter().for_each(|frame| one.send(frame, None));
    host.cable.arriving.extend([(inward.clone(), None), (frame(OUTSIDE, mac(50), 60), None)]);
    host.settle();
    assert_eq!(statuses(&mut one), [OKAY; 5]);
    assert!(frames(&mut one).is_empty());
    assert_eq!(frames(&mut two), [local, all.clone()]);
    assert_eq!(frames(&mut three), [all.clone(), inward]);
    assert_eq!(host.cable.sent, [(out, None), (all, None)]);
}

#[test]
fn bridges_are_apart() {
    let mut host = Host::new();
    let mut guests =
        [(1, "lan"), (2, "vlan"), (3, "dark")].map(|(n, b)| host.guest(n, b, LINUX, 9));
    for (number, guest) in (1..).zip(&guests) {
        guest.send(&frame(number, BROADCAST, 60), None);
    }
    for (size, vlan) in [(61, None), (62, Some(7)), (63, Some(8))] {
        host.cable.arriving.push_back((frame(OUTSIDE, BROADCAST, size), vlan));
    }
    host.settle();
    let sizes =
        guests.each_mut().map(|guest| frames(guest).iter().map(Vec::len).collect::<Vec<_>>());
    assert_eq!(sizes, [vec![61], vec![62], vec![]]);
    assert_eq!(
        host.cable.sent,
        [(frame(1, BROADCAST, 60), None), (frame(2, BROADCAST, 60), Some(7))]
    );
}

#[test]
fn a_guests_mac_is_refused_from_other_guests_and_from_the_wire() {
    let mut host = Host::new();
    let [mut one, mut two, _three] = [1, 2, 3].map(|n| host.guest(n, "lan", LINUX, 9));
    one.send(&frame(3, BROADCAST, 60), None);
    host.cable.arriving.push_back((frame(3, BROADCAST, 60), None));
    host.settle();
    assert_eq!(statuses(&mut one), [ERROR]);
    assert!(frames(&mut two).is_empty() && host.cable.sent.is_empty());
}

#[test]
fn an_emulated_nic_has_its_guests_mac_until_the_guest_connects_its_own_vif() {
    let mut host = Host::new();
    let mut emulated = Frontend::new(51, host.copies.grants.clone());
    emulated.offer(9);
    host.switch.add(id(51), wanted(1, None), &Numbered).unwrap();
    host.attach(&emulated, LINUX, Start::Fresh);
    assert!(host.switch.add(id(52), wanted(1, None), &Numbered).is_err(), "another's QemuVM");
    let arrive = |host: &mut Host| {
        host.cable.arriving.push_back((frame(OUTSIDE, mac(1), 60), None));
        host.settle();
    };
    arrive(&mut host);
    let mut own = host.guest(1, "lan", LINUX, 9);
    arrive(&mut host);
    assert_eq!((frames(&mut emulated).len(), frames(&mut own).len()), (1, 1));
}

#[test]
fn a_vif_that_cannot_be_served_is_refused_with_the_reason() {
    let mut host = Host::new();
    let mut add = |n, wanted| host.switch.add(id(n), wanted, &Numbered).map_err(|e| e.to_string());
    assert_eq!(add(1, wanted(1, None)), Ok(()));
    assert_eq!(
        add(2, wanted(2, Some("wan"))).unwrap_err(),
        "there is no bridge wan; there is lan, vlan, dark"
    );
    assert!(add(2, wanted(1, Some("lan"))).unwrap_err().contains("in use on lan"));
    let identity = Identity { mac: BROADCAST, ..Identity::default() };
    assert!(add(2, Wanted { identity, ..Wanted::default() }).is_err());
    (2..=128).for_each(|number| add(number, wanted(number, None)).unwrap());
    assert!(add(129, wanted(129, None)).unwrap_err().contains("at most 128"));
}

#[test]
fn segmentation_is_passed_on_or_done_as_the_receiver_needs() {
    for abilities in [LINUX, Abilities::default()] {
        let mut host = Host::new();
        let (mut one, mut two) =
            (host.guest(1, "lan", LINUX, 0), host.guest(2, "lan", abilities, 9));
        one.send(&tcp("fe80::216:3eff:fe00:1", &[7; 5000]), Some(1400));
        host.settle();
        assert_eq!(statuses(&mut one), [OKAY, NULL, OKAY]);
        let got: Vec<_> =
            two.received().iter().map(|it| (it.bytes.len(), it.flags, it.extra)).collect();
        if abilities == LINUX {
            assert_eq!(got, [(5074, 3, Some(transmute!(Extra::segmentation(1400, true))))]);
        } else {
            assert_eq!(got, [1474, 1474, 1474, 874].map(|size| (size, 1, None)));
        }
    }
}

#[test]
fn frames_wait_for_a_slow_guest_in_order_and_within_a_limit() {
    let mut host = Host::new();
    let mut guest = host.guest(1, "lan", LINUX, 0);
    let sent: Vec<_> = (0..900).map(|number| frame(OUTSIDE, mac(1), 2000 + number)).collect();
    host.cable.arriving.extend(sent.iter().map(|frame| (frame.clone(), None)));
    host.settle();
    let mut got = Vec::new();
    for _ in 0..4 {
        guest.offer(256);
        host.settle();
        got.extend(frames(&mut guest));
    }
    assert!(sent.starts_with(&got));
    assert!((VIF_BACKLOG * 9 / 10..=VIF_BACKLOG).contains(&got.concat().len()));
}

#[test]
fn a_failed_copy_does_not_pass_on_what_was_in_the_buffer() {
    let mut host = Host::new();
    let (secret, mut thief) = (host.guest(1, "dark", LINUX, 0), host.guest(2, "lan", LINUX, 0));
    secret.send(&frame(1, BROADCAST, 200), None);
    host.settle();
    let grant = thief.grant(0, &frame(2, mac(OUTSIDE), 14));
    thief.request(TxRequest { grant, size: 200, flags: netif::MORE_DATA, ..Default::default() });
    thief.request(TxRequest { grant: 0xbad, size: 186, ..Default::default() });
    host.settle();
    assert_eq!(statuses(&mut thief), [ERROR; 2]);
    assert!(host.cable.sent.is_empty());
}

#[test]
fn a_fragment_that_runs_past_its_page_is_refused_before_any_copy() {
    let guest = Frontend::new(1, Default::default());
    guest.request(TxRequest { offset: 4037, size: 60, ..Default::default() });
    let ring = netif::TxRing::attach(guest.tx, Start::Fresh).unwrap();
    assert!(netif::Packet::peek(&ring).unwrap().unwrap().fragments.is_empty());
}

#[test]
fn a_frontend_that_breaks_its_ring_is_cut_off_alone() {
    let mut host = Host::new();
    let [endless, corrupt, mut good] = [1, 2, 3].map(|n| host.guest(n, "lan", LINUX, 9));
    endless.request(TxRequest { size: 60, flags: netif::MORE_DATA, ..Default::default() });
    corrupt.rx.0[REQ_PROD].set(1000);
    good.send(&frame(3, BROADCAST, 60), None);
    assert_eq!(
        host.round().failed,
        [(id(1), Fault::Endless), (id(2), Fault::Ring(backend::Broken))]
    );
    assert_eq!(statuses(&mut good), [OKAY]);
}

#[test]
fn a_rollback_at_any_store_answers_each_slot_once_and_splits_no_frame() {
    let sent = [frame(1, mac(2), 7000), frame(1, mac(2), 60), frame(1, mac(2), 4097)];
    for stores in 0.. {
        let mut host = Host::new();
        let [mut one, mut two] = [1, 2].map(|n| host.guest(n, "lan", LINUX, 20));
        sent.iter().for_each(|frame| one.send(frame, None));
        STORES_LEFT.set(stores);
        host.round();
        let was_complete = STORES_LEFT.replace(usize::MAX) > 0;
        let (mut replies, mut got) = (one.replies(), frames(&mut two));

        [&one, &two].iter().for_each(|guest| host.attach(guest, LINUX, Start::Live));
        host.settle();
        replies.extend(one.replies());
        got.extend(frames(&mut two));
        assert!(
            replies.iter().map(|reply| (reply.id, reply.status)).eq((0..6).map(|id| (id, OKAY)))
        );
        assert!(
            got == sent || got == [sent.clone(), sent.clone()].concat(),
            "after {stores} stores"
        );
        if was_complete {
            break;
        }
    }
}

proptest! {
    #[test]
    fn any_requests_are_all_answered_or_end_the_vif(
        requests in prop::collection::vec((7..10u32, 0..5000u16, 0..16u16, prop_oneof![0..99u16, any::<u16>()]), 0..256),
    ) {
        let mut host = Host::new();
        let mut guest = host.guest(1, "lan", LINUX, 0);
        guest.grant(0, &tcp("10.0.0.1", &[0; 4000]));
        for &(grant, offset, flags, size) in &requests {
            guest.request(TxRequest { grant, offset: offset.saturating_sub(2000), flags, id: 0, size });
        }
        let failed = (0..256).any(|_| !host.round().failed.is_empty());
        prop_assert!(failed || guest.replies().len() == requests.len());
    }
}

#[test]
fn while_draining_frames_are_delivered_and_none_are_taken() {
    let mut host = Host::new();
    let mut guest = host.guest(1, "lan", LINUX, 9);
    guest.send(&frame(1, mac(OUTSIDE), 60), None);
    host.cable.arriving.push_back((frame(OUTSIDE, mac(1), 60), None));
    host.switch.taking = false;
    host.settle();
    assert_eq!((frames(&mut guest).len(), host.cable.sent.len()), (1, 0));
    host.switch.taking = true;
    host.settle();
    assert_eq!(host.cable.sent.len(), 1);
}

#[test]
fn a_vif_beyond_the_limit_is_refused() {
    let mut host = Host::new();
    let mut add = |number| host.switch.add(id(number), wanted(number, None), &Numbered);
    (1..=128).for_each(|number| add(number).unwrap());
    assert_eq!(
        add(129).unwrap_err().to_string(),
        "this NetBack serves at most 128 vifs; give it more memory"
    );
}
