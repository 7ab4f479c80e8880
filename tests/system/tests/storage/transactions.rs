//! Runs as transactions, with real Inspectors and scanners.

use std::fs;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::UNIX_EPOCH;

use system_harness::{GuestBuilder, Output, Value, noise, sha256, wait_for, wait_until};

use crate::pool::space;
use crate::{NVME, RUNNING, export, guest, host, restart, volume, worker};

const SCANNER: &str = r#"tx_check="type='pvh'; kernel='tiny'; memory=8\n""#;
const MOUNT_BOTH: &str = "await /dev/xvdb; mkdir /b; mount -t ext4 /dev/xvdb /b";
const OFF: &str = "cd /; umount -a -r 2>/dev/null; poweroff -f";

/// Imports two volumes with a small system, `NAME-a` and `NAME-b`. Dropping it deletes them.
struct Disks {
    name: &'static str,
    /// This is the hash of each at the start.
    hash: String,
}

impl Disks {
    fn new(name: &'static str) -> Self {
        let (root, image) = (host().home().join("system"), host().file("system.ext4", ""));
        for folder in ["usr/local/bin", "usr/local/share", "home/secret", "etc", "tmp"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        for file in ["home/secret/key", "home/public", "etc/conf", "etc/old", "etc/same"] {
            fs::write(root.join(file), format!("this is {file}\n")).unwrap();
        }
        let mut mke2fs = Command::new("/sbin/mke2fs");
        Output::of(
            mke2fs.args(["-qFt", "ext4", "-b", "4096", "-d"]).arg(root).args([&image, "8M"]),
            b"",
        )
        .ok();
        volume(&["import", &format!("{name}-a"), &image], NVME).ok();
        volume(&["clone", &format!("{name}-a"), &format!("{name}-b")], NVME).ok();
        Self { name, hash: sha256(&fs::read(image).unwrap()) }
    }

    fn volumes(&self) -> [String; 2] {
        ["a", "b"].map(|letter| format!("{}-{letter}", self.name))
    }

    fn guest(&self) -> GuestBuilder {
        let [a, b] = self.volumes();
        let disks =
            guest(self.name).disk(&format!("{a},raw,xvda,rw")).disk(&format!("{b},raw,xvdb,rw"));
        disks.mount("/dev/xvda").set("transaction=1")
    }

    fn are_unchanged(&self) -> [bool; 2] {
        self.volumes().map(|name| sha256(&export(&name, NVME)) == self.hash)
    }

    /// Runs a guest that writes `/new` on both disks, until its transaction waits.
    fn install_and_wait(&self) {
        let mut guest = self.guest().set("tx_end='ask'").start();
        guest.run(&format!("{MOUNT_BOTH}; echo one >/mnt/new; echo two >/b/new")).ok();
        guest.type_line(OFF);
        assert_eq!(host().xoar(&["wait", self.name]).ok(), "poweroff\nwaiting");
    }

    /// Returns `/new` of each volume.
    fn installed(&self) -> [String; 2] {
        self.volumes().map(|name| read_file(&name, "new"))
    }
}

impl Drop for Disks {
    fn drop(&mut self) {
        for name in self.volumes() {
            let _ = volume(&["delete", &name], NVME);
        }
    }
}

fn read_file(volume: &str, path: &str) -> String {
    let image = host().file("result.ext4", export(volume, NVME));
    Output::of(Command::new("/sbin/e2fsck").args(["-fn", &image]), b"").ok();
    Output::of(Command::new("/sbin/debugfs").args(["-R", &format!("cat {path}"), &image]), b"").ok()
}

fn transaction(guest: &str) -> Value {
    let all = host().json(&["tx", "list"]);
    all.as_array().unwrap().iter().rfind(|it| it["guest"] == guest).unwrap().clone()
}

fn await_state(guest: &str, state: &str) -> Value {
    wait_for(&format!("{guest} to be {state}"), || {
        Some(transaction(guest)).filter(|it| it["state"] == state)
    })
}

/// Returns the message with which `xoar wait` tells of an abort.
fn aborted(guest: &str) -> String {
    let waited = host().xoar(&["wait", guest]);
    assert_eq!(waited.status, 5, "{waited:?}");
    waited.stderr
}

fn diff(guest: &str) -> Vec<String> {
    let table = host().xoar(&["tx", "diff", guest]).ok();
    table.lines().skip(1).map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

/// Checks the verdict in the audit log, which has the hash of the rules.
fn assert_audited(guest: &str, verdict: &str, rules: &str) {
    let query = ["audit", "log", "--vm", guest, "--kind", "verdict", "--json"];
    let row = wait_for("the verdict's record", || {
        serde_json::from_str::<Value>(&host().xoar(&query).stdout).ok()?.get(0).cloned()
    });
    assert_eq!(row["detail"], format!("{verdict} {}", transaction(guest)["id"].as_str().unwrap()));
    assert_eq!([&row["actor"], &row["image_hash"]], ["toolstack", &sha256(rules.as_bytes())]);
}

/// Returns the type, the source and the destination of each ping in a run's capture.
fn pings(guest: &str) -> Vec<(u8, Ipv4Addr, Ipv4Addr)> {
    let file = host().file("run.pcap", "");
    host().xoar(&["tx", "pcap", guest, &file]).ok();
    let (content, mut pings) = (fs::read(file).unwrap(), Vec::new());
    let word = |bytes: &[u8], at: usize| u32::from_le_bytes(*bytes[at..].first_chunk().unwrap());
    assert_eq!((word(&content, 0), word(&content, 20)), (0xa1b2_c3d4, 1));
    let (mut rest, now) = (&content[24..], UNIX_EPOCH.elapsed().unwrap().as_secs());
    while !rest.is_empty() {
        assert!(now.abs_diff(word(rest, 0).into()) < 3600);
        let frame;
        (frame, rest) = rest[16..].split_at(word(rest, 8) as usize);
        let address = |at| Ipv4Addr::from(word(frame, at).to_le_bytes());
        if frame[12..14] == [8, 0] && frame[23] == 1 {
            pings.push((frame[34], address(26), address(30)));
        }
    }
    pings
}

fn assert_nothing_is_left() {
    let (volumes, guests) = (volume(&["list"], NVME).ok(), host().guest_names());
    let is_left = |line: &str| line.contains("tx+") && !line.contains("+pcap");
    assert!(
        !volumes.lines().any(is_left) && !guests.iter().any(|it| it.contains('.')),
        "{volumes} {guests:?}"
    );
}

fn press(guest: &str, key: &str) {
    let path = format!("/v1/guests/{guest}/console");
    assert_eq!(
        host().curl("toolstack", Some("toolstack"), ("POST", &path), key.as_bytes()).ok(),
        "null"
    );
}

#[test]
fn an_install_that_touches_one_forbidden_folder_loses_all_its_writes() {
    let disks = Disks::new("forbidden");
    let mut guest = disks.guest().set("vif=['']").set("tx_deny=['write:/usr/local/bin']").start();
    assert_eq!(guest.run("ls /sys/class/net").ok(), "lo", "a vif with no manifest is left out");
    let install =
        "echo a >/mnt/usr/local/share/doc; echo b >/mnt/usr/local/bin/vim; echo c >/b/etc/rc";
    guest.run(&format!("{MOUNT_BOTH}; {install}")).ok();
    guest.type_line(OFF);
    let said = aborted("forbidden");
    assert!(
        said.contains("against write:/usr/local/bin, the run has added /usr/local/bin/vim on xvda"),
        "{said}"
    );
    let files =
        ["added xvda /usr/local/bin/vim", "added xvda /usr/local/share/doc", "added xvdb /etc/rc"];
    assert_eq!(diff("forbidden"), files);
    assert_audited("forbidden", "abort", "write:/usr/local/bin\n");
    assert!(host().xoar(&["tx", "commit", "forbidden"]).fails().contains("is aborted"));
    assert_eq!(disks.are_unchanged(), [true; 2]);
    assert_nothing_is_left();
}

#[test]
#[ignore = "soak"]
fn reading_a_secret_fails_and_aborts_also_after_a_rollback() {
    let disks = Disks::new("nosy");
    let refusal = disks.guest().set("tx_deny=['read:/home/secrte']").create(&[]).fails();
    assert!(refusal.contains("read:/home/secrte names no file"), "{refusal}");
    let mut guest = disks.guest().set("tx_deny=['read:xvda:/home/secret/key']").start();
    assert_eq!(
        guest.run("cat /mnt/home/public | tee /mnt/tmp/foo; sync").ok(),
        "this is home/public"
    );
    restart(NVME);
    // The guest may be destroyed before it has printed anything.
    guest.type_line("cat /mnt/home/secret/key | tee /mnt/tmp/foo; sync; poweroff -f");
    let said = aborted("nosy");
    assert!(
        said.contains("against read:xvda:/home/secret/key, the run has tried to read"),
        "{said}"
    );
    assert!(!host().xoar(&["logs", "nosy"]).ok().contains("this is home/secret"));
    assert_eq!(diff("nosy"), ["added xvda /tmp/foo"], "from a journal that Linux has left open");
    assert_eq!(disks.are_unchanged(), [true; 2]);
    assert_nothing_is_left();
}

#[test]
fn a_clean_run_commits_and_its_diff_names_exactly_its_files() {
    let disks = Disks::new("clean");
    let rules = "tx_deny=['write:/usr/local/bin', 'read:/home/secret']";
    let mut guest = disks.guest().set(rules).set(SCANNER).start();
    press("clean.scanner", "p");
    let install = "cd /mnt; echo one >new; echo two >/b/new; mkdir -p opt/app; ln -s /new opt/app/link; \
                   echo more >>etc/conf; rm etc/old; cat etc/same; echo gone >tmp/x; sync; rm tmp/x";
    guest.run(&format!("{MOUNT_BOTH}; {install}")).ok();

    let overlay = format!("tx+{}+xvda", transaction("clean")["id"].as_str().unwrap());
    for refused in [
        host().tiny_guest("rival").disk("clean-b,raw,xvda,rw").create(&[]),
        host().tiny_guest("rival").disk(&format!("{overlay}.old,raw,xvda,ro")).create(&[]),
        volume(&["delete", "clean-a"], NVME),
        volume(&["delete", &format!("{overlay}.guard")], NVME),
    ] {
        assert!(refused.fails().contains("in use by the transaction of clean"));
    }
    let refusal = host().xoar(&["block-attach", "clean", "files,raw,xvdc,rw"]).fails();
    assert!(refusal.contains("is in a transaction"), "{refusal}");

    guest.type_line(OFF);
    assert_eq!(host().xoar(&["wait", "clean"]).ok(), "poweroff\ncommitted");
    let files = "modified xvda /etc/conf, deleted xvda /etc/old, added xvda /new, added xvda /opt/, \
                 added xvda /opt/app/, added xvda /opt/app/link, added xvdb /new";
    assert_eq!(diff("clean").join(", "), files);
    assert_audited("clean", "commit", "write:/usr/local/bin\nread:/home/secret\n");
    assert_eq!(disks.installed(), ["one", "two"]);
    assert_nothing_is_left();
}

/// QEMU answers the pings to the first address.
#[test]
#[ignore = "soak"]
fn a_refused_packet_aborts_the_run_and_the_capture_has_it() {
    let [own, allowed, refused] = [50, 1, 16].map(|host| Ipv4Addr::new(10, 0, 2, host));
    let disks = Disks::new("talker");
    let confined = disks.guest().vif(&format!("manifest=m,ip={own}")).address(own);
    let mut guest = confined.set(&format!("allow=['m: icmp:{allowed}']")).start();
    guest.run(&format!("echo one >/mnt/new; sync; ping -c 1 -s 1400 {allowed}")).ok();
    guest.type_line(&format!("ping -c 1 {refused}"));
    let said = aborted("talker");
    assert!(
        said.contains(&format!("against its manifest, the run has sent icmp to {refused}")),
        "{said}"
    );
    assert_eq!(pings("talker"), [(8, own, allowed), (0, allowed, own), (8, own, refused)]);
    assert_eq!(disks.are_unchanged(), [true; 2]);
    assert_nothing_is_left();
}

#[test]
#[ignore = "soak"]
fn a_run_that_keeps_to_its_manifest_commits_and_a_refusal_in_its_last_moment_aborts() {
    let (own, disks) = (Ipv4Addr::new(10, 0, 2, 51), Disks::new("hasty"));
    let start = || {
        let confined = disks.guest().vif(&format!("manifest=m,ip={own}")).address(own);
        let mut guest = confined.set("allow=['m: icmp:10.0.2.1']").start();
        guest.run("echo one >/mnt/new; sync; ping -c 1 10.0.2.1").ok();
        guest
    };
    start().type_line("echo x | timeout 0.1 nc 10.0.2.1 9; poweroff -f");
    assert!(aborted("hasty").contains("against its manifest"));
    assert_eq!(disks.are_unchanged(), [true; 2]);

    let mut guest = start();
    restart("netback");
    restart("toolstack");
    guest.run("ping -c 200 -i 0.01 -s 1400 -q 10.0.2.1").ok();
    guest.type_line(OFF);
    assert_eq!(host().xoar(&["wait", "hasty"]).ok(), "poweroff\ncommitted");
    assert_eq!(pings("hasty").len(), 2 * 201);
    assert_eq!(read_file("hasty-a", "new"), "one");
    assert_nothing_is_left();
}

#[test]
#[ignore = "soak"]
fn a_failing_scan_aborts_even_after_the_guest_has_finished() {
    let disks = Disks::new("scanned");
    let mut guest = disks.guest().set(SCANNER).start();
    let given = host().json(&["block-list", "scanned.scanner"]);
    assert!(
        given.as_array().unwrap().iter().map(|it| it["writable"].as_bool()).eq([Some(false); 2]),
        "{given}"
    );
    guest.run("echo one >/mnt/new").ok();
    guest.type_line(OFF);
    await_state("scanned", "scanning");
    assert_eq!(diff("scanned"), ["added xvda /new"]);
    press("scanned.scanner", "c");
    assert!(aborted("scanned").contains("the scanner has ended with `crash`"));
    assert_eq!(disks.are_unchanged(), [true; 2]);
    assert_nothing_is_left();
}

#[test]
#[ignore = "soak"]
fn a_full_overlay_aborts_and_gives_its_room_back() {
    let disks = Disks::new("greedy");
    let room = space(&host(), NVME, "available_bytes");
    let mut guest = disks.guest().start();
    volume(&["create", "--reserved", "filler", &(room - (2 << 20)).to_string()], NVME).ok();
    guest.type_line("head -c 3000000 /dev/urandom >/mnt/new; sync; poweroff -f");
    let said = aborted("greedy");
    volume(&["delete", "filler"], NVME).ok();
    assert!(said.contains("the guest has no room for its writes"), "{said}");
    assert_eq!(disks.are_unchanged(), [true; 2]);
    wait_until("the room to be back", || space(&host(), NVME, "available_bytes") == room);
}

#[test]
#[ignore = "soak"]
fn a_change_to_a_boot_sector_or_to_a_disk_with_no_known_filesystem_aborts() {
    let disks = Disks::new("bootkit");
    volume(&["import", "unknown", &host().file("unknown", noise(100_000, 1))], NVME).ok();
    let mut guest = disks.guest().disk("unknown,raw,xvdc,rw").set("tx_end='ask'").start();
    guest.run("await /dev/xvd[bc]; for disk in b c; do echo boot | dd of=/dev/xvd$disk conv=fsync; done").ok();
    guest.type_line(OFF);
    let said = aborted("bootkit");
    assert!(
        said.contains("xvdb has changed at byte 0") && said.contains("does not understand xvdc"),
        "{said}"
    );
    assert!(disks.are_unchanged() == [true; 2] && export("unknown", NVME) == noise(100_000, 1));
    volume(&["delete", "unknown"], NVME).ok();
}

#[test]
#[ignore = "soak"]
fn a_transaction_outlasts_restarts_of_the_toolstack_and_rollbacks_during_its_commit() {
    let disks = Disks::new("lasting");
    let builder = || disks.guest().set("tx_end='ask'");
    builder().create(&[]).ok();
    restart("toolstack");
    let mut guest = builder().attach();
    guest.run(&format!("{MOUNT_BOTH}; echo one >/mnt/new; echo two >/b/new")).ok();
    guest.type_line(OFF);
    await_state("lasting", "waiting");
    restart("toolstack");
    assert_eq!(diff("lasting"), ["added xvda /new", "added xvdb /new"]);
    assert_eq!(disks.are_unchanged(), [true; 2]);

    let mut commit =
        host().command(&["tx", "commit", "lasting"]).stdout(Stdio::null()).spawn().unwrap();
    let mut rollbacks = 0;
    while commit.try_wait().unwrap().is_none() {
        restart(NVME);
        rollbacks += 1;
    }
    println!("{rollbacks} rollbacks during the commit");
    assert!(commit.wait().unwrap().success() && rollbacks > 1);
    assert_eq!(disks.installed(), ["one", "two"]);
    assert_nothing_is_left();
}

/// The power fails with one transaction in its commit, one waiting and one running.
#[test]
#[ignore = "soak"]
fn a_power_cut_during_a_commit_leaves_all_disks_old_or_all_new_and_no_overlay() {
    worker::dismiss();
    let [committing, waiting, running] = ["committing", "waiting", "running"].map(Disks::new);
    committing.install_and_wait();
    waiting.install_and_wait();
    let mut guest = running.guest().start();
    guest.run("echo one >/mnt/new; sync").ok();

    // The answer comes once the verdict is on the disk, and before the commit is over.
    let request = ("POST", "/v1/transactions/committing/commit");
    let answer = host().curl("toolstack", Some("toolstack"), request, b"").ok();
    let off = RUNNING.lock().unwrap().take().unwrap().cut_power();
    assert!(answer.contains(r#""state":"committing""#), "{answer}");
    let disk = off.path(&format!("lab/disks/{NVME}.img"));
    let found = committing.volumes().map(|name| {
        let file = off.path(&format!("{name}.rescued"));
        off.xoar(&["rescue", "export", &name, &file, &disk]).ok();
        sha256(&fs::read(file).unwrap()) == committing.hash
    });
    println!(
        "the dead host's disks were unchanged: {found:?}\n{}",
        off.xoar(&["rescue", "list", &disk]).ok()
    );
    *RUNNING.lock().unwrap() = Some(off.boot());
    assert_eq!(found[0], found[1]);

    await_state("committing", "committed");
    assert_eq!(committing.installed(), ["one", "two"]);
    assert_eq!(
        await_state("running", "aborted")["reasons"][0],
        "the host has stopped under the guest"
    );
    assert_eq!([running.are_unchanged(), waiting.are_unchanged()], [[true; 2]; 2]);
    assert_eq!(host().xoar(&["tx", "commit", "waiting"]).ok(), "committed");
    assert_eq!(waiting.installed(), ["one", "two"]);
    assert_nothing_is_left();
}
