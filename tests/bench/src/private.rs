//! The `private-` rows: what a forwarded call, the start of a private application and a copy through
//! `sshd` cost, beside the same in the guest alone.

use std::process::Command;
use std::time::Instant;

use system_harness::{Output, Shell, Xoar, part, repository};
use workloads::{Better, Figure, Recorder};

use crate::cost::meter::Meter;
use crate::cost::model::Breakdown;
use crate::hosts::{Emulated, Host, Toolstack, all_domains};
use crate::plan::Plan;
use crate::results::{Results, Side};

/// This is the smallest of the paper's files, for which the login weighs most.
const MIB: usize = 32;
const FORWARDED: usize = 4_000;
const NATIVE: usize = 200_000;
const SSH: &str = "ssh -q -i /tmp/user -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";

pub fn run(plan: &Plan, results: &mut Results) {
    let (mut starts, mut start_times) = (Vec::new(), Vec::new());
    for _ in 0..plan.runs {
        let Host { toolstack: Toolstack::Xoar(xoar), lab: Some(lab), .. } = &boot() else {
            unreachable!("it is Xoar in the lab");
        };
        let keys = repository("configs/guests/keys.cfg").display().to_string();
        let probe =
            xoar.file("probe.cfg", "class='private'; image='probe'; routes=['ui:*=private']");
        // The first start also reads the image from its volume.
        start(xoar, &keys);
        for [instructions, ms] in (0..plan.cost_turns).map(|_| start(xoar, &keys)) {
            starts.push(instructions);
            start_times.push(ms);
        }

        let guest = xoar.guest("web").set("ramdisk='ssh-initrd'").extra("agent=keys");
        let mut guest = guest.set(&format!("private={:?}", [&keys, &probe])).start();
        guest.run("(xoar-host probe &); until [ -e /run/sshd.pid ]; do sleep 0.2; done").ok();
        guest.run("for key in user own; do ssh-keygen -q -t ed25519 -N '' -f /tmp/$key; done").ok();
        guest.run("cp /tmp/user.pub /root/.ssh/authorized_keys").ok();
        guest.run("/bin/sshd -f /dev/null -h /tmp/own -p 23").ok();
        guest.run(&format!("head -c {MIB}m /dev/zero >/tmp/file; {SSH} -p 23 127.0.0.1 true")).ok();
        let mut probe = console(xoar, "private/web/probe");
        let mut ask = |command: String| {
            probe.type_line(&command);
            probe.expect("=> ");
            assert_eq!(probe.expect("\r\n"), r#"Ok("")"#);
        };
        ask("null 1".into());

        let bench = Bench { xoar, lab, turns: plan.cost_turns };
        for (row, call) in [("private-null", "null"), ("private-open-close", "open /tmp/user")] {
            let forwarded = bench.cost(FORWARDED, || ask(format!("{call} {FORWARDED}")));
            results.add_cost(Side::Xoar, row, "call", forwarded);
            let native =
                bench.cost(NATIVE, || _ = guest.run(&format!("lying-host {call} {NATIVE}")).ok());
            results.add_cost(Side::Stock, row, "call", native);
        }
        for (side, port) in [(Side::Xoar, 22), (Side::Stock, 23)] {
            let copy = format!("{SSH} -p {port} 127.0.0.1 'wc -c' </tmp/file");
            let copied = || assert_eq!(guest.run(&copy).ok(), (MIB << 20).to_string());
            results.add_cost(side, "private-ssh-copy", "MiB", bench.cost(MIB, copied));
        }
    }
    results.record("private-start-instructions", "M", Better::Lower, &starts, &[]);
    results.record("private-start", "ms", Better::Lower, &start_times, &[]);
}

fn boot() -> Host {
    let folder = Xoar::new(&system_harness::Host::fresh_home());
    let key = folder.home().join("key");
    Output::of(
        Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(&key),
        b"",
    )
    .ok();
    let builder = system_harness::Host::lab("tests/hosts/guests").counting_instructions();
    Host::boot_built(
        builder
            .initrd_volume_from("ssh-initrd", "guest/ssh-initrd", &[part("bin/lying-host")])
            .volume("tiny", part("bin/ending-probe"))
            .volume("probe", part("bin/private-probe"))
            .volume("key-agent", part("bin/key-agent"))
            .volume("web-host-key", key),
    )
}

fn console(xoar: &Xoar, vm: &str) -> Shell {
    Shell::open(&vm.replace('/', "-"), &mut xoar.command(&["console", vm]), xoar.home())
}

/// Returns the millions of instructions and the milliseconds that the agent adds to the create of a
/// unikernel, until it has read its key.
fn start(xoar: &Xoar, keys: &str) -> [f64; 2] {
    let [with, without] = [keys, ""].map(|private| {
        let (start, before) = (Instant::now(), xoar.instructions());
        xoar.tiny_guest("small").set(&format!("private={private}")).create(&[]).ok();
        let is_private = !private.is_empty();
        let mut console = console(xoar, if is_private { "private/small/keys" } else { "small" });
        console.expect(if is_private { "is private" } else { "\n" });
        let spent =
            [(xoar.instructions() - before) as f64 / 1e6, start.elapsed().as_secs_f64() * 1e3];
        xoar.xoar(&["destroy", "small"]).ok();
        spent
    });
    [with[0] - without[0], with[1] - without[1]]
}

struct Bench<'a> {
    xoar: &'a Xoar,
    lab: &'a Emulated,
    turns: usize,
}

impl Bench<'_> {
    /// Returns the median cost of one of the `units` that `work` does.
    fn cost(&self, units: usize, mut work: impl FnMut()) -> Breakdown {
        let mut meter = Meter::new(self.lab, all_domains(self.xoar));
        for _ in 0..self.turns {
            meter.measuring(true);
            work();
            meter.measuring(false);
            meter.record(Figure {
                work: Some((units as f64, "unit")),
                ..Figure::cost("work", 0.0, "")
            });
        }
        let turns = meter.take_turns().into_values().next().expect("a turn");
        Breakdown::median(&turns).expect("a turn").clone()
    }
}
