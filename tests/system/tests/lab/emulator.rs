//! A fault of QEMU's that the lab works round; see `docs/lab.md`.

use system_harness::{Host, WebServer, noise};
use xoar_lab::Lab;

/// Without `svm-exit-after-irq`, about one in 5,000 crashes a domain.
const PAUSES: u32 = 25_000;

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn no_domain_crashes_when_qemu_is_stopped_and_continued() {
    let host = Host::lab("configs/hosts/public-cloud").boot();
    let mut guest = host.guest("busy").vif("bridge=xenbr0").start();
    let server = WebServer::endless(&host, noise(1 << 20, 1));
    guest.begin(&format!("wget -q -O - {} | sha256sum", WebServer::URL));

    let mut qemu = Lab::new(host.home()).monitor().unwrap();
    for command in (0..PAUSES).flat_map(|_| ["stop", "cont"]) {
        assert_eq!(qemu.command_line(command).unwrap(), "");
        if command == "cont" {
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
    }

    for service in host.json(&["service", "status"]).as_array().unwrap() {
        assert_eq!(service["rollbacks"]["crashes"], 0, "{service}");
    }
    let checksum = server.finish();
    assert_eq!(guest.finish().ok(), format!("{checksum}  -"));
}
