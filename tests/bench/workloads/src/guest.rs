//! The workloads that run in the guest of `tests/bench/guest`, timed by that guest's clock.

use std::time::Duration;

use system_harness::{Shell, part};

use crate::control::GUEST;
use crate::figure::number_after;
use crate::{Figure, Load, Peer, Recorder, Sizes, ab};

/// The paper's sizes take hours in the emulator.
const PATIENCE: Duration = Duration::from_secs(24 * 3600);
const FORGET_CACHES: &str = "sync; echo 3 >/proc/sys/vm/drop_caches";
const WGET: &str = "/bin/wget --no-verbose --tries=1 --timeout=300";
const MIB: f64 = (1 << 20) as f64;

pub struct Bench<'a> {
    pub guest: &'a mut Shell,
    pub peer: &'a Peer,
    pub sizes: &'a Sizes,
    pub recorder: &'a mut dyn Recorder,
}

impl Bench<'_> {
    #[track_caller]
    fn run(&mut self, command: &str) -> String {
        self.guest.begin(command);
        self.guest.finish_within(PATIENCE).ok()
    }

    /// Returns the command's output and its seconds. The console is quiet meanwhile, since
    /// carrying its text to this machine would be timed too.
    #[track_caller]
    fn timed(&mut self, command: &str) -> (String, f64) {
        self.run(&format!(
            "job() {{ read began _ </proc/uptime; {command} && read ended _ </proc/uptime && \
             echo @began $began @ended $ended; }}"
        ));
        let wait = if self.sizes.settles { "sleep 0.2;" } else { "" };
        self.recorder.measuring(true);
        self.run(&format!("{wait} job >/tmp/output 2>&1 || ! cat /tmp/output"));
        self.recorder.measuring(false);
        let output = self.run("cat /tmp/output");
        let seconds = number_after(&output, "@ended") - number_after(&output, "@began");
        (output, seconds)
    }

    /// Each configuration, up to the end of a `sync`, and then all of them together.
    pub fn postmark(&mut self) {
        let (mut all_transactions, mut all_seconds) = (0.0, 0.0);
        for &(files, transactions, folders) in self.sizes.postmark {
            let mut name = format!("postmark-{files}x{transactions}");
            let mut script = format!("set number {files}\\nset transactions {transactions}\\n");
            if folders > 0 {
                name += &format!("x{folders}");
                script += &format!("set subdirectories {folders}\\n");
            }
            self.run(&format!(
                "mkdir /mail; printf 'set location /mail\\n{script}run\\nquit\\n' >/tmp/script; \
                 postmark </dev/null >/dev/null; sync"
            ));
            let (report, seconds) = self.timed("postmark /tmp/script && sync");
            let count = |what: &str| {
                let line = report.lines().find(|line| line.contains(&format!(" {what} (")));
                number_after(&format!("@{}", line.unwrap_or_default()), "@")
            };
            assert!(!report.contains("Error") && !report.contains("out of files"), "{report}");
            assert!(
                count("created") > files.into() && count("created") == count("deleted"),
                "{report}"
            );
            // This fails if a file is left.
            self.run("rmdir /mail");
            let transactions = f64::from(transactions);
            self.recorder.record(Figure::rate(name, transactions / seconds, "transactions/s"));
            all_transactions += transactions;
            all_seconds += seconds;
        }
        let figure = Figure::rate("postmark", all_transactions / all_seconds, "transactions/s");
        self.recorder.record(figure.doing(all_transactions, "transaction"));
    }

    /// Downloads to nowhere, which checks the length, and to the disk, which checks every byte.
    pub fn wget(&mut self) {
        self.run(&format!("{WGET} -O /dev/null {}", self.peer.file(1).0));
        for (index, &mib) in self.sizes.downloads.iter().enumerate() {
            let size = if index == 0 { String::new() } else { format!("-{mib}") };
            self.download(&format!("wget-null{size}"), mib, "/dev/null");
            self.download(&format!("wget-disk{size}"), mib, "/download && sync");
            let (_, sum) = self.peer.file(mib);
            let found =
                self.run(&format!("{FORGET_CACHES}; md5sum </download; rm /download; sync"));
            assert_eq!(found, format!("{sum}  -"), "the download differs on the disk");
        }
    }

    /// Downloads to `target`, which may go on with a further command, and checks the length.
    pub fn download(&mut self, name: &str, mib: u32, target: &str) {
        let (log, seconds) = self.timed(&format!("{WGET} {} -O {target}", self.peer.file(mib).0));
        let bytes = u64::from(mib) << 20;
        assert!(log.contains(&format!("[{bytes}/{bytes}]")), "{log}");
        let figure = Figure::rate(name, f64::from(mib) / seconds, "MiB/s");
        self.recorder.record(figure.doing(mib.into(), "MiB"));
    }

    /// The rate of one download to nowhere, which must not break, from a second after its first
    /// byte. The window lasts until more has come.
    pub fn wget_for(&mut self, name: &str, window: Duration) {
        let sample = |label| {
            format!(
                "read now _ </proc/uptime; echo @{label} $now; sed s/wchar/@{label}-bytes/ /proc/$!/io"
            )
        };
        // It also ends when wget gives up.
        let more = r#"while grep -qx "$seen" /proc/$!/io; do sleep 0.2; done"#;
        let report = self.run(&format!(
            "{WGET} -O /dev/null {} & seen='wchar: 0'; {more}; sleep 1; {}; \
             seen=$(grep wchar /proc/$!/io); sleep {}; {more}; {}; \
             kill $! && {{ wait $!; [ $? = 143 ]; }}",
            self.peer.endless(),
            sample("began"),
            window.as_secs_f64(),
            sample("ended"),
        ));
        let grown = |what: &str| {
            let [began, ended] =
                ["began", "ended"].map(|at| number_after(&report, &format!("@{at}{what}")));
            ended - began
        };
        assert!(grown("-bytes:") > 0.0, "nothing arrived:\n{report}");
        self.recorder.record(Figure::rate(name, grown("-bytes:") / MIB / grown(" "), "MiB/s"));
    }

    /// The rate of a download to nowhere, and its longest wait for more data.
    pub fn download_with_gaps(&mut self, name: &str, mib: u32) {
        let (report, _) = self.timed(&format!("gap-timer {} {mib}", self.peer.endless()));
        let rate = Figure::rate(name, f64::from(mib) / number_after(&report, "seconds"), "MiB/s");
        self.recorder.record(rate.doing(mib.into(), "MiB"));
        self.recorder.record(Figure::cost(
            format!("{name}-gap"),
            number_after(&report, "gap"),
            "ms",
        ));
    }

    /// Runs Apache for as long as `load` takes. It is reached through the NetBack `backend`.
    pub fn apache(&mut self, name: &str, backend: &str, load: Load) {
        let server = self.start_apache(backend);
        ab(name, &server, load, self.recorder);
    }

    /// Starts it unless it runs, and waits until it has served some pages. Returns its address.
    pub fn start_apache(&mut self, backend: &str) -> String {
        let started = self.run(
            "[ -e /tmp/apache2.pid ] || { apache2 -d / -f /etc/apache2.conf && \
             timeout 300 sh -c 'until [ -e /tmp/apache2.pid ]; do sleep 0.2; done' && echo started; }",
        );
        let server = self.peer.network.web_server(backend);
        if started.ends_with("started") {
            ab("warming up", &server, Load::Requests(25), &mut Vec::new());
        }
        server
    }

    /// Compiles from the guest's disk, with nothing in its caches.
    pub fn build_on_disk(&mut self) {
        self.build("kernel-build", "/linux");
    }

    pub fn build_over_nfs(&mut self, name: &str) {
        let (address, port) = (self.peer.nfs.ip(), self.peer.nfs.port());
        let options =
            format!("vers=3,tcp,nolock,noacl,port={port},mountport={port},addr={address}");
        self.run(&format!("mount -t nfs -o {options} {address}:/ /mnt"));
        self.build(name, "/mnt");
        self.run("umount /mnt");
    }

    /// The objects must be those that the same compiler made on this machine.
    fn build(&mut self, name: &str, folder: &str) {
        let listed = std::fs::read_to_string(part("bench/linux/objects")).expect("the objects");
        let count = listed.lines().count().min(self.sizes.objects);
        let objects = format!("head -n {count} objects");
        self.run(&format!("cd {folder}; {FORGET_CACHES}"));
        let (_, seconds) = self.timed(&format!("{objects} | xargs make -j $(nproc) && sync"));
        self.run(&format!("head -n {count} sums | md5sum -cs && {objects} | xargs rm && cd /"));
        self.recorder.record(Figure::cost(name, seconds, "s").doing(count as f64, "object"));
    }

    pub fn read_store(&mut self) {
        self.run(&format!("xenstore-reader 10 {GUEST}"));
        let count = self.sizes.store_reads;
        let (output, _) = self.timed(&format!("printf '@ '; xenstore-reader {count} {GUEST}"));
        let each = number_after(&output, "@ ") * 1000.0 / f64::from(count);
        self.recorder.record(Figure::cost("xenstore-read", each, "ms").doing(count.into(), "read"));
    }
}
