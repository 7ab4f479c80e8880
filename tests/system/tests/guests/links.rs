//! The limit on a guest's links, which takes more backends than any other test needs.

use std::path::PathBuf;

use system_harness::{Host, repository};

use crate::HOST;

/// With XenStore-State and the Console, a guest on all of them would have seventeen links.
const NETBACKS: usize = 15;

/// Writes a host that is `base` plus the NetBacks `spur0`, `spur1` and so on.
pub fn with_backends(base: &str) -> PathBuf {
    let folder = Host::fresh_home();
    let write =
        |name: &str, text| std::fs::write(folder.join(format!("{name}.cfg")), text).unwrap();
    for name in (0..NETBACKS).map(|number| format!("spur{number}")) {
        let settings = "class = 'netback'\nimage = 'willing-backend'\nmemory = 4";
        let block = "serviceVM { allow_delegation(toolstack); restart_policy [event] }";
        write(&name, format!("name = '{name}'\n{settings}\n{block}\n"));
    }
    write("host", format!("base = {:?}\n", repository(base)));
    folder
}

#[test]
fn a_guest_gets_sixteen_links_and_is_told_why_not_more() {
    HOST.wait_for_serial("audit: the spool is open");
    let guest = |vifs: usize| {
        let vifs = (0..vifs).map(|number| format!("backend=spur{number}"));
        vifs.fold(HOST.tiny_guest("spread"), |guest, vif| guest.vif(&vif))
    };
    let edges = || HOST.json(&["graph"])["edges"].as_array().unwrap().len();
    let reason = "at most 16 service VMs";

    guest(NETBACKS - 1).create(&["-p"]).ok();
    let full = edges();
    let message = HOST.xoar(&["network-attach", "--no-wait", "spread", "bridge=xenbr0"]).fails();
    assert!(message.contains(reason), "{message}");
    assert_eq!(edges(), full);

    HOST.xoar(&["destroy", "spread"]).ok();
    let before = edges();
    let message = guest(NETBACKS).create(&["-p"]).fails();
    assert!(message.contains(reason), "{message}");
    assert_eq!((HOST.guest_names().len(), edges()), (0, before));
}
