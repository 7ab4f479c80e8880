//! What a guest with a plain vif cannot do to its neighbours.

use system_harness::{GATEWAY, Guest, wait_until};

use crate::HOST;
use crate::switching::{pings, reaches};

/// Waits for NetBack's line about a frame of the thief's, which `attempt` is to send.
fn is_logged(thief: &mut Guest, attempt: &str, reason: &str) {
    wait_until(reason, || {
        thief.run(&format!("{attempt}; true")).ok();
        HOST.serial().lines().any(|line| line.contains(") thief (vif ") && line.contains(reason))
    });
}

/// The thief takes `address` and pings `target` from it, which gets no ping.
fn cannot_take(thief: &mut Guest, nic: &str, address: &str, target: &str, holder: &str) {
    thief.run(&format!("ip address add {address} dev {nic}")).ok();
    let ping = format!("ping -c 1 -W 1 -I {address} {target}");
    assert!(thief.run(&ping).fails().contains("1 packets transmitted"));
    is_logged(thief, &ping, &format!("{address} is the address of {holder}"));
    thief.run(&format!("ip address del {address} dev {nic}")).ok();
}

/// Runs a DHCP server at 10.9.0.`last` on a new vif.
fn serve_leases(guest: &mut Guest, vif: &str, nic: &str, last: u8) {
    HOST.xoar(&["network-attach", guest.name(), vif]).ok();
    guest.run(&format!("await {nic} && ip link set {nic} up")).ok();
    guest.run(&format!("ip address add 10.9.0.{last}/24 dev {nic}")).ok();
    let pool = format!("start 10.9.0.10{last}\\nend 10.9.0.10{last}\\nopt subnet 255.255.255.0");
    guest.run(&format!("printf 'interface {nic}\\n{pool}\\n' >/tmp/{nic}")).ok();
    guest.run(&format!("udhcpd -a 1 /tmp/{nic}")).ok();
}

#[test]
fn a_plain_vif_takes_no_address_and_serves_no_leases() {
    // The second vifs are on the NetBack that restarts in slow mode.
    let guests =
        ["victim", "thief"].map(|name| HOST.guest(name).vif("bridge=xenbr0").vif("bridge=intel"));
    guests.iter().for_each(|guest| drop(guest.create(&[]).ok()));
    let [mut victim, mut thief] = guests.map(|guest| guest.attach());
    let address = victim.address().to_string();

    cannot_take(&mut thief, "eth0", "10.0.2.2", GATEWAY, "a gateway");

    // The victim has not sent a packet from its address yet.
    thief.run(&format!("ip address add {address} dev eth0")).ok();
    let announce = format!("arping -U -c 1 -w 1 -I eth0 {address}");
    is_logged(&mut thief, &announce, &format!("{address} is the address of another guest"));
    thief.run(&format!("ip address del {address} dev eth0")).ok();
    reaches(&mut thief, &address);

    let before = pings(&mut victim);
    cannot_take(&mut thief, "eth0", "10.0.2.15", &address, "a Toolstack");
    cannot_take(&mut thief, "eth0", GATEWAY, &address, "a machine on the wire");
    assert_eq!(pings(&mut victim), before);

    for (guest, last) in [(&mut victim, 1), (&mut thief, 2)] {
        guest.run("await eth1 && echo 0 >/proc/sys/net/ipv6/conf/eth1/accept_dad").ok();
        guest.run(&format!("ip link set eth1 up && ip address add fd00::{last}/64 dev eth1")).ok();
    }
    reaches(&mut victim, "fd00::2");
    victim.run("udhcpc -q -i eth0 -T 1 -A 1 -s /etc/lease.sh").ok();
    let lease = victim.run("ip -o address show eth0 | grep -o '10.0.2.1[01][0-9]/' | tr -d /").ok();

    // A guest that is paused cannot speak for itself, so only NetBack's notes protect it.
    wait_until("the notes", || {
        let store = HOST.xoar(&["store"]).ok();
        store.contains(&format!("{lease}@")) && store.contains(" fd00::1")
    });
    HOST.xoar(&["pause", "victim"]).ok();
    for netback in ["netback", "netback-intel"] {
        HOST.xoar(&["service", "restart", netback]).ok();
    }
    cannot_take(&mut thief, "eth0", &lease, GATEWAY, "another guest");
    thief.run("ip address add fd00::1/64 dev eth1").ok();
    let ping = "ping -c 1 -W 1 -I fd00::1 ff02::1%eth1";
    is_logged(&mut thief, ping, "fd00::1 is the address of another guest");
    HOST.xoar(&["unpause", "victim"]).ok();

    // On a bridge with no uplink the thief is the only server, and is heard only with the permit.
    HOST.xoar(&["network-attach", "victim", "bridge=dark"]).ok();
    victim.run("await eth2 && ip link set eth2 up").ok();
    let ask = "udhcpc -q -n -i eth2 -t 2 -T 1 -s /etc/lease.sh";
    serve_leases(&mut thief, "bridge=dark", "eth2", 1);
    victim.run(ask).fails();
    // It gets no request to answer, so it sends to a client's port unasked.
    let offer = "arp -s 10.9.0.9 00:16:3e:00:00:09; timeout 1 tftp -g -r x -l /tmp/x 10.9.0.9 68";
    is_logged(&mut thief, offer, "permit=dhcp-server to send that from 10.9.0.1");
    serve_leases(&mut thief, "bridge=dark,permit=dhcp-server", "eth3", 2);
    victim.run(&format!("until {ask}; do :; done; ip address show eth2 | grep 10.9.0.102/")).ok();

    // The address is free once its guest has gone. Unless it is told, the gateway keeps the old MAC.
    drop(victim);
    thief.run(&format!("ip address add {address} dev eth0")).ok();
    let ping = format!("ping -c 1 -W 3 -I {address} {GATEWAY}");
    thief.run(&format!("until {announce}; {ping}; do :; done")).ok();
}
