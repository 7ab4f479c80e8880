//! Two tenants on the partitioned host, each through its own Toolstack's API.

mod bridges;
mod certificates;
mod fair_shares;
mod groups;
mod isolation;
mod neighbours;
mod power;

use system_harness::{Host, Output, Shared, Xoar, part};

static HOST: Shared = Shared::new(|| {
    let lab =
        Host::lab("tests/hosts/tenants").with_audit().volume("tiny", part("bin/ending-probe"));
    // It holds 8 records, so the rest wait in Xen's ring while the database is away.
    let spool = lab.file("spool", [0; 12 << 10]);
    lab.volume("audit-spool", spool).boot()
});

/// Destroys the tenant's guests when it is dropped.
struct Tenant(Xoar);

impl Tenant {
    fn both() -> (Self, Self) {
        (Self(HOST.toolstack("toolstack-a")), Self(HOST.toolstack("toolstack-b")))
    }

    fn run(&self, line: &str) -> Output {
        self.xoar(&line.split(' ').collect::<Vec<_>>())
    }
}

impl std::ops::Deref for Tenant {
    type Target = Xoar;

    fn deref(&self) -> &Xoar {
        &self.0
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        for name in self.guest_names() {
            let _ = self.xoar(&["destroy", &name]);
        }
    }
}

/// Every test that asks tenant B goes to this address.
#[test]
fn a_toolstack_gets_its_address_by_dhcp() {
    HOST.wait_for_serial("(toolstack-b) DHCP: the address is 10.0.2.100/24");
    assert_eq!(HOST.toolstack("toolstack-b").json(&["info"])["toolstack"], "toolstack-b");
}

#[test]
fn a_toolstack_stays_within_its_limits() {
    let (a, b) = Tenant::both();
    b.tiny_guest("big").set("memory=48").create(&[]).ok();
    let message = b.tiny_guest("bigger").set("memory=17").create(&[]).fails();
    assert!(message.contains("48 of its limit of 64 MiB"), "{message}");
    b.tiny_guest("second").create(&[]).ok();
    b.tiny_guest("third").create(&[]).ok();
    let message = b.tiny_guest("fourth").create(&[]).fails();
    assert!(message.contains("limit of 3 guests"), "{message}");

    a.tiny_guest("big").set("memory=128").create(&[]).ok();
    b.run("destroy third").ok();
    b.tiny_guest("fourth").create(&[]).ok();
}
