//! P13: a guest with a manifest, beside another that is its DHCP server, router, resolver and server.

mod addresses;
mod names;

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use system_harness::{Guest, Host, Shared, part, wait_until};

/// The site's address on the link, and those that it has as the world beyond its router.
const ROUTER: &str = "192.0.2.1";
const SERVER: &str = "203.0.113.7";
const SERVER_6: &str = "2001:db8::1";
const JOB: &str = "192.0.2.20";
const RULES: [&str; 3] =
    ["tcp:*.example.org:443", "tcp:www.example.org:80", "tcp:db.example.org:5432"];

static HOST: Shared = Shared::new(|| {
    Host::lab("tests/hosts/guests").initrd_volume("site", &[part("bin/site-probe")]).boot()
});

struct Scene {
    site: Guest,
    job: Guest,
}

/// The job has its first rules, and the site has seen nothing.
fn scene() -> MutexGuard<'static, Scene> {
    static SCENE: LazyLock<Mutex<Scene>> = LazyLock::new(|| Mutex::new(Scene::start()));
    let mut scene = SCENE.lock().unwrap_or_else(PoisonError::into_inner);
    allow_only(&RULES);
    scene.site.run(": >/tmp/seen").ok();
    scene
}

fn allow_only(rules: &[&str]) {
    HOST.xoar(&[&["network-allow", "job", "--only"], rules].concat()).ok();
}

/// Waits until the job's log has each of these as `VERDICT DIRECTION PROTOCOL PEER PORT`.
#[track_caller]
fn assert_logged(lines: &[&str]) {
    let log =
        || Vec::from_iter(HOST.xoar(&["network-log", "job"]).ok().split_whitespace()).join(" ");
    let mut known = log();
    for line in lines {
        wait_until(&format!("`{line}` in {known}"), || {
            known.contains(&format!(" {line} ")) || {
                known = log();
                false
            }
        });
    }
}

/// Runs a command whose packets NetBack drops, until the job's log has that line.
#[track_caller]
fn is_dropped(guest: &mut Guest, command: &str, line: &str) {
    guest.run(&format!("({command} >/tmp/dropped 2>&1 & echo $! >/tmp/pid)")).ok();
    assert_logged(&[line]);
    guest.run("kill $(cat /tmp/pid); ! grep welcome /tmp/dropped").ok();
}

impl Scene {
    fn start() -> Self {
        HOST.xoar(&["bridge", "add", "name=sites", "uplink=no"]).ok();
        let site =
            HOST.guest("site").set("ramdisk='site'").vif("bridge=sites,permit=router dhcp-server");
        let site = site.address(ROUTER.parse().unwrap());
        let allowed = RULES.map(|rule| format!("job: {rule}"));
        let job = HOST
            .guest("job")
            .set("vif=['bridge=sites,manifest=job']")
            .set(&format!("allow={allowed:?}"));
        [&site, &job].iter().for_each(|guest| _ = guest.create(&[]).ok());
        let (mut site, mut job) = (site.attach(), job.attach());

        let leases = format!(
            "start {JOB}\\nend {JOB}\\nlease_file /tmp/leases\\nopt subnet 255.255.255.0\\nopt router {ROUTER}\\nopt dns {ROUTER}\\n"
        );
        site.run(&format!("printf '{leases}' >/tmp/dhcp; : >/tmp/leases; udhcpd -a 1 /tmp/dhcp"))
            .ok();
        site.run(&format!(
            "ip address add {SERVER}/32 dev lo; ip address add {SERVER_6}/64 dev eth0"
        ))
        .ok();
        site.run("mkdir /tmp/www; echo welcome >/tmp/www/page; httpd -h /tmp/www").ok();
        site.run(&format!(
            "(site-probe {SERVER} >>/tmp/seen &); until grep -q ready /tmp/seen; do sleep 0.1; done"
        ))
        .ok();
        job.run("await eth0; ip link set eth0 up; ip address add 2001:db8::2/64 dev eth0").ok();
        job.run(&format!(
            "udhcpc -q -T 1 -t 60 -n -s /etc/lease.sh && echo nameserver {ROUTER} >/etc/resolv.conf"
        ))
        .ok();
        Self { site, job }
    }

    /// What has arrived at the site since the last call.
    fn seen(&mut self) -> String {
        self.site.run("cat /tmp/seen; : >/tmp/seen").ok()
    }

    #[track_caller]
    fn reaches(&mut self, host: &str, port: u16) {
        assert_eq!(self.job.run(&format!("nc {host} {port}")).ok(), "welcome");
    }

    /// For a call that the Gate refuses, which it does at once.
    #[track_caller]
    fn misses(&mut self, host: &str, port: u16) {
        self.job.run(&format!("nc {host} {port}")).fails();
    }

    /// Opens a connection that sends what is written to the descriptor 7, and ends in `/tmp/echoed`.
    fn hold_open(&mut self, host: &str, port: u16) {
        let call = format!("nc {host} {port} </tmp/pipe >/tmp/echoed; echo ended >>/tmp/echoed");
        self.job
            .run(&format!(
                "rm -f /tmp/pipe /tmp/echoed; mkfifo /tmp/pipe; exec 7<>/tmp/pipe; ( ({call}) &)"
            ))
            .ok();
        self.await_echo("welcome");
    }

    fn await_echo(&mut self, word: &str) {
        self.job.run(&format!("until grep -qs {word} /tmp/echoed; do sleep 0.1; done")).ok();
    }
}
