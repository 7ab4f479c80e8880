//! What a vif's `ip=` and `permit=` say, and what a NetBack is told of the Toolstacks.

use std::path::Path;

use vm_settings::Permit;
use xoar_config::{Host, Source, Vif, check};

fn warnings(spec: &str) -> String {
    let text = format!("name='g'\ntype='pvh'\nkernel='k'\nmemory=512\nvif=['{spec}']");
    let report = check(&Source::new("g.cfg", &text));
    assert!(report.ok());
    report.json()["warnings"].to_string()
}

#[test]
fn check_says_that_ip_cuts_off_the_other_version_and_how_to_allow_it() {
    let said = warnings("ip=192.0.2.4");
    assert!(said.contains("cut off from IPv6") && said.contains("permit=ipv6"), "{said}");
    assert!(warnings("ip=2001:db8::4,permit=router").contains("permit=ipv4"));
    for meant in ["ip=192.0.2.4,permit=ipv6", "ip=192.0.2.4,permit=none", "ip=192.0.2.4 ::4", ""] {
        assert_eq!(warnings(meant), "[]");
    }
    assert!("ip=192.0.2.4".parse::<Vif>().is_ok(), "network-attach refuses it");
}

#[test]
fn permit_takes_known_words_alone() {
    let vif: Vif = "permit= Router  dhcp-server".parse().unwrap();
    assert_eq!(vif.permit, [Permit::Router, Permit::DhcpServer]);
    let refusal = "permit=ruoter".parse::<Vif>().unwrap_err().to_string();
    assert!(refusal.contains("did you mean `router`?"), "{refusal}");
}

#[test]
fn a_netback_knows_the_toolstacks_on_its_networks() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/hosts/tenants");
    let host = Host::read(&folder).unwrap().value;
    let reserved = |netback| {
        let all = host.reservations(host.service(netback).unwrap());
        Vec::from_iter(all.into_iter().map(|reservation| reservation.toolstack))
    };
    assert_eq!(reserved("netback-a"), ["toolstack-b", "toolstack-a", "toolstack-c"]);
    assert!(reserved("netback-x").is_empty());
}
