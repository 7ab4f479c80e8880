//! The `share-` rows: whether `cap` and `rate` hold, and what a guest keeps beside each kind of
//! flood. The host counts instructions, and each row compares two figures of one boot.

use std::collections::BTreeMap;
use std::process::Command;

use system_harness::{GATEWAY, Guest, Host, Shell, StoreProbe, WebServer, noise, part};
use workloads::Figure;
use xoar_lab::icount::NANOSECONDS_PER_INSTRUCTION;

use crate::plan::Plan;
use crate::results::{Results, Side};

/// In the order in which they run. The last two leave the neighbour unfit for the others.
pub const TOPICS: [&str; 6] =
    ["share-cap", "share-xenstore", "share-disk", "share-packets", "share-rate", "share-console"];

const NEIGHBOUR: &str = "neighbour";
const READS: u32 = 1500;
const DOWNLOAD_MIB: u32 = 16;
const CAP_PERCENT: u32 = 25;
const RATE_MBIT: u32 = 40;
const SPIN: &str = "(yes >/dev/null &)";
/// Two readers and two writers keep the disk's ring full.
const DISK_FLOOD: &str = "for way in 'if=/dev/xvda of=/dev/null iflag=direct' \
    'if=/dev/zero of=/dev/xvda oflag=direct'; do for _ in 1 2; do \
    (sh -c \"while dd $way bs=1M count=64 2>/dev/null; do :; done\" & echo $! >>/tmp/loops); \
    done; done";

/// What the measured guest does, alone and then beside each flood.
struct Work {
    row: &'static str,
    unit: &'static str,
    amount: f64,
    command: String,
}

struct Run<'a> {
    // The guests go before their host.
    guest: Guest,
    neighbour: Shell,
    host: Host,
    results: &'a mut Results,
}

pub fn run(plan: &Plan, results: &mut Results) {
    let topics = Vec::from_iter(TOPICS.into_iter().filter(|topic| plan.has(topic)));
    for run in (1..=plan.runs).filter(|_| !topics.is_empty()) {
        println!("==> shares, run {run} of {}", plan.runs);
        Run::boot(results).measure(&topics);
    }
}

impl<'a> Run<'a> {
    fn boot(results: &'a mut Results) -> Self {
        let host = Host::lab("tests/hosts/guests")
            .counting_instructions()
            .volume(StoreProbe::VOLUME, part("bin/xenstore-probe"))
            .initrd_volume("floods", &[part("bin/packet-flood")])
            .ext4_volume("own", 16)
            .ext4_volume("other", 64)
            .boot();
        let builder = |name, disk| host.guest(name).disk(&format!("{disk},raw,xvda,rw")).vif("");
        builder(NEIGHBOUR, "other").set("ramdisk='floods'").create(&[]).ok();
        let mut guest = builder("measured", "own").start();
        let mut neighbour =
            Shell::open(NEIGHBOUR, &mut host.command(&["console", NEIGHBOUR]), host.home());
        neighbour.await_guest();
        for shell in [&mut *guest, &mut neighbour] {
            shell.run("await /dev/xvda").ok();
        }
        Self { guest, neighbour, host, results }
    }

    fn measure(mut self, topics: &[&str]) {
        let _server = WebServer::new(&self.host, noise((DOWNLOAD_MIB as usize) << 20, 1));
        let read = format!("dd if=/dev/xvda of=/dev/null bs=4k count={READS} iflag=direct");
        let download = format!("wget -q -O /dev/null {}", WebServer::URL);
        let works = [
            Work { row: "io", unit: "reads/s", amount: READS.into(), command: read },
            Work { row: "wget", unit: "MiB/s", amount: DOWNLOAD_MIB.into(), command: download },
        ]
        .map(|work| (work.amount / self.seconds_alone(&work.command), work));

        for &topic in topics {
            match topic {
                "share-cap" => self.cap(),
                "share-rate" => self.rate(),
                "share-xenstore" => {
                    let mut probe = StoreProbe::start(self.host.guest("asker"));
                    probe.begin("flood");
                    self.neighbour.run(SPIN).ok();
                    self.beside("xenstore", "xenstore-state", &works);
                    self.neighbour.run("killall yes").ok();
                }
                "share-disk" => {
                    self.neighbour.run(DISK_FLOOD).ok();
                    self.beside("disk", "blkback", &works);
                    self.neighbour.run("kill $(cat /tmp/loops) && { killall dd; true; }").ok();
                }
                "share-packets" => {
                    self.neighbour.run(&packet_flood(18)).ok();
                    self.beside("packets", "netback", &works);
                    self.neighbour.run("killall packet-flood").ok();
                }
                _ => {
                    self.neighbour.run("(sh -c 'sleep 0.2; yes' >/dev/hvc0 &)").ok();
                    // Nobody watches, so that the flood is the Console's alone.
                    self.neighbour =
                        Shell::open(NEIGHBOUR, &mut Command::new("true"), self.host.home());
                    self.guest.run("sleep 0.3").ok();
                    self.beside("console", "console", &works);
                }
            }
        }
    }

    /// The time that the host's CPU works for a command. Waiting for the emulator's devices takes
    /// real time, which does not repeat, so it is left out. That makes the ratios lower.
    fn seconds_alone(&mut self, command: &str) -> f64 {
        self.guest.run(command).ok();
        let instructions = self.host.instructions_of(|| drop(self.guest.run(command).ok()));
        (instructions * NANOSECONDS_PER_INSTRUCTION) as f64 / 1e9
    }

    /// The time that a command takes by the guest's own clock.
    fn seconds(&mut self, command: &str) -> f64 {
        let timed =
            format!("read a _ </proc/uptime; {command} 2>/dev/null && read b _ </proc/uptime");
        let [began, ended] = numbers(&self.guest.run(&format!("{timed} && echo $a $b")).ok());
        ended - began
    }

    /// Each work comes with its rate on the quiet host.
    fn beside(&mut self, flood: &str, service: &str, works: &[(f64, Work)]) {
        for (alone, Work { row, unit, amount, command }) in works {
            let before = self.cpu_times();
            let rate = amount / self.seconds(command);
            let shares = self.cpu_shares_since(&before);
            println!("  percent of the CPU: {shares:.0?}");
            assert!(shares.contains_key(service), "the flood leaves {service} idle");
            self.record(&format!("share-{flood}-{row}"), unit, rate, *alone);
        }
    }

    /// The neighbour spins, so that the clock never follows real time.
    fn cap(&mut self) {
        let work = "awk 'BEGIN { for (i = 0; i < 100000; i++) ; }'";
        let needed = self.seconds_alone(work);
        self.neighbour.run(SPIN).ok();
        self.set_cap(CAP_PERCENT);
        let percent = 100.0 * needed / self.seconds(work);
        self.set_cap(0);
        self.neighbour.run("killall yes").ok();
        self.record("share-cap", "%", percent, CAP_PERCENT.into());
    }

    fn set_cap(&self, percent: u32) {
        self.host
            .xoar(&["sched-credit2", "-d", self.guest.name(), "-c", &percent.to_string()])
            .ok();
    }

    /// The neighbour changes over to a vif with a rate, and the measured guest spins.
    fn rate(&mut self) {
        self.host.xoar(&["network-attach", NEIGHBOUR, &format!("rate={RATE_MBIT}Mb/s")]).ok();
        let up = "ip address add 10.0.2.99/24 dev eth1 && ip link set eth1 up";
        self.neighbour.run(&format!("await eth1; ip link set eth0 down && {up}")).ok();
        self.guest.run(SPIN).ok();
        let sample = "read t _ </proc/uptime; read b </sys/class/net/eth1/statistics/tx_bytes; \
                      echo $t $b";
        let flood = packet_flood(1400);
        let script =
            format!("{flood}; sleep 0.3; {sample}; sleep 1; {sample}; killall packet-flood");
        let [began, first, ended, last] = numbers(&self.neighbour.run(&script).ok());
        self.guest.run("killall yes").ok();
        let mbit = (last - first) * 8.0 / 1e6 / (ended - began);
        self.record("share-rate", "Mbit/s", mbit, RATE_MBIT.into());
    }

    fn record(&mut self, name: &str, unit: &'static str, measured: f64, against: f64) {
        self.results.add(Side::Xoar, Figure::rate(name, measured, unit));
        self.results.add(Side::Stock, Figure::rate(name, against, unit));
    }

    fn cpu_times(&self) -> BTreeMap<String, f64> {
        let lists = [self.host.json(&["list"]), self.host.json(&["list", "--services"])];
        let domains = lists.iter().flat_map(|list| list.as_array().expect("an array"));
        let name = |vm: &serde_json::Value| vm["name"].as_str().expect("a name").to_owned();
        domains.map(|vm| (name(vm), vm["cpu_ns"].as_f64().expect("a time"))).collect()
    }

    /// Each domain's percentage of the time that all of them have run, if it has at least one. The
    /// Toolstack is left out, since its time goes to these questions.
    fn cpu_shares_since(&self, before: &BTreeMap<String, f64>) -> BTreeMap<String, f64> {
        let mut shares = self.cpu_times();
        shares.remove("toolstack");
        shares.iter_mut().for_each(|(name, time)| *time -= before.get(name).unwrap_or(&0.0));
        let all: f64 = shares.values().sum();
        shares.values_mut().for_each(|time| *time *= 100.0 / all);
        shares.retain(|_, percent| *percent >= 1.0);
        shares
    }
}

/// QEMU drops these datagrams.
fn packet_flood(bytes: u32) -> String {
    format!("(packet-flood {GATEWAY}:9 {bytes} &)")
}

#[track_caller]
fn numbers<const N: usize>(text: &str) -> [f64; N] {
    let found = Vec::from_iter(text.split_whitespace().filter_map(|word| word.parse().ok()));
    found.try_into().unwrap_or_else(|_| panic!("no {N} numbers in {text:?}"))
}
