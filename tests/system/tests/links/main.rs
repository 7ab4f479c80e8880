//! The limit on a guest's links, which takes a host with more backends than any other test has.

use system_harness::{Host, part, repository};

/// With XenStore-State and the Console, a guest on all of them would have seventeen links.
const NETBACKS: usize = 15;

/// The default host, with a NetBack for each of the bridges `b0`, `b1` and so on.
fn boot() -> Host {
    let folder = Host::fresh_home();
    let write =
        |name: &str, text| std::fs::write(folder.join(format!("{name}.cfg")), text).unwrap();
    let mut bridges = vec!["name=xenbr0,backend=netback".to_owned()];
    for name in (0..NETBACKS).map(|number| format!("b{number}")) {
        let block = "serviceVM { allow_delegation(toolstack); restart_policy [event] }";
        write(&name, format!("name = '{name}'\nimage = 'netback'\nmemory = 48\n{block}\n"));
        bridges.push(format!("name={name},backend={name},uplink=no"));
    }
    let base = repository("configs/hosts/public-cloud");
    write("host", format!("base = {base:?}\nbridge = {bridges:?}\n"));
    Host::lab(&folder).volume("tiny", part("bin/ending-probe")).boot()
}

#[test]
fn a_guest_gets_sixteen_links_and_is_told_why_not_more() {
    let host = boot();
    host.wait_for_serial("audit: the spool is open");
    let guest = |vifs: usize| {
        let vifs = (0..vifs).map(|number| format!("bridge=b{number}"));
        vifs.fold(host.tiny_guest("spread"), |guest, vif| guest.vif(&vif))
    };
    let edges = || host.json(&["graph"])["edges"].as_array().unwrap().len();
    let reason = "at most 16 service VMs";

    guest(NETBACKS - 1).create(&["-p"]).ok();
    let full = edges();
    let message = host.xoar(&["network-attach", "--no-wait", "spread", "bridge=xenbr0"]).fails();
    assert!(message.contains(reason), "{message}");
    assert_eq!(edges(), full);

    host.xoar(&["destroy", "spread"]).ok();
    let before = edges();
    let message = guest(NETBACKS).create(&["-p"]).fails();
    assert!(message.contains(reason), "{message}");
    assert_eq!((host.guest_names().len(), edges()), (0, before));
}
