//! The `xoar` command against the default host, used the way `xl` is.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};

use system_harness::{GATEWAY, Host, Output, Shared, WebServer, noise, part, sha256, wait_for};

static HOST: Shared = Shared::new(|| Host::lab("configs/hosts/public-cloud").boot());

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn xoar(line: &str) -> Output {
    HOST.xoar(&words(line))
}

#[test]
fn the_service_vms_are_given_at_most_256_mib_and_the_nic_vm_36_more() {
    let services = HOST.json(&["list", "--services"]);
    let services = services.as_array().unwrap();
    let mut classes: Vec<_> = services.iter().map(|vm| vm["class"].as_str().unwrap()).collect();
    classes.sort_unstable();
    assert_eq!(
        classes,
        words("blkback builder console netback nic toolstack xenstore-logic xenstore-state")
    );
    let listed: u64 = services.iter().map(|vm| vm["memory_mib"].as_u64().unwrap()).sum();
    assert!(listed <= 256 + 36, "{listed} MiB");
    // Xen's own account, which no rounding by the Toolstack touches.
    let held = HOST.json(&["info"])["memory"]["service_kib"].as_u64().unwrap();
    assert!((1..=(256 + 36) << 10).contains(&held), "{held} KiB");
}

#[test]
fn list_info_and_domid_print_what_xl_prints() {
    HOST.guest("listed").create(&["-p"]).ok();
    let domid = xoar("domid listed").ok();
    let list = xoar("li").ok();
    let [header, row] = list.lines().collect::<Vec<_>>()[..] else { panic!("{list}") };
    assert_eq!(words(header), ["Name", "ID", "Mem", "VCPUs", "State", "Time(s)"]);
    assert_eq!(words(row), ["listed", &domid, "192", "1", "--p---", "0.0"]);
    assert_eq!(xoar(&format!("domname {domid}")).ok(), "listed");
    assert_eq!(xoar("wait listed --timeout 0.2").status, 124);

    let graph = xoar("graph").ok();
    let row = graph.lines().map(words).find(|row| row[0] == "listed").expect(&graph);
    assert!(row[3] == "toolstack" && row[4].contains("xenstore-state"), "{graph}");
    assert!(xoar("graph --format dot").ok().contains(&format!("d{domid} -> ")));
    assert!(xoar("graph --format svg").ok().contains(">listed</text>"));

    xoar(&format!("dest {domid}")).ok();
    let waited = xoar("wait listed");
    assert_eq!((waited.status, waited.stdout.trim()), (4, "destroyed"));
    let missing = xoar("--json domid listed");
    assert!(
        missing.status == 1 && missing.stdout.contains(r#""kind": "not_found""#),
        "{missing:?}"
    );

    let info = xoar("info").ok();
    for key in ["xen_version", "xen_source", "nr_cpus", "total_memory", "free_memory", "virt_caps"]
    {
        assert!(
            info.lines().map(words).any(|line| line.len() > 2 && line[..2] == [key, ":"]),
            "{info}"
        );
    }
    assert!(xoar("dmesg").ok().contains("(XEN) "));
}

#[test]
fn a_console_is_left_by_its_key_and_captured_after_the_end() {
    let mut guest = HOST.guest("talker").start();

    // `script` gives the command a terminal.
    let mut terminal = Command::new("script");
    let typescript = HOST.file("typescript", "");
    terminal.args([
        "--quiet",
        "--flush",
        "--return",
        "--command",
        r#""$XOAR" console talker"#,
        &typescript,
    ]);
    terminal.env("XOAR", part("bin/xoar")).env("XOAR_HOME", HOST.home()).env("SHELL", "/bin/sh");
    let mut terminal = terminal.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut keys = terminal.stdin.take().unwrap();
    let shown = |text| wait_for(text, || std::fs::read_to_string(&typescript).ok()?.find(text));
    shown("guest: ready");
    keys.write_all(b"echo $((6 * 7))nd\r").unwrap();
    shown("42nd");
    keys.write_all(b"\x1d").unwrap();
    assert!(wait_for("Ctrl-] to end the console", || terminal.try_wait().unwrap()).success());
    assert!(guest.run("echo still here").ok().ends_with("still here"));

    guest.run(r"printf 'be\033]0;title\007fore \033[2J\033[31mred\r\302\233 after\n'").ok();
    xoar("wait talker --for 42nd --timeout 60").ok();
    xoar("shu -a -w").ok();
    assert_eq!(xoar("wait talker").ok(), "poweroff");
    assert!(xoar("wait talker --for never").fails().contains("ended before"));
    let captured = xoar("console talker").ok();
    assert!(
        captured.contains("guest: ready") && captured.contains("system poweroff"),
        "{captured}"
    );
    // Only the console itself passes escape sequences on.
    assert!(captured.contains("\x1b[31mred"));
    let logs = xoar("logs talker").ok();
    assert!(logs.contains("before red after\n"), "{logs}");
    for text in [logs, xoar("--json logs talker").ok()] {
        assert!(!text.contains(|c: char| c.is_control() && !"\n\t".contains(c)), "{text:?}");
    }
    assert!(!HOST.serial().contains("31mred"));
    // Stopping "all" reached no service VM.
    assert_eq!(HOST.json(&["list", "--services"]).as_array().unwrap().len(), 8);
}

#[test]
fn a_guest_reaches_only_the_ports_that_are_forwarded_and_its_crash_is_told() {
    let body = noise(1 << 20, 1);
    let checksum = sha256(&body);
    let _server = WebServer::new(&HOST, body);
    let private = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    private.set_nonblocking(true).unwrap();
    let port = private.local_addr().unwrap().port();

    let mut guest = HOST.guest("caller").vif("bridge=xenbr0").start();
    assert!(
        guest.run(&format!("wget -qO- {} | sha256sum", WebServer::URL)).ok().starts_with(&checksum)
    );
    // In an unrestricted network, QEMU's own address leads to every port on loopback.
    for address in [GATEWAY, "10.0.2.2"] {
        let _ = guest.run(&format!("timeout 5 nc {address} {port}"));
        assert!(private.accept().is_err(), "the guest reached loopback through {address}");
    }

    let vifs = xoar("network-list caller").ok();
    assert_eq!(words(vifs.lines().nth(1).expect(&vifs))[3..5], ["0", "4"], "{vifs}");
    xoar("block-attach caller target=demo-disk vdev=xvdb access=ro").ok();
    let disks = xoar("block-list caller").ok();
    let row = words(disks.lines().nth(1).expect(&disks));
    assert_eq!([row[0], row[2], row[3]], ["51728", &guest.domid().to_string(), "4"], "{disks}");

    guest.type_line("echo c >/proc/sysrq-trigger");
    let waited = xoar("wait caller");
    assert_eq!((waited.status, waited.stdout.trim()), (3, "crash"));
}

#[test]
fn a_volume_comes_back_as_it_went_in() {
    let content = noise(300_001, 2);
    Output::of(&mut HOST.command(&words("volume import piped -")), &content).ok();
    assert!(xoar("volume import piped Makefile").fails().contains("exists"));
    xoar("volume clone piped copy").ok();
    xoar("volume resize copy 1M").ok();
    let listing = xoar("volume list").ok();
    let is_copy = |row| matches!(words(row)[..], ["copy", "1M", "blkback", "thin", _, "-"]);
    assert!(listing.lines().any(is_copy), "{listing}");

    let file = HOST.file("exported", "");
    HOST.xoar(&["volume", "export", "copy", &file]).ok();
    let mut expected = content;
    expected.resize(1 << 20, 0);
    assert!(std::fs::read(file).unwrap() == expected);
    xoar("volume delete copy").ok();
    xoar("volume delete piped").ok();
    assert!(xoar("volume export copy -").fails().contains("no volume"));
}

#[test]
fn a_toolstack_that_another_authority_signed_is_not_trusted() {
    let other = HOST.home().join("other");
    let (iso, folder) = (HOST.file("other.iso", ""), other.to_str().unwrap());
    HOST.xoar(&["image", "configs/hosts/public-cloud", "-o", &iso, "--credentials", folder]).ok();
    std::fs::remove_file(iso).unwrap();
    // The Toolstack would accept these. Only the client can refuse.
    let mixed = other.join("toolstack");
    for name in ["admin.pem", "admin.key"] {
        std::fs::copy(HOST.home().join("lab/credentials/toolstack").join(name), mixed.join(name))
            .unwrap();
    }
    let contexts = HOST.json(&["context", "list"]);
    let address = contexts[0]["address"].as_str().unwrap();
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    HOST.xoar(&["context", "add", "mixed", address, mixed.to_str().unwrap()]).ok();
    assert!(xoar("--context mixed list").fails().contains("no secure connection"));
    xoar("list").ok();
}

#[test]
fn a_second_lab_in_one_folder_is_refused_and_harms_nothing() {
    assert!(xoar("lab up").fails().contains("already runs"));
    xoar("lab status").ok();
    xoar("list").ok();
}
