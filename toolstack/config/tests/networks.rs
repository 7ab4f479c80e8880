//! What the settings of vifs, bridges and bonds say, and what a NetBack is told of the Toolstacks.

use std::path::Path;

use vm_settings::Permit;
use xoar_config::{BridgeSpec, Host, Source, Vif, check};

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

#[test]
fn a_mistyped_rate_or_mtu_is_an_error_and_never_means_no_limit() {
    let vif: Vif = "rate=10Mb/s@20ms, mtu=9000".parse().unwrap();
    assert_eq!((vif.rate.unwrap().to_string(), vif.mtu), ("1250KB/s@20ms".into(), Some(9000)));
    for (spec, cause) in
        [("rate=10M", "then /s"), ("rate=", "not a valid rate"), ("mtu=65522", "68 to 65521")]
    {
        let text = format!("name='g'\ntype='pvh'\nkernel='k'\nvif=['{spec}']");
        let report = check(&Source::new("g.cfg", &text));
        assert!(!report.ok() && report.json().to_string().contains(cause), "{spec}");
    }
}

#[test]
fn a_bridge_is_stored_as_it_was_meant() {
    let text =
        "name=db,backend=netback,uplink=yes,vlan=30,mtu=9000,tenant_permits=yes,toolstacks=a b";
    assert_eq!(text.parse::<BridgeSpec>().unwrap().to_string(), text);
    assert!("name=db,toolstacks=".parse::<BridgeSpec>().is_err());
}

#[test]
fn a_host_refuses_a_bond_or_a_grant_that_cannot_be() {
    let base = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/hosts/network");
    let folder = tempfile::tempdir().unwrap();
    for (line, cause) in [
        ("bond += ['backend=netback']", "has a bond already"),
        ("bond += ['backend=netback-intel']", "fewer than two NICs"),
        ("bond = ['backend=netback,mode=802.3ad']", "no mode `802.3ad`"),
        ("bridge += ['name=a,backend=netback,vlan=9,toolstacks=other']", "not delegated"),
    ] {
        std::fs::write(folder.path().join("host.cfg"), format!("base = {base:?}\n{line}")).unwrap();
        let refusal = Host::read(folder.path()).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

fn with_netback(text: &str) -> Result<Host, String> {
    let base = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../configs/hosts/public-cloud");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("host.cfg"), format!("base = {base:?}")).unwrap();
    std::fs::write(folder.path().join("netback.cfg"), text).unwrap();
    Host::read(folder.path()).map(|host| host.value).map_err(|error| error.to_string())
}

const NETBACK: &str = "assign_pci_class(network); allow_delegation(toolstack)";

#[test]
fn a_nic_vm_takes_its_netbacks_devices_and_drivers_and_none_of_its_permits() {
    let block = "restart_policy [event]; permit_hypercall(sysctl.physinfo)";
    let entry = "nic_vm [timer, '24h', ' memory = 64']";
    let text = format!("drivers = ['igb']\nserviceVM {{ {NETBACK}; {block}; {entry} }}");
    let host = with_netback(&text).unwrap();
    let (netback, nic_vm) =
        (host.service("netback").unwrap(), host.service("netback-nic").unwrap());
    assert!(netback.devices.is_empty() && netback.drivers.is_empty() && nic_vm.permits.is_empty());
    assert_eq!((nic_vm.devices.len(), nic_vm.drivers.len(), *nic_vm.memory_mib), (1, 1, 64));
    assert_eq!(nic_vm.restart.as_ref().unwrap().milliseconds, 86_400_000);
    assert!(nic_vm.is_delegated_to("toolstack"));
}

#[test]
fn a_block_of_the_first_release_still_gives_netback_the_nic() {
    let host = with_netback(&format!("serviceVM {{ {NETBACK}; restart_policy [event] }}")).unwrap();
    assert_eq!(host.service("netback").unwrap().devices.len(), 1);
    assert!(host.service("netback-nic").is_none());
}

#[test]
fn a_nic_vm_that_cannot_be_is_refused_with_its_line() {
    let plain = format!("{NETBACK}; restart_policy [event]");
    for (head, block, entry, cause) in [
        ("", "allow_delegation(toolstack); restart_policy [event]", "[event]", "has no NIC"),
        ("", &plain, "[event, 'watchdog=1s']", "no place here"),
        ("", &plain, "[timer]", "no period"),
        ("", &plain, "[event, 'memory=0']", "1 to 2048 MiB"),
        ("", &plain, "[event]; nic_vm [event]", "twice"),
        ("class = 'blkback'", &plain, "[event]", "only a NetBack"),
    ] {
        let refusal = with_netback(&format!("{head}\nserviceVM {{ {block}\nnic_vm {entry} }}"));
        let refusal = refusal.unwrap_err();
        assert!(refusal.contains(cause) && refusal.contains("netback.cfg:3"), "{refusal}");
    }
    assert!(with_netback("image = 'nic'").unwrap_err().contains("no file of its own"));
}
