//! Debian's unmodified kernel and XenStore tools in a guest.

use std::sync::Mutex;

use system_harness::{Guest, WebServer};

use crate::HOST;

/// The number of requests since the host booted, after checking that Xen has counted one rollback
/// of Logic for each. Those by the watchdog, on an overloaded emulator, come on top, and each
/// may bring one more.
fn requests_with_a_rollback_each() -> u64 {
    // The request that reads the count is in it, and its rollback is not. Any other request
    // between the two readings widens the gap, so this waits for a quiet moment.
    let readings = (0..100).map(|_| {
        let status = HOST.json(&["service", "status", "xenstore-logic"]);
        let count = |value: &system_harness::Value| value.as_u64().expect("a count");
        let crashes = count(&status["rollbacks"]["crashes"]);
        (count(&status["requests"]) - 1, count(&status["restarts"]) - crashes, crashes)
    });
    let mut seen = vec![];
    let quiet = readings.inspect(|it| seen.push(*it)).find(|(asked, done, _)| asked <= done);
    let (requests, rollbacks, crashes) =
        quiet.unwrap_or_else(|| panic!("too few rollbacks: {seen:?}"));
    assert!(rollbacks <= requests + crashes, "too many rollbacks: {seen:?}");
    requests
}

/// The guest that both tests need, and the number of requests that were made while it booted and
/// used its devices.
static BOOTED: Mutex<Option<(Guest, u64)>> = Mutex::new(None);

fn boot() -> (Guest, u64) {
    let _server = WebServer::new(&HOST, b"through the network".into());
    let before = requests_with_a_rollback_each();
    let guest = HOST.guest("tools").set("ramdisk='xenstore-tools'").vif("bridge=xenbr0");
    let mut guest = guest.disk("data,raw,xvda,rw").mount("/dev/xvda").start();
    guest.run(&format!("wget -q -O /mnt/file {} && sync", WebServer::URL)).ok();
    assert_eq!(guest.run("cat /mnt/file").ok(), "through the network");
    (guest, requests_with_a_rollback_each() - before)
}

#[test]
fn logic_is_rolled_back_once_for_each_request_while_linux_boots() {
    let during = BOOTED.lock().unwrap().get_or_insert_with(boot).1;
    println!("{during} requests, and as many rollbacks");
    assert!(during > 100, "only {during} requests");
}

#[test]
fn debians_tools_and_test_xenstore_work_in_a_guest() {
    let mut booted = BOOTED.lock().unwrap();
    let (guest, _) = booted.get_or_insert_with(boot);
    the_tools_work(guest);

    let cases = guest.run("test-xenstore --list-tests").ok().lines().count();
    let report = guest.run("test-xenstore").ok();
    let passed = report.lines().filter(|line| line.ends_with(" ns")).count();
    assert!(cases >= 12 && passed == cases && !report.contains("failed"), "{report}");
}

fn the_tools_work(guest: &mut Guest) {
    let id = guest.domid();
    assert_eq!(guest.run("xenstore-read name domid").ok(), format!("tools\n{id}"));
    guest.run("xenstore-write data/a 1 data/b two").ok();
    assert_eq!(guest.run(&format!("xenstore-read /local/domain/{id}/data/b")).ok(), "two");
    assert_eq!(guest.run("xenstore-list data").ok(), "a\nb");
    assert_eq!(guest.run("xenstore-ls -f data").ok(), "data/a = \"1\"\ndata/b = \"two\"");
    guest.run("xenstore-exists data/a").ok();
    guest.run("xenstore-exists data/z").fails();
    guest.run("xenstore-list /local/domain").fails();

    guest.run(&format!("xenstore-chmod -r data n{id} r99")).ok();
    assert!(guest.run("xenstore-ls -p data").ok().ends_with(&format!("(n{id},r99)")));

    // libxenstore loads libgcc_s, which is packed with the tools, to end its watch thread.
    guest.run("export LD_LIBRARY_PATH=/bin").ok();
    let watch = "xenstore-watch -n 2 data | { read first; xenstore-write data/c 3; cat; }";
    assert_eq!(guest.run(watch).ok(), "data/c");

    // Names that do not fit in one reply make libxenstore use DIRECTORY_PART.
    guest.run("xenstore-write $(printf 'data/big/%0100d v ' $(seq 60))").ok();
    assert_eq!(guest.run("xenstore-list data/big | sort -u | wc -l").ok(), "60");
    guest.run("xenstore-rm data").ok();
    guest.run("xenstore-read data/a").fails();
}
