//! Who reaches whom.

use std::net::Ipv4Addr;

use system_harness::{GATEWAY, Guest};

use crate::HOST;
use crate::restarts::guest_on;

pub fn reaches(guest: &mut Guest, address: impl std::fmt::Display) {
    guest.run(&format!("ip neigh flush all; until ping -c 1 -W 3 {address}; do :; done")).ok();
}

fn set_mac(guest: &mut Guest, mac: &str) {
    guest.run(&format!("ifconfig eth0 down && ifconfig eth0 hw ether {mac} up")).ok();
}

/// How many pings have arrived at `guest`.
pub fn pings(guest: &mut Guest) -> String {
    guest.run("awk '/^Icmp: [0-9]/ { print $10 }' /proc/net/snmp").ok()
}

#[test]
fn two_guests_reach_each_other_and_cannot_pose_as_each_other() {
    const HONEST: &str = "00:16:3e:00:00:0a";
    let address = Ipv4Addr::new(10, 0, 2, 90);
    let one = HOST.guest("one").vif(&format!("bridge=xenbr0,mac={HONEST},ip={address}"));
    let (mut one, mut two) = (one.address(address).start(), guest_on("xenbr0"));
    let victim = two.run("cat $nic/address").ok();
    let target = two.address();
    reaches(&mut one, target);
    reaches(&mut two, address);
    reaches(&mut one, GATEWAY);

    // TCP sends frames of many pages, and leaves checksums and segmentation undone.
    let sent = one.run("head -c 4000000 /dev/urandom >/tmp/file; httpd -h /tmp; md5sum </tmp/file");
    let received = two.run(&format!("wget -q -O - http://{address}/file | md5sum"));
    assert_eq!(received.ok(), sent.ok());

    // The neighbour entry takes ARP out of the question: only NetBack can stop these pings.
    let before = pings(&mut two);
    let ping = format!("arp -s {target} {victim}; ping -c 2 -W 1");
    one.run("ip address add 10.0.2.91/24 dev eth0").ok();
    assert!(one.run(&format!("{ping} -I 10.0.2.91 {target}")).fails().contains("2 packets trans"));
    HOST.wait_for_serial("not in the vif's ip=");
    set_mac(&mut one, "00:16:3e:00:00:0c");
    assert!(one.run(&format!("{ping} {target}")).fails().contains("2 packets transmitted"));
    HOST.wait_for_serial("00:16:3e:00:00:0c, which is not the vif's mac=");
    assert_eq!(pings(&mut two), before);

    set_mac(&mut one, HONEST);
    reaches(&mut one, target);
    assert_ne!(pings(&mut two), before);

    the_example_unikernel_answers_pings(&mut two);

    let twin =
        HOST.xoar(&["network-attach", "one", &format!("bridge=xenbr0,mac={victim}")]).fails();
    assert!(twin.contains("MAC address is in use on xenbr0"), "{twin}");
}

/// It is no test of its own, so that no further Linux has to boot for it.
fn the_example_unikernel_answers_pings(linux: &mut Guest) {
    let start = |vif: &str| {
        let vif = format!("vif=['bridge=xenbr0,{vif}']");
        HOST.xoar(&["create", "configs/guests/hello.cfg", &vif]).ok();
        HOST.guest("hello").connect()
    };
    let address_after = |hello: &mut Guest, text: &str, end: &str| {
        hello.expect(text);
        hello.expect(end).parse::<Ipv4Addr>().unwrap()
    };
    let mut hello = start("ip=10.0.2.92,permit=none");
    hello.expect("I answer pings at 10.0.2.92.");
    reaches(linux, "10.0.2.92");
    HOST.xoar(&["network-detach", "hello", "0"]).ok();
    hello.type_line("still here");
    hello.expect("Goodbye.");
    drop(hello);

    let mut hello = start("permit=none");
    let link_local = address_after(&mut hello, "I answer pings at ", ".\r");
    let leased = address_after(&mut hello, "DHCP has given me ", " as well");
    reaches(linux, leased);
    linux.run("ip route add 169.254.0.0/16 dev $dev").ok();
    reaches(linux, link_local);
}
