//! A migration's downtime, beside that of stock `xl migrate` and that of a save and a restore.
//!
//! The guest writes to its disk, and sends ticks over one TCP connection. The downtime is the longest
//! wait for a tick, by this machine's clock. Each side has two hosts on one network. Stock Xen moves
//! no disk, so each of its hosts has a volume of the same name, and it does not encrypt.

use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use system_harness::{COMMAND_LINE, DEADLINE, Host, Shell, Xoar};
use workloads::Better;
use workloads::control::Control;
use xoar_lab::{Boot, Lab};

use crate::hosts::{HOST, start_stock};
use crate::plan::Plan;
use crate::results::Results;

const GUEST: &str = "mobile";
const MEMORY_MIB: u32 = 192;
/// It fills this much of its memory, since zeros cost Xoar nothing to move.
const FILLED_MIB: u32 = 40;
const TICK_MS: u32 = 50;
/// The lab forwards connections to this address to this machine.
const OUTSIDE: &str = "10.0.2.2";

pub fn run(plan: &Plan, results: &mut Results) {
    let (stock, stocks_file) = stock(plan.runs);
    let hosts = Host::boot_both(Host::lab(HOST).through_grub().pair());
    let mut first = (*hosts[0]).clone();
    first.xoar(&["volume", "create", "bench-disk", "64M"]).ok();
    let (_console, ticks) = start_guest(&mut first.clone(), &first);
    let migrate = |run: usize| {
        let (from, to) = (&hosts[run % 2], hosts[1 - run % 2].context_of("toolstack"));
        ticks.longest_gap(|| println!("{}", from.json(&["migrate", GUEST, &to])))
    };
    let migrations = Vec::from_iter((0..2 * plan.runs).map(migrate));
    let file = first.path("saved");
    let save_and_restore = || {
        [&["save", GUEST, &file][..], &["restore", &file]].map(|command| first.xoar(command).ok())
    };
    let saves = Vec::from_iter((0..plan.runs).map(|_| ticks.longest_gap(save_and_restore)));
    results.record("migrate-downtime", "ms", Better::Lower, &migrations, &stock);
    results.record("migrate-to-save", "ms", Better::Lower, &migrations, &saves);

    first.destroy(GUEST);
    let start = Instant::now();
    first.xoar(&["restore", &stocks_file.display().to_string()]).ok();
    let mut guest = first.console(GUEST);
    let check = "dd if=/dev/xvda of=/dev/null count=1 iflag=direct && ping -c 1 -w 60 10.0.2.15 && \
                 wc -c </tmp/filling";
    assert!(guest.run(check).ok().ends_with(&(FILLED_MIB << 20).to_string()));
    results.record("restore-stock-file", "s", Better::Lower, &[start.elapsed().as_secs_f64()], &[]);
    let _ = [Path::new(&file), &stocks_file].map(std::fs::remove_file);
}

/// Returns the downtimes, and a file that `xl save` has written of the same guest.
fn stock(runs: usize) -> (Vec<f64>, PathBuf) {
    let home = Host::fresh_home();
    let mut hosts = [0, 1].map(|member| start_stock(&home, Some(member), "pvh", Boot::default()).0);
    let (_console, ticks) = start_guest(&mut hosts[0], &Xoar::new(&home));
    let migrate = |run: usize| {
        let receiver = "echo exec /usr/sbin/xl migrate-receive; cat";
        let link = format!("({receiver}) | busybox nc 10.0.2.{} 443", 16 - run % 2);
        ticks.longest_gap(|| hosts[run % 2].run(&format!("xl migrate -s '' {GUEST} '{link}'")))
    };
    let downtimes = Vec::from_iter((0..2 * runs).map(migrate));

    let (file, connection) = (home.join("saved"), accept(&Xoar::new(&home)));
    let mut to = std::fs::File::create(&file).expect("creating a file");
    let copy = std::thread::spawn(move || io::copy(&mut connection(), &mut to));
    hosts[0].run(&format!(
        "mount -o remount,size=600M /run; xl save {GUEST} saved && busybox nc {OUTSIDE} 80 <saved"
    ));
    copy.join().expect("a copy").expect("a file");
    Lab::new(&home).hosts().iter().for_each(|lab| drop(lab.cut_power()));
    (downtimes, file)
}

/// Returns a function that waits for the next connection from the lab to the gateway's port 80.
fn accept(lab: &Xoar) -> impl FnOnce() -> TcpStream + use<> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a loopback port");
    lab.xoar(&["lab", "forward", "80", &listener.local_addr().expect("a port").port().to_string()])
        .ok();
    move || listener.accept().expect("a connection").0
}

struct Ticks(Receiver<Instant>);

fn start_guest(host: &mut dyn Control, lab: &Xoar) -> (Shell, Ticks) {
    let config = format!(
        "name = '{GUEST}'\ntype = 'pvh'\nmemory = {MEMORY_MIB}\nkernel = '/var/lib/bench/vmlinuz'\n\
         ramdisk = '/var/lib/bench/initrd'\nextra = '{COMMAND_LINE} address=10.0.2.40/24'\n\
         disk = ['/var/lib/bench/bench-disk,raw,xvda,rw']\nvif = ['bridge=xenbr0']\n"
    );
    host.define(GUEST, &config);
    host.create(GUEST);
    let mut shell = host.console(GUEST);
    host.unpause(GUEST);
    shell.await_guest();
    shell.run(&format!("await /dev/xvda; yes $(seq -s, 999) | dd of=/tmp/filling bs=1M count={FILLED_MIB} iflag=fullblock")).ok();

    let ((sender, ticks), connection) = (mpsc::channel(), accept(lab));
    std::thread::spawn(move || {
        let mut connection = connection();
        while connection.read(&mut [0; 64]).is_ok_and(|count| count > 0)
            && sender.send(Instant::now()).is_ok()
        {}
    });
    let write = "dd if=/dev/urandom of=/dev/xvda bs=4096 count=1 oflag=direct 2>/dev/null";
    shell.run(&format!("( (while {write}; do usleep 500000; done) & )")).ok();
    shell.run(&format!("( (while echo; do usleep {TICK_MS}000; done | nc {OUTSIDE} 80) & )")).ok();
    (shell, Ticks(ticks))
}

impl Ticks {
    fn next(&self) -> Instant {
        self.0.recv_timeout(DEADLINE).expect("the guest's connection lasts")
    }

    /// In ms, from before `work` until a tick has come after it.
    fn longest_gap<R>(&self, work: impl FnOnce() -> R) -> f64 {
        self.0.try_iter().for_each(drop);
        let (mut last, mut longest) = (self.next(), 0.0_f64);
        work();
        let end = Instant::now();
        while last < end {
            let tick = self.next();
            (last, longest) = (tick, longest.max((tick - last).as_secs_f64() * 1000.0));
        }
        println!("  a downtime of {longest:.0} ms");
        longest
    }
}
