//! A guest's rules go where it goes.

use system_harness::traveller::{console, light};
use system_harness::{GATEWAY, Shell, WebServer, Xoar, wait_until};

use crate::PAIR;

const NAME: &str = "confined";
/// The address in [`WebServer::URL`].
const SERVER: &str = "10.0.2.2";

/// Returns the stand-in that the guest's Gate gives it.
fn check(host: &Xoar, shell: &mut Shell, hash: &str) -> String {
    shell.run(&format!("until ping -c 1 -W 1 {GATEWAY}; do :; done")).ok();
    shell.run(&format!("timeout 2 wget -q -O - {}", WebServer::URL)).fails();
    assert!(shell.run(&format!("nslookup other.test {GATEWAY}")).fails().contains("NXDOMAIN"));
    let log = host.xoar(&["network-log", NAME, "--refused"]).ok();
    assert!(log.contains("other.test") && log.contains(SERVER), "{log}");
    assert_eq!(host.json(&["network-rules", NAME])[0]["hash"], hash);
    shell.run(&format!("nslookup git.example.org {GATEWAY} | grep 198")).ok()
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_guests_rules_and_its_gate_follow_it_through_a_save_and_a_migration() {
    let [one, two] = &*PAIR;
    let _server = WebServer::new(one, b"page".into());
    let guest = light(one.guest(NAME)).vif("manifest=job").set("allow=['job: icmp:any']");
    guest.create(&[]).ok();
    let mut shell = console(one, NAME);
    shell.await_guest();
    let changed = one.json(&["network-allow", NAME, "tcp:*.example.org:443"]);
    let hash = changed["hash"].as_str().unwrap();
    let stand_in = check(one, &mut shell, hash);

    let file = one.path("confined.saved");
    one.xoar(&["save", NAME, &file]).ok();
    assert!(!one.json(&["graph"]).to_string().contains("gate/"));
    one.xoar(&["restore", &file]).ok();
    assert_eq!(check(one, &mut console(one, NAME), hash), stand_in);

    one.xoar(&["migrate", NAME, &two.context_of("toolstack")]).ok();
    let mut shell = console(two, NAME);
    assert_eq!(check(two, &mut shell, hash), stand_in);
    wait_until("a record of the manifest for each of its three VMs", || {
        let records = one.json(&["audit", "log", "--vm", NAME, "--kind", "manifest"]);
        records.as_array().unwrap().iter().filter(|it| it["image_hash"] == hash).count() == 3
    });
    two.xoar(&["network-allow", NAME, &format!("tcp:{SERVER}:80")]).ok();
    assert_eq!(shell.run(&format!("wget -q -O - {}", WebServer::URL)).ok(), "page");
    two.xoar(&["destroy", NAME]).ok();
}
