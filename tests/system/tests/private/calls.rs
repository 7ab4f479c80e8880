//! An application's calls, with an honest guest and with one that has been taken over.

use system_harness::{Guest, Xoar, wait_until};

use crate::DESK;
use crate::desk::{PRIVATE_KEYS, Probe, SECRET};

fn domid(host: &Xoar, vm: &str) -> Option<u64> {
    let graph = host.json(&["graph"]);
    graph["nodes"].as_array()?.iter().find(|node| node["name"] == vm)?["domid"].as_u64()
}

fn serve(guest: &mut Guest) {
    guest.run("(xoar-host probe &)").ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_decoy_in_the_guest_is_never_opened_until_one_route_changes() {
    let host = &DESK.hosts[0];
    let decoy =
        "mkdir /keys; printf decoy >/keys/host; printf other >/keys/other; printf own >/tmp/own";
    let mut guest = DESK.with_probe("decoy", PRIVATE_KEYS).start();
    guest.run(decoy).ok();
    // With this, any read of a file moves its time of access.
    guest.run("mount -o remount,strictatime /; touch -t 200001010000 /keys/*").ok();
    let accessed = |guest: &mut Guest| guest.run("stat -c %X /keys/*").ok();
    let before = accessed(&mut guest);
    assert!(guest.run("xoar-host other").fails().contains("it has: probe"));
    serve(&mut guest);
    let mut probe = Probe::of(host, "decoy");
    for path in ["/keys/host", "/tmp/../keys/host", "//keys/./host", "/../keys/x/../host"] {
        assert_eq!(probe.ask(&format!("cat {path}")), format!("Ok({SECRET:?})"));
    }
    assert_eq!(probe.ask("cat /tmp/../keys/other"), "Err(NotFound)");
    assert_eq!(probe.ask("cat keys/host"), "Err(BadPath)");
    assert_eq!(probe.ask("put /tmp/../keys/host text"), "Err(ReadOnly)");
    assert_eq!(probe.ask("cat /keys/../tmp/own"), r#"Ok("own")"#);
    assert_eq!(accessed(&mut guest), before);
    assert_eq!(guest.run("cat /keys/host").ok(), "decoy");
    assert_ne!(accessed(&mut guest), before);
    drop(guest);

    let mut guest = DESK.with_probe("decoy", &PRIVATE_KEYS.replacen("private", "guest", 1)).start();
    guest.run(decoy).ok();
    serve(&mut guest);
    assert_eq!(Probe::of(host, "decoy").ask("cat /keys/host"), r#"Ok("decoy")"#);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn false_lengths_false_descriptors_and_silence_give_errors_and_leak_nothing() {
    let mut guest = DESK.with_probe("liar", PRIVATE_KEYS).start();
    let mut probe = Probe::of(&DESK.hosts[0], "liar");
    assert_eq!(probe.ask("cat /keys/host"), format!("Ok({SECRET:?})"));
    probe.ask("patience 100");
    assert_eq!(probe.ask("null 1"), "Err(NoHost)");
    probe.ask("patience 20000");
    guest.run("(lying-host serve probe /tmp/seen &)").ok();
    for (command, error) in [
        ("cat /lie/length", "FalseAnswer"),
        ("cat /lie/excess", "FalseAnswer"),
        ("put /lie/written few", "FalseAnswer"),
        ("cat /lie/descriptor", "FalseAnswer"),
        ("cat /lie/ready", "FalseAnswer"),
        ("cat /lie/kind", "FalseAnswer"),
        ("cat /lie/silence", "Silent"),
    ] {
        assert_eq!(probe.ask(command), format!("Err({error})"), "{command}");
        assert_eq!(probe.ask("cat /keys/host"), format!("Ok({SECRET:?})"));
        assert_eq!(probe.ask("cat /lie/none"), r#"Ok("honest")"#, "after {command}");
    }
    guest.run("grep -q /lie/silence /tmp/seen").ok();
    guest.run(&format!("grep -q -e {} -e /keys /tmp/seen", &SECRET[..8])).fails();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_guest_maps_nothing_of_its_application_and_a_third_guest_gets_no_link() {
    let host = &DESK.hosts[0];
    let mut own = DESK.with_probe("own", PRIVATE_KEYS).start();
    let mut third = host.guest("third").set("ramdisk='ssh-initrd'").start();
    let (application, mut probe) =
        (domid(host, "private/own/probe").unwrap(), Probe::of(host, "own"));
    assert!(third.run("xoar-host probe").fails().contains("it has: none"));
    for (guest, found, reached) in [
        (&mut own, "mapped 0 bound 0 channel true node true", "None Some(EINVAL)"),
        (&mut third, "mapped 0 bound 0 channel false node false", "Some(EPERM)"),
    ] {
        guest.run("insmod /modules/xen-gntdev.ko").ok();
        guest.type_line(&format!("lying-host reach {application}"));
        assert_eq!(guest.expect(" granted ").trim(), found);
        let grant = guest.expect("\r\n");
        let answer = probe.ask(&format!("reach {} {grant} 1", guest.domid()));
        assert!(answer.starts_with(&format!("Ok(\"{reached}")), "{answer}");
    }
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn no_guest_gets_the_volume_of_a_private_file() {
    let host = &DESK.hosts[0];
    let refused = |output: system_harness::Output| {
        let message = output.fails();
        assert!(message.contains("`secret` is a private file of keeper"), "{message}");
    };
    let keeper = || {
        let guest = DESK.with_probe("keeper", PRIVATE_KEYS);
        guest.set("kernel='tiny'").set("ramdisk=''").set("memory=8")
    };
    let uses = [
        "disk=['/dev/vg/secret,raw,xvda,ro']",
        "disk=['base=secret,vdev=xvda,target=copy']",
        "ramdisk=secret",
    ];
    uses.iter().for_each(|setting| refused(keeper().set(setting).create(&[])));
    keeper().create(&[]).ok();
    uses.iter().for_each(|setting| refused(host.tiny_guest("thief").set(setting).create(&[])));
    refused(host.xoar(&["block-attach", "keeper", "secret,raw,xvdb,ro"]));
    host.xoar(&["destroy", "keeper"]).ok();

    let is_closed = |setting: &str| {
        let message = host.tiny_guest("thief").set(setting).create(&[]).fails();
        assert!(message.contains("has been a private application's file"), "{message}");
    };
    uses.iter().for_each(|setting| is_closed(setting));
    is_closed("disk=['probe,raw,xvda,rw']");
    host.xoar(&["volume", "snapshot", "secret", "picture"]).ok();
    host.xoar(&["volume", "rename", "picture", "harmless"]).ok();
    is_closed("disk=['harmless,raw,xvda,ro']");

    host.xoar(&["volume", "import", "later", &DESK.path("secret")]).ok();
    let (disk, config) = ("disk=['later,raw,xvda,rw']", DESK.config_with_key("later"));
    host.tiny_guest("thief").set(disk).create(&[]).ok();
    assert!(host.xoar(&["create", &config]).fails().contains("`later` is a disk of thief"));
    host.xoar(&["destroy", "thief"]).ok();
    host.xoar(&["define", &config]).ok();
    is_closed(disk);

    // The guest is stored before its key has a volume.
    host.xoar(&["volume", "import", "public", &DESK.path("secret")]).ok();
    for arrival in [
        &["volume", "import", "later", &DESK.path("secret")][..],
        &["volume", "clone", "public", "later"],
        &["volume", "rename", "public", "later"],
    ] {
        host.xoar(&["volume", "delete", "--force", "later"]).ok();
        host.xoar(arrival).ok();
        is_closed(disk);
    }
    host.xoar(&["forget", "later"]).ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn calls_go_on_after_either_side_restarts() {
    let host = &DESK.hosts[0];
    let mut guest = DESK.with_probe("plain", PRIVATE_KEYS).start();
    serve(&mut guest);
    let mut probe = Probe::of(host, "plain");
    assert_eq!(probe.ask("put /tmp/note written"), r#"Ok("7")"#);
    assert_eq!(guest.run("cat /tmp/note").ok(), "written");
    assert_eq!(probe.ask("cat /tmp/absent"), "Err(Guest(2))");
    guest
        .run("(nc -l -p 7000 -e head -n 1 &); until netstat -ltn | grep -q :7000; do :; done")
        .ok();
    assert_eq!(probe.ask("greet 127.0.0.1:7000"), r#"Ok("greetings\n")"#);

    // The console ends a wait in the guest, and so does a second `xoar-host`, which the first yields to.
    probe.0.type_line("either /tmp/socket");
    probe.0.expect("waiting");
    assert_eq!(probe.ask("typed"), r#"Ok("typed\n")"#);
    probe.0.type_line("either /tmp/socket");
    probe.0.expect("waiting");
    serve(&mut guest);
    assert_eq!(probe.answer(), "Err(HostGone)");
    wait_until("one xoar-host", || guest.run("pidof xoar-host | wc -w").ok().ends_with('1'));
    assert_eq!(probe.ask("null 100"), r#"Ok("")"#);

    let crashed = domid(host, "private/plain/probe");
    probe.0.type_line("crash");
    wait_until("a new probe", || {
        domid(host, "private/plain/probe").is_some_and(|id| Some(id) != crashed)
    });
    host.xoar(&["rename", "plain", "renamed"]).ok();
    assert_eq!(Probe::of(host, "renamed").ask("cat /tmp/note"), r#"Ok("written")"#);
    host.xoar(&["rename", "renamed", "plain"]).ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_application_comes_back_with_a_reboot_and_from_a_backup() {
    let [one, two] = &DESK.hosts;
    let guest = DESK.with_probe("small", PRIVATE_KEYS).set("kernel='tiny'").set("ramdisk=''");
    guest.set("memory=8").create(&[]).ok();
    let (mut guest, first) = (one.guest("small").connect(), domid(one, "private/small/probe"));
    guest.type_line("r");
    wait_until("the next run", || {
        domid(one, "private/small/probe").is_some_and(|id| Some(id) != first)
            && one.xoar(&["logs", "private/small/probe"]).status == 0
    });
    let folder = DESK.path("backup");
    one.xoar(&["backup", "small", &folder]).ok();
    two.xoar(&["recover", &folder]).ok();
    let refusal = two.tiny_guest("thief").disk("secret,raw,xvda,ro").create(&[]).fails();
    assert!(refusal.contains("has been a private application's file"), "{refusal}");
    two.xoar(&["start", "small"]).ok();
    let _copy = two.guest("small").connect();
    for host in [one, two] {
        assert_eq!(Probe::of(host, "small").ask("cat /keys/host"), format!("Ok({SECRET:?})"));
    }
}
