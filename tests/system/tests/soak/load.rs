//! Two Linux guests that must notice nothing: one verifies a disk under many requests at once, and
//! the other downloads without end while it writes numbered sectors and says which were flushed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use system_harness::{Guest, GuestBuilder, Host, WebServer, noise, seed};

use crate::api::Api;
use crate::host::{self, outcome};
use crate::verdict;

const SECTOR: usize = 512;
pub const LEDGER_BYTES: usize = 16 << 20;

/// How many of the sectors of the volume `ledger` the guest has been told are on the disk.
#[derive(Default)]
pub struct Ledger {
    acknowledged: usize,
    boots: usize,
}

impl Ledger {
    fn read_acknowledgements(&mut self, console_log: &Path) {
        let log = String::from_utf8_lossy(&std::fs::read(console_log).unwrap()).into_owned();
        let number = |line: &str| line.split_once("flushed ")?.1.split_once('.')?.0.parse().ok();
        let last: Option<usize> = log.lines().filter_map(number).max();
        assert!(last >= Some(self.acknowledged), "the guest has written nothing");
        self.acknowledged = last.unwrap() + 1;
    }

    /// Each boot's guest goes on after the last sector that was acknowledged, so none is written
    /// again.
    pub fn check(&self, host: &Host) {
        let file = host.home().join("ledger.export");
        host::insist(host, &["volume", "export", "ledger", file.to_str().unwrap()]);
        let bytes = std::fs::read(file).unwrap();
        assert_eq!(bytes.len(), LEDGER_BYTES);
        for (number, sector) in bytes.chunks(SECTOR).take(self.acknowledged).enumerate() {
            assert_eq!(
                String::from_utf8_lossy(sector),
                format!("{number:0SECTOR$}"),
                "a lost write"
            );
        }
        println!("all {} acknowledged sectors are there", self.acknowledged);
    }
}

pub struct Load {
    verifier: Guest,
    writer: Guest,
    server: WebServer,
    console_log: PathBuf,
}

fn start(host: &Host, name: &str, describe: impl Fn(GuestBuilder) -> GuestBuilder) -> Guest {
    let guest = || describe(host.guest(name));
    let api = Api::new(host);
    api.despite_upsets(|| outcome(guest().create(&[])), || api.remove(name));
    let mut guest = guest().attach();
    guest.run("await /dev/xvda").ok();
    guest
}

/// BusyBox's shell would take a job's end, while it waits for a line, for the end of its input.
fn detach(guest: &mut Guest, command: &str) {
    guest.run(&format!("( ({command}) & )")).ok();
}

impl Load {
    pub fn start(host: &Host, ledger: &mut Ledger) -> Self {
        ledger.boots += 1;
        let [verified, name] =
            ["verified", "writer"].map(|name| format!("{name}-{}", ledger.boots));
        let create = || outcome(host.xoar(&["volume", "create", &verified, "6M"]));
        Api::new(host).despite_upsets(create, || drop(host.xoar(&["volume", "delete", &verified])));
        let mut verifier = start(host, &verified, |guest| {
            guest.set("ramdisk='verifier'").disk(&format!("{verified},raw,xvda,rw"))
        });
        let mut writer = start(host, &name, |guest| guest.disk("ledger,raw,xvda,rw").vif(""));

        verifier.begin("block-verifier /dev/xvda 10000 </dev/hvc0");
        let server = WebServer::paced(host, noise(1 << 18, seed().into()), Duration::from_secs(2));
        detach(&mut writer, &format!("wget -q -O - {} | sha256sum >/tmp/sum", WebServer::URL));
        let (first, end) = (ledger.acknowledged, LEDGER_BYTES / SECTOR);
        let write =
            "printf %0512d $n | dd of=/dev/xvda bs=512 seek=$n conv=notrunc,fsync 2>/dev/null";
        let each =
            format!("{write} || touch /tmp/failed; echo \"flushed $n.\"; sleep 4; n=$((n+1))");
        let all = format!("n={first}; until [ -e /tmp/stop -o $n = {end} ]; do {each}; done");
        detach(&mut writer, &format!("{all}; touch /tmp/stopped"));
        Self {
            verifier,
            writer,
            server,
            console_log: host.home().join(format!("{name}.console.log")),
        }
    }

    /// Checks all that a power cut would take away. The download and the writes go on.
    pub fn check(&mut self) {
        verdict::check(|| {
            self.verifier.type_line("stop");
            println!("{}", self.verifier.finish().ok());
        });
        verdict::check(|| self.writer.run("[ ! -e /tmp/failed ] && pidof wget").ok());
        let errors = "! dmesg | grep -Ei 'I/O error|disabled for further use'";
        for guest in [&mut self.verifier, &mut self.writer] {
            verdict::check(|| guest.run(errors).ok());
        }
    }

    /// The power has failed.
    pub fn lose(self, ledger: &mut Ledger) {
        ledger.read_acknowledgements(&self.console_log);
    }

    pub fn finish(mut self, host: &Host, ledger: &mut Ledger) {
        verdict::check(|| {
            let checksum = self.server.finish();
            let wait = "until [ -e /tmp/stopped -a -s /tmp/sum ]; do sleep 1; done";
            self.writer.run(&format!("touch /tmp/stop; {wait}; [ ! -e /tmp/failed ]")).ok();
            assert_eq!(self.writer.run("cut -d' ' -f1 /tmp/sum").ok(), checksum, "the download");
            println!("downloaded {} MiB", self.server.sent() >> 20);
        });
        for guest in [&self.verifier, &self.writer] {
            Api::new(host).remove(guest.name());
        }
        ledger.read_acknowledgements(&self.console_log);
    }
}
