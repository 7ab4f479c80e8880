//! An unmodified `sshd` whose host key is in the SSH agent.

use std::fs;
use std::process::Command;

use system_harness::{Output, Shell, Xoar, repository, wait_until};

use crate::DESK;
use crate::desk::{console, contains};

const ADDRESS: &str = "10.0.2.120";
const AGENT: &str = "private/web/keys";

/// The overrides that make the example into `web`.
fn web() -> Vec<String> {
    let extra = format!("extra+=\" {} address={ADDRESS}/24\"", system_harness::SHORTCUTS);
    let file = repository("configs/guests/demo-private.cfg").display().to_string();
    vec![file, "name=web".into(), extra]
}

fn run(host: &Xoar, command: &str, more: &[&str]) -> Output {
    let web = web();
    host.xoar(&[&[command], &Vec::from_iter(web.iter().map(String::as_str))[..], more].concat())
}

/// Waits for `sshd`, and lets the user in.
fn admit_user(host: &Xoar) -> Shell {
    console(host, "web").expect("guest: sshd has the host key");
    let mut shell = console(host, "web");
    shell.await_guest();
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

/// Returns the public key, and all that would give the private one away: its seed, the two halves
/// of the seed's hash that signing uses, and the lines of its file that hold the seed.
fn key_material() -> (Vec<u8>, Vec<Vec<u8>>) {
    let filter = |script: &str| {
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", script]).env("KEY", DESK.path("host")).output().unwrap();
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
    let text = DESK.read("host");
    let line = text.split(|byte| *byte == b'\n').nth(4).unwrap();
    let secrets = [&seed[..16], &seed[16..], &hash[1..31], &hash[32..], &line[6..46]];
    (public.into(), secrets.map(Vec::from).into())
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn ssh_logs_in_and_the_host_key_is_nowhere_in_the_guests_memory_or_disk() {
    let host = &DESK.hosts[0];
    run(host, "create", &["disk=['web-disk,raw,xvda,rw']", "extra+=' mount=/dev/xvda'"]).ok();
    let mut shell = admit_user(host);
    log_in(host);
    // Each change of the session's keys takes another signature.
    let rekeyed = DESK.ssh(host, ADDRESS, &["-o", "RekeyLimit=64K"], "yes | head -c 300000");
    assert_eq!(rekeyed.ok().len(), 299_999);
    console(host, AGENT).expect("signatures so far: 3");
    let agent = "export SSH_AUTH_SOCK=/run/key-agent.sock";
    shell.run(&format!("{agent}; ssh-add -T /etc/ssh/host.pub")).ok();
    shell.run(&format!("{agent}; ssh-add -D")).fails();
    assert_eq!(shell.run("stat -c %a /run/key-agent.sock").ok(), "700");
    shell.run("cp /etc/ssh/host.pub /mnt; sync").ok();

    let (public, secrets) = key_material();
    let search = || {
        let [core, disk] = ["web.core", "web.disk"].map(|name| DESK.path(name));
        [&core, &disk].iter().for_each(|file| _ = fs::remove_file(file));
        host.xoar(&["dump-core", "web", &core]).ok();
        host.xoar(&["volume", "export", "web-disk", &disk]).ok();
        let [core, disk] = [core, disk].map(|file| fs::read(file).unwrap());
        assert!(contains(&core, &public) && contains(&disk, &DESK.read("host.pub")[..60]));
        [core, disk].map(|bytes| secrets.iter().filter(|it| contains(&bytes, it)).count())
    };
    assert_eq!(search(), [0, 0]);

    // The same search finds a key that the guest does have.
    let text = String::from_utf8(DESK.read("host")).unwrap().replace('\n', "\\n");
    shell
        .run(&format!(
            "printf -- '{text}' >/mnt/key; sync; grep -v ^- /mnt/key | base64 -d >/tmp/key"
        ))
        .ok();
    assert_eq!(search(), [3, 1]);

    host.xoar(&["dump-core", AGENT, &DESK.path("agent.core")]).fails();
    host.xoar(&["service", "dump-core", AGENT, &DESK.path("agent.core")]).fails();
    wait_until("the link's record", || {
        let links = host.xoar(&["audit", "log", "--vm", AGENT, "--kind", "link"]).stdout;
        links.lines().any(|line| line.contains(" web") && line.contains(AGENT))
    });
    host.xoar(&["destroy", "web"]).ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_agent_starts_stops_is_stored_and_moves_with_its_guest() {
    let [one, two] = &DESK.hosts;
    let has_agent = |host: &Xoar| host.xoar(&["graph", "--json"]).ok().contains("private/");
    run(one, "define", &[]).ok();
    assert!(one.xoar(&["volume", "delete", "web-host-key"]).fails().contains("web"));
    one.xoar(&["start", "web"]).ok();
    drop(admit_user(one));
    assert!(has_agent(one) && one.guest_names() == ["web"]);
    log_in(one);

    one.xoar(&["destroy", AGENT]).ok();
    log_in(one);

    let file = DESK.path("web.saved");
    one.xoar(&["save", "web", &file]).ok();
    assert!(!has_agent(one));
    one.xoar(&["restore", &file]).ok();
    log_in(one);

    one.xoar(&["migrate", "web", &two.context_of("toolstack")]).ok();
    assert!(!has_agent(one));
    log_in(two);

    // It is stored there, with the name that its key's volume has got.
    two.xoar(&["shutdown", "--wait", "web"]).ok();
    assert!(!has_agent(two));
    two.xoar(&["start", "web"]).ok();
    drop(admit_user(two));
    log_in(two);
    two.xoar(&["destroy", "web"]).ok();
}
