//! Two hosts on one network, with one audit database.

use system_harness::{
    GATEWAY, Host, WebServer, Xoar, noise, processes_in, sha256, soak, wait_until,
};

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

    if soak(false, true) {
        let one = off.boot();
        let mut again = one.guest("again").vif("bridge=xenbr0").start();
        again.run(&format!("ping -c 1 -w 60 {}", far.address())).ok();
        wait_until("the next boot's records", || exposed(&two).len() == 3);
        drop(far);
        two.power_off();
        again.run(&format!("ping -c 1 -w 60 {GATEWAY}")).ok();
        drop(again);
        assert_eq!(processes_in(one.cut_power().home()), [""; 0]);
    } else {
        drop(far);
        assert_eq!(processes_in(two.cut_power().home()), [""; 0]);
    }
}
