//! Spares of `configs/guests/job.cfg`.

use system_harness::{COMMAND_LINE, Guest, SHORTCUTS, WebServer, wait_until};

use crate::HOST;

fn take(name: &str, options: &[&str]) -> Guest {
    wait_until("a spare", || HOST.json(&["spares"])[0]["ready"] == 1);
    let output = HOST.xoar(&[&["take", "job", "--as", name], options].concat());
    assert!(output.status == 0 && output.stderr.is_empty(), "{output:?}");
    HOST.guest(name).attach()
}

#[test]
fn a_spare_holds_nothing_of_its_predecessor() {
    let volumes = || HOST.json(&["volume", "df"])[0]["volumes"].clone();
    HOST.xoar(&["volume", "create", "results", "1M"]).ok();
    let (before, _server) = (volumes(), WebServer::new(&HOST, b"sources".into()));
    let extra = format!("extra='{COMMAND_LINE} {SHORTCUTS} address=dhcp mount=/dev/xvda'");
    HOST.xoar(&["define", "configs/guests/job.cfg", "spares=1", &extra]).ok();
    let own = "cat /sys/class/net/eth0/address /proc/sys/kernel/random/boot_id /sys/hypervisor/uuid; \
               ip -4 -o address show eth0 | cut -d/ -f1; head -c 16 /dev/urandom | sha256sum";
    let fetch = format!("timeout 3 wget -q -O - {}", WebServer::URL);

    let mut first = take("job-1", &["--allow", "tcp:10.0.2.2:80", "--disk", "results"]);
    assert_eq!(first.run(&format!("wget -q -O - {}", WebServer::URL)).ok(), "sources");
    first.run("await /dev/xvdb; echo left | tee /mnt/left /tmp/left /dev/xvdb; sync").ok();
    let firsts = first.run(own).ok();
    let refusal = HOST.xoar(&["save", "job-1", &HOST.file("job.saved", "")]).fails();
    assert!(refusal.contains("a disk that goes when it ends"), "{refusal}");
    drop(first);

    let mut second = take("job-2", &[]);
    HOST.xoar(&["forget", "job"]).ok();
    second.run("! ls /mnt/left && ! ls /tmp/left && ! ls /dev/xvdb && grep /mnt /proc/mounts").ok();
    assert_ne!(second.run(&fetch).status, 0);
    assert!(HOST.xoar(&["network-log", "job-2", "--refused"]).ok().contains("10.0.2.2"));
    let seconds = second.run(own).ok();
    assert_eq!(seconds.lines().count(), 5, "{seconds}");
    assert!(seconds.lines().all(|line| !firsts.contains(line)), "{firsts}\n{seconds}");
    drop(second);
    wait_until("the spares and their disks to go", || {
        volumes() == before && !HOST.guest_names().iter().any(|name| name.starts_with("spare+"))
    });
    let copy = HOST.home().join("results");
    HOST.xoar(&["volume", "export", "results", copy.to_str().unwrap()]).ok();
    assert!(std::fs::read(copy).unwrap().starts_with(b"left\n"));
}
