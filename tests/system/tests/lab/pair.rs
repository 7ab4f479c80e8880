//! Two hosts on one network, with one audit database.

use system_harness::{GATEWAY, Host, WebServer, Xoar, noise, processes_in, sha256, wait_until};

fn volumes(host: &Xoar) -> Vec<String> {
    let list = host.json(&["volume", "list"]);
    let names = list.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned());
    names.filter(|name| ["vmlinuz", "initrd", "demo-disk"].contains(&&**name)).collect()
}

/// Each guest that has used a NetBack, with its host.
fn exposed(xoar: &Xoar) -> Vec<String> {
    let rows = xoar.json(&["audit", "exposed", "netback"]);
    let name = |row: &serde_json::Value| format!("{} {}", row["host"], row["guest"]);
    rows.as_array().unwrap().iter().map(|row| name(row).replace('"', "")).collect()
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn two_hosts_share_a_network_and_a_database_and_either_outlives_the_other() {
    let [one, two] = Host::boot_both(Host::lab("configs/hosts/public-cloud").pair());
    assert_eq!(Xoar::new(one.home()).json(&["info"])["host"], "public-cloud");
    assert_eq!(volumes(&one), ["demo-disk", "initrd", "vmlinuz"]);
    assert_eq!(volumes(&two), ["initrd", "vmlinuz"]);
    assert_eq!(one.lab_context("toolstack").1, two.lab_context("toolstack").1);

    let mut near = one.guest("near").vif("bridge=xenbr0").start();
    let mut far = two.guest("far").vif("bridge=xenbr0").start();
    near.run(&format!("ping -c 1 -w 60 {}", far.address())).ok();
    // A gateway that saw this connection would reset it.
    far.run("mkdir /tmp/www && seq 20000 >/tmp/www/lines && httpd -h /tmp/www").ok();
    let download = format!("wget -qO- http://{}/lines | wc -l", far.address());
    assert_eq!(near.run(&download).ok(), "20000");
    wait_until("both hosts' records", || exposed(&two).len() == 2);
    assert_eq!(exposed(&one), ["public-cloud near", "public-cloud-2 far"]);

    let body = noise(1 << 16, 1);
    let _server = WebServer::new(&one, body.clone());
    drop(near);
    let off = one.cut_power();
    assert!(off.xoar(&["lab", "status", "--host=1"]).fails().contains("host 1 is off"));
    let sum = far.run(&format!("wget -qO- {} | sha256sum", WebServer::URL)).ok();
    assert!(sum.starts_with(&sha256(&body)), "{sum}");

    let one = off.boot();
    let mut again = one.guest("again").vif("bridge=xenbr0").start();
    again.run(&format!("ping -c 1 -w 60 {}", far.address())).ok();
    wait_until("the next boot's records", || exposed(&two).len() == 3);
    drop(far);
    two.power_off();
    again.run(&format!("ping -c 1 -w 60 {GATEWAY}")).ok();
    drop(again);
    let xoar = Xoar::new(one.cut_power().home());
    assert_eq!(processes_in(xoar.home()), [""; 0]);

    // As a user starts them: with one command, and through GRUB.
    let _ending = PowerCut(&xoar);
    let said = xoar.xoar(&["lab", "up", "--hosts", "2"]).ok();
    assert!(said.contains("public-cloud is ready as lab-1, and is the current host"), "{said}");
    assert_eq!(xoar.json(&["--context", "lab-2", "info"])["host"], "public-cloud-2");
    assert_eq!(xoar.json(&["lab", "status"])["hosts"][1]["contexts"][0], "lab-2");
    assert!(xoar.xoar(&["lab", "up"]).fails().contains("already runs"));
    xoar.xoar(&["--context", "lab-2", "lab", "link", "down"]).ok();
    assert_eq!(xoar.json(&["info"])["host"], "public-cloud");
    xoar.xoar(&["lab", "link", "up", "--host", "2"]).ok();
    xoar.xoar(&["lab", "down"]).ok();
    assert_eq!(processes_in(xoar.home()), [""; 0]);

    // The first host's disks and chain are those of a lab of one.
    xoar.xoar(&["lab", "up", "--quick"]).ok();
    assert_eq!(xoar.json(&["lab", "status"])["contexts"][0], "lab-toolstack");
    assert!(xoar.xoar(&["lab", "up", "--hosts=2", "--host=2"]).fails().contains("already runs"));
    xoar.xoar(&["audit", "verify"]).ok();
}

/// Ends a lab that is not attached, however the test ends.
struct PowerCut<'a>(&'a Xoar);

impl Drop for PowerCut<'_> {
    fn drop(&mut self) {
        let _ = self.0.command(&["lab", "down", "--cut-power"]).output();
    }
}
