use super::*;
use crate::frame::samples::*;

fn vif(addresses: &[&str], permits: &[Permit]) -> Identity {
    let addresses = addresses.iter().map(|text| address(text)).collect();
    Identity { mac: mac(1), addresses, permits: permits.into() }
}

/// An IPv6 packet with `headers`, of which the first is of type `first`, before an ICMPv6 message.
fn behind(first: u8, headers: &[u8], message: &[u8]) -> Vec<u8> {
    ip("fe80::1", first, &[headers, message].concat())
}

#[test]
fn no_vif_uses_another_mac_or_a_vlan() {
    let any = vif(&[], &Permit::ALL);
    assert!(any.may_send(&ethernet(mac(1), mac(2), 0x88b5, b"")).is_ok());
    assert_eq!(any.may_send(&ethernet(mac(3), mac(2), 0x88b5, b"")), Err(Violation::Mac(mac(3))));
    let mut forged = arp(3, "10.0.0.1", "10.0.0.2");
    forged[6..12].copy_from_slice(&mac(1));
    assert_eq!(any.may_send(&forged), Err(Violation::Mac(mac(3))));
    for tag in [0x8100, 0x88a8, 0x9100] {
        assert_eq!(any.may_send(&ethernet(mac(1), mac(2), tag, b"")), Err(Violation::Tagged));
    }
    let diverting = [&discovery(136, "fe80::1")[..], &[2, 1], &mac(3)].concat();
    let diversion = Err(Violation::Diversion(address("fe80::1")));
    assert_eq!(any.may_send(&ip("fe80::1", frame::ICMPV6, &diverting)), diversion);
    assert_eq!(any.may_send(&[0; 13]), Err(Violation::Malformed));
}

#[test]
fn ip_limits_sources_and_claims() {
    let vif = vif(&["10.0.0.1", "2001:db8::1"], &[]);
    let advertisement = |target| ip("2001:db8::1", frame::ICMPV6, &discovery(136, target));
    for honest in [
        tcp("10.0.0.1", b""),
        tcp("2001:db8::1", b""),
        tcp("fe80::216:3eff:fe00:1", b""),
        arp(1, "10.0.0.1", "10.0.0.2"),
        arp(1, "0.0.0.0", "10.0.0.1"),
        advertisement("2001:db8::1"),
        udp("0.0.0.0", [68, 67], &bootp(1, 1, "0.0.0.0", &[])),
        ip("::", frame::ICMPV6, &discovery(135, "2001:db8::1")),
    ] {
        assert!(vif.may_send(&honest).is_ok(), "{honest:x?}");
    }
    for spoofed in [
        tcp("10.0.0.2", b""),
        tcp("2001:db8::2", b""),
        tcp("fe80::216:3eff:fe00:2", b""),
        arp(1, "10.0.0.2", "10.0.0.1"),
        advertisement("2001:db8::2"),
    ] {
        assert!(matches!(vif.may_send(&spoofed), Err(Violation::Unlisted(..))), "{spoofed:x?}");
    }
    for source in ["0.0.0.0", "127.0.0.1", "255.255.255.255", "::ffff:10.0.0.2", "ff02::1"] {
        assert_eq!(vif.may_send(&tcp(source, b"")), Err(Violation::Unusable(address(source))));
    }
    assert_eq!(vif.may_send(&ethernet(mac(1), mac(2), 0x88b5, b"")), Err(Violation::Protocol));
}

#[test]
fn permit_ipv6_lifts_the_limit_of_ip_for_ipv6_alone() {
    let (frame, source) = (tcp("2001:db8::1", b""), address("2001:db8::1"));
    let refusal = Err(Violation::Unlisted(source, Permit::Ipv6));
    assert_eq!(vif(&["10.0.0.1"], &[]).may_send(&frame), refusal);
    let both = vif(&["10.0.0.1"], &[Permit::Ipv6]);
    assert_eq!(both.may_send(&frame), Ok([Some(Use::Source(source)), None]));
    assert!(both.may_send(&tcp("10.0.0.2", b"")).is_err());
}

#[test]
fn serving_and_routing_take_their_permits() {
    let advertisement = [134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
    let mut relayed = bootp(1, 1, "0.0.0.0", &[]);
    relayed[24] = 10;
    let mut first_fragment = udp("10.0.0.1", [999, 68], &[0; 8]);
    first_fragment[20] = 0x20;
    for (permit, frame) in [
        (Permit::DhcpServer, udp("10.0.0.1", [67, 68], &bootp(2, 2, "10.0.0.2", &[]))),
        (Permit::DhcpServer, first_fragment),
        (Permit::DhcpServer, udp("10.0.0.1", [67, 67], &relayed)),
        (Permit::DhcpServer, udp("fe80::1", [547, 546], &[2, 0, 0, 0])),
        (Permit::DhcpServer, udp("fe80::1", [547, 547], &[12, 0, 0, 0])),
        (Permit::Router, ip("fe80::1", frame::ICMPV6, &advertisement)),
        (
            Permit::Router,
            behind(0, &[60, 0, 0, 0, 0, 0, 0, 0, 58, 0, 0, 0, 0, 0, 0, 0], &advertisement),
        ),
        (Permit::Router, behind(44, &[58, 0, 0, 1, 0, 0, 0, 9], &[137; 40])),
        (Permit::Router, ip("10.0.0.1", 1, &[5; 36])),
        (Permit::Router, ip("10.0.0.1", 1, &[9; 16])),
        (Permit::Router, ip("10.0.0.1", 89, &[2; 44])),
        (Permit::Router, udp("10.0.0.1", [520, 520], &[2; 24])),
        (Permit::Failover, ip("10.0.0.1", 112, &[0x21; 20])),
    ] {
        let source = Ip::parse(&frame).unwrap().source;
        assert_eq!(
            vif(&[], &[]).may_send(&frame),
            Err(Violation::Job(permit, source)),
            "{frame:x?}"
        );
        assert!(vif(&[], &[permit]).may_send(&frame).is_ok(), "{frame:x?}");
    }
}

#[test]
fn fragments_hide_nothing_and_ordinary_ones_pass() {
    let (plain, first) = (vif(&[], &[]), |next| [next, 0, 0, 1, 0, 0, 0, 9]);
    for hiding in [
        behind(44, &first(60), &[58, 0, 0, 0, 0, 0, 0, 0]),
        behind(44, &first(60), &[58, 9, 0, 0, 0, 0, 0, 0]),
        behind(44, &first(58), &discovery(136, "fe80::2")),
        behind(44, &[58, 0, 0, 0, 0, 0, 0, 9], &discovery(136, "fe80::2")),
    ] {
        assert_eq!(plain.may_send(&hiding), Err(Violation::Malformed), "{hiding:x?}");
    }
    for ordinary in
        [behind(44, &first(58), &[128; 64]), behind(44, &[58, 0, 0, 64, 0, 0, 0, 9], &[134])]
    {
        assert_eq!(plain.may_send(&ordinary), Ok([Some(Use::Source(address("fe80::1"))), None]));
    }
}

#[test]
fn a_dhcp_client_speaks_for_itself_alone() {
    let plain = vif(&[], &[]);
    let for_another = udp("0.0.0.0", [68, 67], &bootp(1, 2, "0.0.0.0", &[]));
    assert_eq!(plain.may_send(&for_another), Err(Violation::Mac(mac(2))));
    let mut release = bootp(1, 1, "0.0.0.0", &[53, 1, 7]);
    release[12..16].copy_from_slice(&[10, 0, 0, 2]);
    assert!(plain.may_send(&udp("10.0.0.1", [68, 67], &release)).is_err());
    assert_eq!(
        plain.may_send(&udp("10.0.0.2", [68, 67], &release)).unwrap()[1],
        Some(Use::Release)
    );
    assert!(plain.may_send(&udp("fe80::1", [546, 547], &[1, 0, 0, 0])).is_ok());
}

#[test]
fn no_odd_encoding_hides_the_release_of_anothers_lease() {
    let (plain, refusal) = (vif(&[], &[]), Violation::Job(Permit::DhcpServer, address("10.0.0.1")));
    let hidden: [(&[u8], u8); 5] = [
        (&[53, 1, 7], 0),
        (&[53, 1, 7, 53, 1, 7], 99),
        (&[53, 1, 7, 53, 200], 99),
        (&[53, 1, 3, 0, 53, 1, 7], 99),
        (&[80, 1, 0, 81, 0, 121, 5, 99, 0, 0, 0, 0, 53, 1, 4], 99),
    ];
    for (options, start_of_cookie) in hidden {
        let mut release = bootp(1, 1, "0.0.0.0", options);
        release[12..16].copy_from_slice(&[10, 0, 0, 2]);
        release[236] = start_of_cookie;
        assert_eq!(
            plain.may_send(&udp("10.0.0.1", [68, 67], &release)),
            Err(refusal),
            "{options:?}"
        );
    }
    for hardware_length in [0, 16, 255] {
        let mut request = bootp(1, 1, "0.0.0.0", &[]);
        request[2] = hardware_length;
        assert_eq!(plain.may_send(&udp("0.0.0.0", [68, 67], &request)), Err(Violation::Malformed));
    }
}

#[test]
fn only_permit_switch_speaks_for_the_hosts_port() {
    let bridges = |last| [1, 0x80, 0xc2, 0, 0, last];
    for (to, kind) in [
        (bridges(0), 38),
        (bridges(1), 0x8808),
        (bridges(2), 0x8809),
        (bridges(3), 0x888e),
        (bridges(0xe), 0x88cc),
        (bridges(0x21), 0x88b5),
        ([1, 0, 0x0c, 0xcc, 0xcc, 0xcc], 200),
        (mac(2), 0x888e),
        (mac(2), 0x8808),
        (mac(2), 36),
    ] {
        let frame = ethernet(mac(1), to, kind, &[0; 46]);
        assert_eq!(vif(&[], &[Permit::Router]).may_send(&frame), Err(Violation::Control(to)));
        assert!(vif(&["10.0.0.1"], &[Permit::Switch]).may_send(&frame).is_ok());
    }
}
