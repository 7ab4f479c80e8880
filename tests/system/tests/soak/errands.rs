//! One use of each feature, with a check of its result. A refusal is an error, which a fault may
//! excuse. A wrong result is a panic, which none does. All that an errand makes starts with its name.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use fastrand::Rng;
use system_harness::traveller::{self, Traveller};
use system_harness::{Host, Output, Value, Xoar, noise, wait_for, wait_until};

use crate::api::Api;
use crate::host::{self, insist, outcome};

pub struct Errand {
    pub name: &'static str,
    pub run: fn(&[Host; 2], &mut Rng) -> Result<()>,
}

pub const SHORT: &[Errand] = &[
    Errand { name: "snapshot", run: snapshot },
    Errand { name: "backup", run: backup },
    Errand { name: "resize", run: resize },
    Errand { name: "manifest", run: manifest },
    Errand { name: "capture", run: capture },
    Errand { name: "private", run: private },
];
/// Each of these boots Linux.
pub const LONG: &[Errand] = &[
    Errand { name: "transaction", run: transaction },
    Errand { name: "save", run: save },
    Errand { name: "migration", run: migration },
];

const VOLUME_BYTES: usize = 192 << 10;

fn run(xoar: &Xoar, line: &str) -> Result<String> {
    outcome(xoar.xoar(&Vec::from_iter(line.split(' '))))
}

fn json(xoar: &Xoar, line: &str) -> Result<Value> {
    Ok(serde_json::from_str(&run(xoar, &format!("--json {line}"))?)?)
}

fn import(xoar: &Xoar, name: &str, rng: &mut Rng) -> Result<Vec<u8>> {
    let content = noise(VOLUME_BYTES, rng.u64(1..));
    outcome(xoar.xoar(&["volume", "import", name, &xoar.file(name, &content)])).map(|_| content)
}

fn export(xoar: &Xoar, name: &str) -> Result<Vec<u8>> {
    let file = xoar.path(&format!("{name}.export"));
    outcome(xoar.xoar(&["volume", "export", name, &file]))?;
    Ok(fs::read(file)?)
}

fn snapshot([host, _]: &[Host; 2], rng: &mut Rng) -> Result<()> {
    let (old, new) = (import(host, "snapshot-a", rng)?, import(host, "snapshot-b", rng)?);
    for line in [
        "snapshot snapshot-a snapshot-old",
        "snapshot snapshot-b snapshot-new",
        "revert snapshot-a snapshot-new",
        "clone snapshot-old snapshot-clone",
        "delete snapshot-old",
        "delete snapshot-b",
    ] {
        run(host, &format!("volume {line}"))?;
    }
    assert!(export(host, "snapshot-a")? == new && export(host, "snapshot-clone")? == old);
    Ok(())
}

/// The second backup is an increment, and the other host recovers it.
fn backup([one, two]: &[Host; 2], rng: &mut Rng) -> Result<()> {
    let (content, folder) = (import(one, "backup", rng)?, one.path("backups"));
    let _ = fs::remove_dir_all(&folder);
    outcome(one.tiny_guest("backup").disk("backup,raw,xvda,rw").create(&[]))?;
    for _ in 0..2 {
        outcome(one.xoar(&["backup", "backup", &folder]))?;
    }
    outcome(two.xoar(&["recover", &folder]))?;
    assert!(export(two, "backup")? == content);
    Ok(())
}

fn resize([host, _]: &[Host; 2], rng: &mut Rng) -> Result<()> {
    let (content, memory) = (import(host, "resize", rng)?, rng.u64(9..=32));
    let guest = host.tiny_guest("resize").set("maxmem=32").set("maxvcpus=4");
    outcome(guest.disk("resize,raw,xvda,rw").create(&[]))?;
    run(host, &format!("mem-set resize {memory}"))?;
    run(host, "vcpu-set resize 3")?;
    run(host, "volume resize resize 1M")?;
    let guest = &json(host, "list resize")?[0];
    assert_eq!([&guest["memory_mib"], &guest["vcpus"]], [memory, 3], "{guest}");
    let grown = export(host, "resize")?;
    assert!(grown == [content, vec![0; (1 << 20) - VOLUME_BYTES]].concat());
    Ok(())
}

/// A spare is taken with a rule by name, which gives it a Gate.
fn manifest([host, _]: &[Host; 2], rng: &mut Rng) -> Result<()> {
    let config = "name='manifest'\ntype='pvh'\nkernel='tiny'\nmemory=8\nvif=['manifest=job']\n\
                  spares=1\nspare_ready='waiting for a key'";
    outcome(host.xoar(&["define", &host.file("manifest.cfg", config)]))?;
    let rules = [format!("tcp:{}.example.org:443", rng.u32(..)), "udp:192.0.2.0/24:53".into()];
    run(host, &format!("take manifest --as manifest-job --allow {}", rules[0]))?;
    run(host, &format!("network-allow manifest-job {}", rules[1]))?;
    let shown = run(host, "network-rules manifest-job")?;
    assert!(rules.iter().all(|rule| shown.contains(rule)), "{shown}");
    ensure!(run(host, "graph")?.contains("gate/manifest-job"), "it has no Gate");
    Ok(())
}

fn capture([host, _]: &[Host; 2], rng: &mut Rng) -> Result<()> {
    let (mark, file) = (format!("mark-{}", rng.u64(..)), host.path("capture.core"));
    outcome(host.tiny_guest("capture").extra(&mark).create(&[]))?;
    outcome(host.xoar(&["dump-core", "capture", &file]))?;
    assert!(memchr::memmem::find(&fs::read(file)?, mark.as_bytes()).is_some());
    Ok(())
}

fn private([host, _]: &[Host; 2], rng: &mut Rng) -> Result<()> {
    let secret = rng.u64(..).to_string();
    outcome(host.xoar(&["volume", "import", "private", &host.file("private", &secret)]))?;
    let keys = "class='private'\nimage='probe'\nfiles=['/key=private']\n\
                routes=['disk:*=private', 'ui:*=private']";
    let keys = format!("private={}", host.file("keys.cfg", keys));
    outcome(host.tiny_guest("private").set(&keys).create(&[]))?;
    let mut console = traveller::console(host, "private/private/keys");
    console.expect("probe ready");
    let (api, ask) = (Api::new(host), "cat /key");
    let upsets = api.upsets();
    console.type_line(ask);
    wait_for("the application's answer", || match run(host, "logs private/private/keys") {
        Ok(log) if log.contains(&secret) => Some(Ok(())),
        _ if api.upsets() > upsets => Some(Err(anyhow::anyhow!("its input may be lost"))),
        _ => None,
    })
}

/// A run writes to two disks, and every other one breaks a rule.
fn transaction([host, _]: &[Host; 2], rng: &mut Rng) -> Result<()> {
    let (disks, is_allowed) = (["transaction-a", "transaction-b"], rng.bool());
    disks
        .iter()
        .try_for_each(|name| run(host, &format!("volume clone system {name}")).map(drop))?;
    let script = "/etc/start.sh; await /dev/xvdb; mkdir /b; mount -t ext4 /dev/xvdb /b; \
                  echo new >/mnt/new; echo new >/b/new; umount /mnt /b; poweroff -f";
    let guest = host.guest("transaction").mount("/dev/xvda").set("transaction=1");
    let guest = guest.extra(&format!("rdinit=/bin/sh -- -c \"{script}\""));
    let guest = guest.disk("transaction-a,raw,xvda,rw").disk("transaction-b,raw,xvdb,rw");
    let rule = if is_allowed { "tx_deny=['write:/other']" } else { "tx_deny=['write:xvdb:/new']" };
    let created = outcome(guest.set(rule).create(&[]));

    let last = wait_for("the verdict", || {
        let all = host::list(host, &["tx", "list"]);
        let has_ended = |it: &Value| it["state"] == "committed" || it["state"] == "aborted";
        all.iter().all(has_ended).then(|| all.last().cloned().unwrap_or_default())
    });
    let has_file = disks.map(|name| {
        let file = host.path("transaction.ext4");
        insist(host, &["volume", "export", name, &file]);
        Output::of(Command::new("/sbin/e2fsck").args(["-fn", &file]), b"").ok();
        Output::of(Command::new("/sbin/debugfs").args(["-R", "cat new", &file]), b"").ok() == "new"
    });
    assert!(has_file == [false; 2] || is_allowed && has_file == [true; 2], "{has_file:?}: {last}");
    created?;
    assert_eq!(has_file[0], last["state"] == "committed", "{last}");
    ensure!(has_file[0] || !is_allowed && last.to_string().contains("against write"), "{last}");
    Ok(())
}

fn save(hosts @ [one, _]: &[Host; 2], _: &mut Rng) -> Result<()> {
    let file = one.path("save.saved");
    let _ = fs::remove_file(&file);
    let restore = || outcome(one.xoar(&["restore", &file])).map(drop);
    let there_and_back = || outcome(one.xoar(&["save", "save", &file])).and_then(|_| restore());
    travel(hosts, "save", there_and_back, || _ = restore())
}

fn migration(hosts @ [one, two]: &[Host; 2], _: &mut Rng) -> Result<()> {
    let there_and_back = || migrate(one, two).and_then(|()| migrate(two, one));
    travel(hosts, "migration", there_and_back, || panic!("the guest is on neither host"))
}

/// Whatever fails on the `journey`, the guest must be on one host or come back by the `rescue`, with
/// its memory and every write to its disk.
fn travel(
    hosts: &[Host; 2],
    name: &'static str,
    journey: impl FnOnce() -> Result<()>,
    rescue: impl Fn(),
) -> Result<()> {
    run(&hosts[0], &format!("volume create {name} 6M"))?;
    outcome(traveller::light(Traveller::describe(&hosts[0], name)).create(&[]))?;
    let mut guest = Traveller::settle(&hosts[0], name);
    guest.verify(4000);
    let travelled = journey();
    let home = wait_for("the guest to run on one host", || {
        let state = |host| {
            let mut guests = host::list(host, &["list"]).into_iter();
            guests.find(|it| it["name"] == name).map(|it| it["state"].clone())
        };
        let runs = |state: &Value| state == "running" || state == "blocked";
        match [state(&hosts[0]), state(&hosts[1])] {
            [None, None] => rescue(),
            [Some(state), None] if runs(&state) => return Some(&hosts[0]),
            [None, Some(state)] if runs(&state) => return Some(&hosts[1]),
            _ => {}
        }
        None
    });
    guest.meet(home);
    guest.check();
    travelled
}

/// One that is broken off in its hand-over is ended as the manual says, by asking again.
fn migrate(from: &Host, to: &Host) -> Result<()> {
    let once = || run(from, &format!("migrate migration {}", to.context_of("toolstack")));
    once().map(drop).inspect_err(|_| {
        wait_until("the migration to end", || {
            host::list(from, &["move", "list"]).is_empty() || once().is_ok()
        });
    })
}
