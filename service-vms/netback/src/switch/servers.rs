//! MTUs, bridges that come and go, and what the wire is told after a failover.

use vm_settings::Permit;
use vm_settings::network::Bridges;

use super::tests::*;
use super::wiring::Wanted;
use crate::checksum::{fold, pseudo_header_sum, sum};
use crate::counts::{RECEIVED_DROPS, SENT_DROPS};
use crate::frame::samples::{address, mac, tcp};
use crate::frame::{Ip, be16};
use crate::neighbour::Arp;
use crate::violation::Violation;

/// Returns the names of those that are refused.
fn order(host: &mut Host, words: &str) -> Vec<String> {
    let refused = host.switch.rebuild(&words.parse::<Bridges>().unwrap().0).refused;
    refused.into_iter().map(|(name, _)| name).collect()
}

fn sent(host: &Host) -> Vec<(usize, Option<u16>)> {
    host.cable.sent.iter().map(|(frame, vlan)| (frame.len(), *vlan)).collect()
}

#[test]
fn a_frame_reaches_the_wire_only_within_the_mtu_of_its_bridge_and_of_its_vif() {
    let mut host = Host::new();
    order(&mut host, "jumbo,v9,m9000,a");
    let with_mtu = |number, mtu| Wanted { mtu: Some(mtu), ..wanted(number, Some("jumbo")) };
    let (plain, jumbo) = (host.plug(1, wanted(1, None)), host.plug(2, with_mtu(2, 9000)));
    let mut small = host.plug(3, with_mtu(3, 1400));
    for (number, guest, mtu) in [(1, &plain, 1500), (2, &jumbo, 9000), (3, &small, 1400)] {
        [14, 15].iter().for_each(|more| guest.send(&frame(number, mac(OUTSIDE), mtu + more), None));
    }
    [1414, 1415].iter().for_each(|size| jumbo.send(&frame(2, mac(3), *size), None));
    let log = host.round().violations;
    assert_eq!(sent(&host), [(1514, None), (9014, Some(9)), (1414, Some(9))]);
    assert_eq!(
        log,
        [(1, 1500), (2, 9000), (3, 1400)].map(|(n, mtu)| (id(n), Violation::TooLong(mtu)))
    );
    assert_eq!((frames(&mut small).len(), host.count(3, RECEIVED_DROPS)), (1, 1));

    // What counts is the size of the segments.
    let stream = tcp("fe80::216:3eff:fe00:1", &[7; 20_000]);
    [1440, 1441].iter().for_each(|size| plain.send(&stream, Some(*size)));
    host.settle();
    assert_eq!((&sent(&host)[3..], host.count(1, SENT_DROPS)), (&[(20_074, None)][..], 2));

    let refusal = host.switch.admit(id(4), &with_mtu(4, 9001), &Numbered).unwrap_err();
    assert!(refusal.to_string().starts_with("jumbo has an MTU of 9000"));
}

#[test]
fn a_bridge_exists_only_for_the_toolstacks_that_it_was_given_to() {
    let mut host = Host::new();
    order(&mut host, "ours,v20,t0,a theirs,v21,t1,a");
    let mut add = |number, bridge| {
        let added = host.switch.add(id(number), wanted(number, Some(bridge)), &Numbered);
        added.map_err(|error| error.to_string())
    };
    let refusal = "there is no bridge ours; there is lan, vlan, dark, theirs";
    assert_eq!(add(TENANT, "ours"), Err(refusal.into()));
    assert!(add(1, "theirs").is_err());
    assert_eq!((add(TENANT, "theirs"), add(1, "ours")), (Ok(()), Ok(())));
}

#[test]
fn a_bridge_is_added_and_removed_while_the_others_go_on() {
    let mut host = Host::new();
    let refused = order(&mut host, "lan,l,a twin,v7,a bare,a declared,l new,v20,a kept,v21,a");
    assert_eq!(refused, ["lan", "twin", "bare", "declared"]);
    let mut guests = [(1, "new"), (2, "kept")].map(|(n, name)| host.plug(n, wanted(n, Some(name))));

    assert!(order(&mut host, "kept,v21,a new,v20,c").is_empty());
    assert!(host.switch.admit(id(3), &wanted(3, Some("new")), &Numbered).is_err());
    assert_eq!(host.switch.vifs_on("new"), 1);

    // The same name on another VLAN is another bridge, and inherits no vif.
    let rebuilt = host.switch.rebuild(&"kept,v21,a new,v22,a".parse::<Bridges>().unwrap().0);
    assert_eq!((rebuilt.removed, rebuilt.evicted), (vec!["new".into()], vec![id(1)]));
    for (number, guest) in (1..).zip(&guests) {
        guest.send(&frame(number, BROADCAST, 60), None);
    }
    host.cable
        .arriving
        .extend([20, 21, 22].map(|vlan| (frame(OUTSIDE, BROADCAST, 60), Some(vlan))));
    host.settle();
    assert_eq!(sent(&host), [(60, Some(21))]);
    assert_eq!(guests.each_mut().map(|guest| frames(guest).len()), [0, 1]);

    let many = Vec::from_iter((0..62).map(|number| format!("b{number},l,a"))).join(" ");
    assert_eq!(order(&mut host, &many), ["b61"]);
}

#[test]
fn a_failover_announces_each_station_on_its_vlan_and_asks_it_for_its_groups() {
    let mut host = Host::new();
    let mut plug = |number, bridge, addresses: &[&str], permits: &[Permit]| {
        let mut vif = wanted(number, Some(bridge));
        vif.identity.addresses = addresses.iter().map(|text| address(text)).collect();
        vif.identity.permits = permits.into();
        host.plug(number, vif)
    };
    let mut server = plug(1, "vlan", &["10.0.0.1", "2001:db8::1"], &[]);
    plug(2, "lan", &["10.0.0.2"], &[Permit::Failover]);
    plug(3, "dark", &["10.0.0.3"], &[]);
    (4..40).for_each(|number| drop(plug(number, "lan", &[], &[])));

    host.switch.announce();
    let mut outcome = host.round();
    while !outcome.has_announced {
        host.switch.now += outcome.again_in.unwrap();
        outcome = host.round();
    }
    let from = |number| {
        let own = host.cable.sent.iter().filter(move |(frame, _)| frame[6..12] == mac(number));
        Vec::from_iter(own.map(|(frame, vlan)| (be16(frame, 12).unwrap(), *vlan)))
    };
    assert_eq!(from(1), [0x8035, 0x0806, 0x86dd].map(|kind| (kind, Some(7))).repeat(3));
    assert!([2, 4, 39].iter().all(|number| from(*number) == [(0x8035, None); 3]));
    assert!(from(3).is_empty());

    let tagged = Vec::from_iter(host.cable.sent.drain(..).filter(|(_, vlan)| vlan.is_some()));
    let arp = Arp::parse(&tagged[1].0).unwrap();
    assert_eq!([arp.sender, arp.target].map(|it| it.octets()), [[10, 0, 0, 1]; 2]);
    host.settle();
    let [igmp, mld] = <[_; 2]>::try_from(frames(&mut server)).unwrap();
    assert_eq!([&igmp[14..38], &igmp[38..50]].map(|part| fold(sum(part))), [0xffff; 2]);
    for frame in [&tagged[2].0, &mld] {
        let ip = Ip::parse(frame).unwrap();
        assert_eq!(fold(pseudo_header_sum(&ip) + sum(ip.payload(frame))), 0xffff);
    }
}
