//! Runs the manual's examples that need a host, line by line from the Markdown.
//!
//! The README's example boots the one lab, and its last line is kept until the others have run.

mod desk;

use desk::Desk;
use manual::Runner;
use system_harness::wait_until;

const LEAVE: &str = "\x1d";

/// For the guest of each config: what its console shows, and the line that is typed in reply.
const DIALOGUES: [(&str, &[(&str, &str)]); 5] = [
    ("demo.cfg", &[("guest: ready", "echo $((6 * 7))nd"), ("42nd", LEAVE)]),
    ("hello.cfg", &[("Type a line", "hello")]),
    ("demo-private.cfg", &[("sshd has the host key", LEAVE)]),
    ("demo-hvm.cfg", &[("Loading Debian's kernel", LEAVE)]),
    (
        "demo-manifest.cfg",
        &[
            ("guest: ready", "ping -c 1 10.0.2.1"),
            ("1 packets received", "nslookup other.test 10.0.2.1"),
            ("NXDOMAIN", LEAVE),
        ],
    ),
];

/// A part of a line, and a part of what that line must print.
const ANSWERS: [(&str, &str); 12] = [
    ("network-log", "other.test"),
    ("lab up", "public-cloud is ready"),
    ("service status", "timer 60s"),
    ("audit exposed", " demo "),
    ("curl", r#""name":"demo""#),
    ("xoar list", "demo "),
    ("network-list", "/backend/vif/"),
    ("volume list", "web-root"),
    ("vncviewer", "RFB 003.008"),
    ("demo-install.cfg", "committed"),
    ("logs private/", "in /keys/host is private"),
    ("tx diff", "/usr/local/bin/hello"),
];

/// Gives the desk what the pages take for granted, and fills in their blanks.
fn prepare(desk: &Desk, line: &str) -> String {
    let address = || desk.run("xoar context list | grep ^lab- | grep -o '127.0.0.1:[0-9]*'").ok();
    if line.contains("audit exposed") {
        let links = "xoar audit log --vm demo --kind link | grep netback";
        wait_until("the guest's link to reach the database", || desk.run(links).status == 0);
    } else if line.starts_with("curl") {
        desk.run("cp .local/state/xoar/lab/credentials/toolstack/{ca.pem,admin.*} .").ok();
        assert!(line.contains("ADDRESS:443"), "{line} would not reach the lab");
        return line.replace("ADDRESS:443", &address());
    } else if line.contains("context add") {
        desk.run(
            "cd .local/state/xoar; mkdir credentials; cp -r lab/credentials credentials/my-host",
        )
        .ok();
        return line.replace("192.0.2.10:443", &address());
    } else if line.contains("debian.qcow2") {
        // `operator` imports a whole Debian.
        desk.run("qemu-img convert -O qcow2 out/parts/bin/hello debian.qcow2").ok();
    } else if line.starts_with("xoar service") {
        return line.replace("[NAME]", "NAME").replace("NAME", "blkback");
    }
    line.into()
}

fn run(desk: &Desk, line: &str) -> String {
    if !line.contains("create -c") {
        return desk.run(line).ok();
    }
    let (_, dialogue) = DIALOGUES.iter().find(|(file, _)| line.contains(file)).expect(line);
    let mut terminal = desk.open(line);
    for (shown, reply) in *dialogue {
        terminal.expect(shown);
        terminal.type_line(reply);
    }
    terminal.finish().ok()
}

#[test]
fn the_manuals_examples_run_on_a_lab_host() {
    let mut lines = Vec::from_iter(Runner::Lab.examples().iter().flat_map(|it| it.commands()));
    lines.sort_by_key(|line| line.contains("lab down"));
    for (part, _) in ANSWERS {
        assert!(lines.iter().any(|line| line.contains(part)), "no example has {part}");
    }
    let desk = Desk::new();
    for line in lines {
        println!("$ {line}");
        let printed = run(&desk, &prepare(&desk, &line));
        for (_, answer) in ANSWERS.iter().filter(|(part, _)| line.contains(part)) {
            assert!(printed.contains(answer), "{line}:\n{printed}");
        }
    }
    assert!(desk.run("xoar lab status").fails().contains("no lab runs"));
}
