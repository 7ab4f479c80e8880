//! A server's network: a bond, VLANs that are added while the host runs, jumbo frames and IPv6.

use std::net::Ipv6Addr;

use manual::Runner;
use system_harness::{GATEWAY, Guest, Value, WebServer, wait_for, wait_until};

use crate::HOST;
use crate::cable::{Cable, Frame, parse_mac};
use crate::monitoring::metric;
use crate::restarts::{Download, guest_on};

const ARP: u16 = 0x0806;
const RARP: u16 = 0x8035;
const IPV6: u16 = 0x86dd;
const TCP: u8 = 6;
const ICMPV6: u8 = 58;
/// The size of IPv6's header.
const HEADER: usize = 40;

const PEER: ([u8; 6], Ipv6Addr) = ([2, 0, 0, 0, 0, 1], Ipv6Addr::new(0xfd20, 0, 0, 0, 0, 0, 0, 1));
const GUEST: ([u8; 6], Ipv6Addr) = ([2, 0, 0, 0, 0, 2], Ipv6Addr::new(0xfd20, 0, 0, 0, 0, 0, 0, 2));

fn xoar(line: &str) -> system_harness::Output {
    HOST.xoar(&Vec::from_iter(line.split(' ')))
}

/// Whether each port of the bond has a link, and the one that is active.
fn bond() -> ([bool; 2], usize) {
    let ports = &HOST.json(&["uplinks"])[0]["ports"];
    ([0, 1].map(|port| ports[port]["link"] == true), usize::from(ports[1]["active"] == true))
}

#[test]
fn a_download_survives_the_loss_of_each_link_of_a_bond() {
    let mut download = Download::served_by("xenbr0", WebServer::gentle);
    let (guest, address) = (&mut download.guest, GUEST.1);
    guest
        .run(&format!(
            "echo 0 >/proc/sys/net/ipv6/conf/$dev/accept_dad; ip address add {address}/64 dev $dev"
        ))
        .ok();
    wait_until("NetBack to know the address", || {
        guest.run(&format!("ping -c 1 -W 1 {}; true", PEER.1)).ok();
        xoar("store").ok().contains(&format!(" {address}"))
    });
    let mac = parse_mac(&guest.run("cat $nic/address").ok());
    let (own, spare) = (guest.address().octets(), Cable::listen("netback", 1));
    download.advances();
    assert_eq!(bond(), ([true, true], 0));
    // The hub gives every frame to both ports, and the guest gets it once.
    let pinged = download.guest.run(&format!("ping -c 2 -i 0.2 {GATEWAY}")).ok();
    assert!(!pinged.contains("DUP"), "{pinged}");

    xoar("lab link down --port 0").ok();
    download.advances();
    let announces = |frame: &Frame, address: [u8; 4]| {
        frame.kind == ARP && frame.payload[14..18] == address && frame.payload[24..28] == address
    };
    spare.wait_for("the guest's MAC", |it| it.kind == RARP && it.source == mac);
    spare.wait_for("the guest's address", |it| announces(it, own) && it.source == mac);
    spare.wait_for("the Toolstack's address", |it| announces(it, [10, 0, 2, 15]));
    let is_ipv6 = |it: &Frame| it.kind == IPV6 && it.source == mac;
    let advertisement = spare.wait_for("its IPv6 address", |it| {
        is_ipv6(it)
            && it.payload[HEADER] == 136
            && it.payload[HEADER + 8..][..16] == address.octets()
    });
    assert_eq!(checksum(&advertisement.payload), 0);
    spare.wait_for("its multicast groups", |it| is_ipv6(it) && it.payload[HEADER + 8] == 143);
    drop(spare);
    wait_until("the failover to show", || bond() == ([false, true], 1));

    xoar("service restart netback").ok();
    download.advances();
    assert_eq!(bond(), ([false, true], 1));
    assert_eq!(metric(r#"xoar_uplink_link_up{backend="netback",port="0"}"#), 0.0);

    xoar("lab link up --port 0").ok();
    wait_until("the link to be back", || bond() == ([true, true], 1));
    xoar("lab link down --port 1").ok();
    download.advances();
    wait_until("the second failover", || bond() == ([true, false], 0));
    xoar("lab link up --port 1").ok();
    let told = wait_for("the events", || {
        let past = xoar("--json events --past").ok();
        let events = past.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let own = events.filter(|event| event["subject"] == "netback");
        let told =
            own.map(|event| format!("{} {}", event["kind"], event["detail"]).replace('"', ""));
        Some(Vec::from_iter(told)).filter(|told| told.len() >= 6)
    });
    let expected =
        ["link_down 0", "failover 1", "link_up 0", "link_down 1", "failover 0", "link_up 1"];
    assert_eq!(told, expected);
    assert_eq!(metric(r#"xoar_uplink_failovers_total{backend="netback"}"#), 2.0);
    download.guest.run(&format!("ip address del {address}/64 dev $dev")).ok();
    download.finish();
}

/// The checksum of what an IPv6 packet carries, which is 0 if the one in it is right.
fn checksum(packet: &[u8]) -> u16 {
    let pseudo_header = [&packet[8..HEADER], &packet[4..6], &[0, packet[6]]].concat();
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum: u32 = pseudo_header.chunks(2).chain(packet[HEADER..].chunks(2)).map(word).sum();
    let sum = (sum >> 16) + (sum & 0xffff);
    !((sum >> 16) + sum) as u16
}

/// Sends the guest a packet from the peer.
fn send(cable: &mut Cable, vlan: Option<u16>, protocol: u8, message: &[u8]) {
    let [high, low] = (message.len() as u16).to_be_bytes();
    let header = [0x60, 0, 0, 0, high, low, protocol, 255];
    let mut payload = [&header[..], &PEER.1.octets(), &GUEST.1.octets(), message].concat();
    let (sum, field) = (checksum(&payload), HEADER + if protocol == TCP { 16 } else { 2 });
    payload[field..field + 2].copy_from_slice(&sum.to_be_bytes());
    cable.send(GUEST.0, Frame { source: PEER.0, vlan, kind: IPV6, payload });
}

/// Pings the guest from the wire with each VLAN and size, until the last is answered.
/// Returns the VLAN and the size of each answer.
fn pings(
    cable: &mut Cable,
    round: u8,
    requests: &[(Option<u16>, usize)],
) -> Vec<(Option<u16>, usize)> {
    let last = requests.len() as u8 - 1;
    let mut answers = wait_for("the answer to a ping", || {
        let is_answer = |it: &Frame| {
            it.kind == IPV6 && it.payload[HEADER] == 129 && it.payload[HEADER + 5] == round
        };
        let answers = Vec::from_iter(cable.frames().into_iter().filter(is_answer));
        if answers.iter().any(|answer| answer.payload[HEADER + 7] == last) {
            return Some(answers);
        }
        let solicitation = [&[135, 0, 0, 0, 0, 0, 0, 0][..], &GUEST.1.octets(), &[1, 1], &PEER.0];
        send(cable, requests[usize::from(last)].0, ICMPV6, &solicitation.concat());
        for (number, (vlan, size)) in (0..).zip(requests) {
            let mut echo = vec![128, 0, 0, 0, 0, round, 0, number];
            echo.resize(size - HEADER, 0x5a);
            send(cable, *vlan, ICMPV6, &echo);
        }
        None
    });
    assert!(
        answers.iter().all(|answer| answer.source == GUEST.0 && checksum(&answer.payload) == 0)
    );
    answers.sort_by_key(|answer| answer.payload[HEADER + 7]);
    answers.dedup_by_key(|answer| answer.payload[HEADER + 7]);
    answers.into_iter().map(|answer| (answer.vlan, answer.payload.len())).collect()
}

/// Gives the guest a fourth vif, and checks it against a peer on VLAN 20 of the NIC's cable.
fn carries_jumbo_frames(guest: &mut Guest, backend: &str, vif: &str, mtu: usize) {
    xoar(&format!("network-attach downloader mac=02:00:00:00:00:02 {vif}")).ok();
    let node = format!("/local/domain/{}/device/vif/3/mtu", guest.domid());
    assert_eq!(HOST.json(&["store", &node])[0]["value"], mtu.to_string());
    guest.run("await eth3 && echo 0 >/proc/sys/net/ipv6/conf/eth3/accept_dad").ok();
    guest
        .run(&format!("ip link set eth3 mtu 9000 up && ip address add {}/64 dev eth3", GUEST.1))
        .ok();

    let mut cable = Cable::listen(backend, 0);
    let right = (Some(20), mtu);
    let wrong = [(None, 100), (Some(21), 100), (Some(20), mtu + 1)];
    assert_eq!(pings(&mut cable, 0, &[&wrong[..], &[right]].concat()), [right]);
    xoar(&format!("service restart {backend}")).ok();
    assert_eq!(pings(&mut cable, 1, &[right]), [right]);

    // The guest leaves the checksum of its reset to the NIC, which has to find it behind the tag.
    let reset = wait_for("a reset", || {
        let syn = [0, 9, 0, 9, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 1, 0, 0, 0, 0, 0];
        send(&mut cable, Some(20), TCP, &syn);
        cable.frames().into_iter().find(|it| it.source == GUEST.0 && it.payload[6] == TCP)
    });
    assert_eq!(checksum(&reset.payload), 0);
    let own = cable.frames().into_iter().filter(|frame| frame.source == GUEST.0);
    assert!(own.map(|frame| frame.vlan).all(|vlan| vlan == Some(20)));
}

fn detach(guest: &mut Guest) {
    xoar("network-detach downloader 3").ok();
    guest.run("while [ -e /sys/class/net/eth3 ]; do sleep 0.2; done").ok();
}

#[test]
fn an_added_vlan_carries_tagged_jumbo_frames_and_ipv6_through_a_rollback() {
    let mut guest = guest_on("xenbr0");
    let [add, list, remove] = &Runner::Network.examples()[0].commands()[..] else { panic!() };
    let run = |line: &str| xoar(line.trim_start_matches("xoar "));
    run(add).ok();
    let listed = run(list).ok();
    let row = Vec::from_iter(listed.lines().nth(3).unwrap().split_whitespace());
    assert_eq!(row, ["storage", "netback", "yes", "20", "9000", "added", "toolstack"]);
    for (line, cause) in [
        ("bridge add storage backend=netback vlan=21", "has a bridge storage already"),
        ("bridge add twin backend=netback vlan=20", "storage has this uplink already"),
        ("bridge add huge backend=netback-intel vlan=9 mtu=20000", "takes no MTU of 20000"),
        ("bridge remove xenbr0", "declared in host.cfg"),
        ("network-attach downloader bridge=xenbr0 mtu=9000", "xenbr0 has an MTU of 1500"),
    ] {
        let message = xoar(line).fails();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(run(list).ok(), listed);

    carries_jumbo_frames(&mut guest, "netback", "bridge=storage", 9000);
    assert!(run(remove).fails().contains("a vif is on it"));
    detach(&mut guest);
    run(remove).ok();
    assert!(
        xoar("network-attach downloader bridge=storage").fails().contains("no bridge `storage`")
    );

    // This NetBack has an e1000e, and finds its vifs in XenStore.
    xoar("bridge add jumbo backend=netback-intel vlan=20 mtu=9000").ok();
    carries_jumbo_frames(&mut guest, "netback-intel", "bridge=jumbo mtu=4000", 4000);
    detach(&mut guest);
    xoar("bridge remove jumbo").ok();
}
