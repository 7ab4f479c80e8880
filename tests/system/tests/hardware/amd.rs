//! A host behind AMD's IOMMU, which every other test leaves untried.

use system_harness::{GATEWAY, Host};

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_guest_runs_and_its_blkback_restarts_behind_amds_iommu() {
    let host = Host::lab("tests/hosts/amd-iommu").boot();
    assert!(host.serial().contains("AMD-Vi: IOMMU 0 Enabled"), "{}", host.serial());
    host.xoar(&["create", "configs/guests/demo.cfg"]).ok();
    let mut guest = host.guest("demo").attach();
    host.xoar(&["service", "restart", "blkback"]).ok();
    guest.run(&format!("ping -c 1 -w 60 {GATEWAY} && echo >/mnt/note && sync")).ok();
    host.assert_xen_is_well();
}
