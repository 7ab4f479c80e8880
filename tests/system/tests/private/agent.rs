//! An unmodified `sshd` whose host key is in the SSH agent.

use std::fs;
use std::process::Command;

use system_harness::traveller::console;
use system_harness::{Guest, Output, Xoar, repository, wait_until};

use crate::DESK;
use crate::desk::contains;

const ADDRESS: &str = "10.0.2.120";
const AGENT: &str = "private/web/keys";

/// The overrides that make the example into `web`.
fn web() -> Vec<String> {
    let extra = format!("extra+=\" {} address={ADDRESS}/24\"", system_harness::SHORTCUTS);
    let file = repository("configs/guests/demo-private.cfg").display().to_string();
    // The lab's gateway remembers which MAC has the address.
    vec![
        file,
        "name=web".into(),
        "memory=128".into(),
        "vif=['mac=00:16:3e:00:01:20']".into(),
        extra,
    ]
}

fn run(host: &Xoar, command: &str, more: &[&str]) -> Output {
    let web = web();
    host.xoar(&[&[command], &Vec::from_iter(web.iter().map(String::as_str))[..], more].concat())
}

/// Runs a command that carries all of the guest's memory, which on a busy machine outlasts the
/// harness's deadline. `xoar` itself gives up if the host falls silent.
#[track_caller]
fn carry(host: &Xoar, arguments: &[&str]) {
    let output = host.command(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Waits for `sshd`, and lets the user in.
fn admit_user(host: &Xoar) -> Guest {
    console(host, "web").expect("guest: sshd has the host key");
    let mut shell = host.guest("web").attach();
    let user = String::from_utf8(DESK.read("user.pub")).unwrap();
    shell.run(&format!("echo '{}' >/root/.ssh/authorized_keys", user.trim())).ok();
    shell
}

#[track_caller]
fn log_in(host: &Xoar) {
    let mut agent = console(host, AGENT);
    agent.expect("listening on");
    assert_eq!(DESK.ssh(host, ADDRESS, &[], "echo $((6 * 7))").ok(), "42");
    agent.expect("signatures so far: 1");
}

/// Returns all that would give a key away: its seed, the two halves
/// of the seed's hash that signing uses, and a line of its file that holds part of the seed.
fn secrets_of(key: &str) -> [Vec<u8>; 5] {
    let filter = |script: &str| {
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", script]).env("KEY", DESK.path(key)).output().unwrap();
        assert!(output.status.success());
        output.stdout
    };
    let binary = filter(r#"grep -v ^- "$KEY" | base64 -d"#);
    // Its fields have fixed sizes up to the comment. The public key follows the seed.
    let (seed, public) = (&binary[161..193], &binary[193..225]);
    assert_eq!(public, &binary[62..94]);
    let hash = filter(
        r#"grep -v ^- "$KEY" | base64 -d | tail -c +162 | head -c 32 | openssl sha512 -binary"#,
    );
    let text = DESK.read(key);
    let line = text.split(|byte| *byte == b'\n').nth(4).unwrap();
    let secrets = [&seed[..16], &seed[16..], &hash[1..31], &hash[32..], &line[6..46]];
    secrets.map(Vec::from)
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn ssh_logs_in_and_the_host_key_is_nowhere_in_the_guests_memory_or_disk() {
    let host = &DESK.hosts[0];
    run(host, "create", &["disk=['web-disk,raw,xvda,rw']", "extra+=' mount=/dev/xvda'"]).ok();
    let mut shell = admit_user(host);
    log_in(host);
    // Each change of the session's keys takes another signature. With less than a window of 2 MiB,
    // the server could end the session before the client has changed them.
    let rekeyed = DESK.ssh(host, ADDRESS, &["-o", "RekeyLimit=256K"], "yes | head -c 2500000");
    assert_eq!(rekeyed.ok().len(), 2_499_999);
    console(host, AGENT).expect("signatures so far: 3");
    let agent = "export SSH_AUTH_SOCK=/run/key-agent.sock";
    shell.run(&format!("{agent}; ssh-add -T /etc/ssh/host.pub")).ok();
    shell.run(&format!("{agent}; ssh-add -D")).fails();
    assert_eq!(shell.run("stat -c %a /run/key-agent.sock").ok(), "700");

    // The guest gets the user's key, to show that the search finds one that is there.
    let text = String::from_utf8(DESK.read("user")).unwrap().replace('\n', "\\n");
    shell.run(&format!("printf -- '{text}' >/mnt/key; sync")).ok();
    shell.run("grep -v ^- /mnt/key | base64 -d >/tmp/key").ok();
    let [core, disk] = ["web.core", "web.disk"].map(|name| DESK.path(name));
    carry(host, &["dump-core", "web", &core]);
    host.xoar(&["volume", "export", "web-disk", &disk]).ok();
    let searched = [core, disk].map(|file| fs::read(file).unwrap());
    let found = |key| {
        let secrets = secrets_of(key);
        searched.each_ref().map(|bytes| secrets.iter().filter(|it| contains(bytes, it)).count())
    };
    assert_eq!([found("host"), found("user")], [[0, 0], [3, 1]]);

    host.xoar(&["dump-core", AGENT, &DESK.path("agent.core")]).fails();
    host.xoar(&["service", "dump-core", AGENT, &DESK.path("agent.core")]).fails();
    wait_until("the link's record", || {
        let links = host.xoar(&["audit", "log", "--vm", AGENT, "--kind", "link"]).stdout;
        links.lines().any(|line| line.contains(" web") && line.contains(AGENT))
    });
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_agent_starts_stops_is_stored_and_moves_with_its_guest() {
    let [one, two] = &DESK.hosts;
    let has_agent = |host: &Xoar| host.xoar(&["graph", "--json"]).ok().contains("private/");
    run(one, "define", &[]).ok();
    assert!(one.xoar(&["volume", "delete", "web-host-key"]).fails().contains("web"));
    one.xoar(&["start", "web"]).ok();
    let _here = admit_user(one);
    assert!(has_agent(one) && one.guest_names() == ["web"]);
    log_in(one);

    one.xoar(&["destroy", AGENT]).ok();
    log_in(one);

    let file = DESK.path("web.saved");
    carry(one, &["save", "-c", "web", &file]);
    let mut agent = console(one, AGENT);
    (0..2).for_each(|_| _ = agent.expect("listening on"));
    assert_eq!(DESK.ssh(one, ADDRESS, &[], "echo goes on").ok(), "goes on");
    carry(one, &["save", "web", &file]);
    assert!(!has_agent(one));
    carry(one, &["restore", &file]);
    log_in(one);

    carry(one, &["migrate", "web", &two.context_of("toolstack")]);
    assert!(!has_agent(one));
    log_in(two);
    let stop = "servers=$(pidof xoar-host) && kill $servers && for pid in $servers; do \
        while grep -qs 'State:.[^Z]' /proc/$pid/status; do sleep 0.1; done; done && \
        ! dmesg | grep -E 'BUG|WARNING'";
    DESK.ssh(two, ADDRESS, &[], stop).ok();

    // It is stored there, with the name that its key's volume has got.
    two.xoar(&["shutdown", "--wait", "web"]).ok();
    assert!(!has_agent(two));
    two.xoar(&["start", "web"]).ok();
    let _there = admit_user(two);
    log_in(two);
}
