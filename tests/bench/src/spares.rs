//! How soon a spare answers, beside a guest that is started from the same config.
//!
//! Each is timed from the command until its shell has answered a line, and counted in the whole
//! host's instructions. The Toolstack has unpacked the kernel before.

use std::time::Instant;

use system_harness::{Host, Shell, Xoar, wait_until};
use workloads::Better;

use crate::hosts::HOST;
use crate::plan::Plan;
use crate::results::Results;

const CONFIG: &str = "configs/guests/job.cfg";

pub fn run(plan: &Plan, results: &mut Results) {
    let host = Host::lab(HOST).through_grub().counting_instructions().boot();
    host.xoar(&["define", CONFIG, "spares=1"]).ok();
    let (mut spares, mut colds) = (Vec::new(), Vec::new());
    let await_spare = || wait_until("a spare", || host.json(&["spares"])[0]["ready"] == 1);
    for _ in 0..plan.runs {
        await_spare();
        colds.push(answer(&host, &["start", "job"]));
        // The cold guest has written to the spare's base.
        await_spare();
        spares.push(answer(&host, &["take", "job", "--as", "taken"]));
    }
    for (index, (name, unit)) in [("spare", "ms"), ("spare-instructions", "M")].iter().enumerate() {
        let [spares, colds] =
            [&spares, &colds].map(|it| Vec::from_iter(it.iter().map(|it| it[index])));
        results.record(name, unit, Better::Lower, &spares, &colds);
    }
}

/// Returns the milliseconds and the millions of instructions until the guest has answered. The
/// command attaches to the console, where the line waits for the shell.
fn answer(host: &Xoar, command: &[&str]) -> [f64; 2] {
    let guest = command[command.len() - 1];
    let (start, before) = (Instant::now(), host.instructions());
    let mut shell =
        Shell::open(guest, &mut host.command(&[command, &["-c"]].concat()), host.home());
    shell.expect("guest: ready");
    shell.type_line("echo $((6 * 7))answer");
    shell.expect("42answer");
    let figures =
        [start.elapsed().as_secs_f64() * 1000.0, (host.instructions() - before) as f64 / 1e6];
    host.xoar(&["destroy", guest]).ok();
    println!("  {command:?}: {figures:.0?}");
    figures
}
