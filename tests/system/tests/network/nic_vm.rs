//! NetBack and its NIC VM are rolled back apart.

use system_harness::{GATEWAY, Host, WebServer, part, soak, wait_until};

use crate::HOST;
use crate::restarts::Download;

const NIC_VM: &str = "netback-nic";

fn service(action: &str, name: &str) -> system_harness::Output {
    HOST.xoar(&["service", action, name])
}

#[test]
fn netback_has_no_device_and_its_rollback_resets_no_nic() {
    let devices = |name| HOST.service(name)["devices"].as_array().unwrap().len();
    assert_eq!([devices("netback"), devices(NIC_VM)], [0, 2]);
    let before = HOST.restarts(NIC_VM);
    service("restart", "netback").ok();
    assert_eq!(HOST.restarts(NIC_VM), before);
}

#[test]
fn a_download_survives_the_nic_vms_rollback_which_takes_its_pages_back_from_netback() {
    let mut download = Download::served_by("xenbr0", WebServer::gentle);
    for _ in 0..soak(1, 20) {
        // This starts NetBack's timer anew, so that is not what ends its next life.
        service("restart", "netback").ok();
        let before = [HOST.restarts("netback"), HOST.restarts(NIC_VM)];
        service("restart", NIC_VM).ok();
        assert!(HOST.restarts("netback") > before[0] && HOST.restarts(NIC_VM) == before[1] + 1);
        download.advances();
    }
    download.finish();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_upgrade_and_a_failed_upgrade_of_the_nic_vm_keep_a_download_alive() {
    let mut download = Download::served_by("xenbr0", WebServer::gentle);
    let upgrade =
        |program: &str| HOST.xoar(&["service", "upgrade", NIC_VM, part(program).to_str().unwrap()]);
    upgrade("bin/nic").ok();
    download.advances();
    // It is no NIC VM's program, and never comes up.
    upgrade("bin/toolstack").fails();
    download.advances();
    download.finish();
}

#[test]
#[ignore = "it boots a host, so `make soak` runs it"]
fn a_bond_in_netback_itself_fails_over_and_keeps_its_port_through_a_rollback() {
    let host = Host::lab("tests/hosts/whole-bond").boot();
    let mut guest = host.guest("web").vif("").start();
    let uplink = || host.json(&["uplinks"])[0].clone();
    host.xoar(&["lab", "link", "down", "--port", "0"]).ok();
    wait_until("the failover", || uplink()["failovers"] == 1);
    host.xoar(&["service", "restart", "netback"]).ok();
    guest.run(&format!("until ping -c 1 -W 3 {GATEWAY}; do :; done")).ok();
    assert_eq!(
        (&uplink()["failovers"], &uplink()["ports"][1]["active"]),
        (&1.into(), &true.into())
    );
}
