//! Crashes or hangs a Linux service VM on order, and otherwise leaves it to its real program.
//!
//! That program is appended to this one, followed by its length in eight bytes. An order is a guest
//! that the VM can see, named `crash-VM-N` or `hangS-VM-N`; it holds while the restart count is N.
//! A hang begins S seconds before the VM's timer ends it.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use linux_agent::{Privcmd, log};
use xen_abi::{DOMID_SELF, sys};

const INIT: &str = "/init";
const NAP: Duration = Duration::from_secs(1);

fn main() {
    if process::id() == 1 {
        let Err(error) = become_the_real_program();
        linux_agent::crash(&error)
    }
    loop {
        sleep(NAP);
        // It fails until the real program has mounted /dev.
        let _ = obey();
    }
}

fn become_the_real_program() -> Result<Infallible> {
    Command::new(INIT).spawn()?;
    let whole = fs::read(INIT)?;
    let (programs, length) = whole.split_last_chunk().context("nothing is appended")?;
    let start =
        programs.len().checked_sub(usize::from_le_bytes(*length)).context("a bad length")?;
    fs::remove_file(INIT)?;
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o755)
        .open(INIT)?
        .write_all(&programs[start..])?;
    Err(Command::new(INIT).args(std::env::args_os().skip(1)).exec().into())
}

fn obey() -> Result<()> {
    let xen = Privcmd::open()?;
    let own = xen.info(DOMID_SELF)?;
    let ending = format!("-{}-{}", own.name(), own.restarts.count);
    for guest in xen.domains().flatten() {
        let Some(order) = guest.name().strip_suffix(&ending) else { continue };
        let hang_seconds = order.strip_prefix("hang").map(str::parse).transpose()?;
        if let Some(seconds) = hang_seconds {
            let end =
                linux_agent::next_rollback(&linux_agent::Privcmd::open()?, xen_abi::DOMID_SELF)?;
            let end = end.context("a hang needs a timer")?;
            sleep(end.duration_since(Instant::now() + Duration::from_secs(seconds)));
        }
        log!("saboteur: {}", guest.name());
        if hang_seconds.is_some() {
            hang()?;
        }
        let mut reason = sys::SHUTDOWN_crash;
        // SAFETY: `sched_shutdown` is this one word.
        unsafe { xen.op(sys::__HYPERVISOR_sched_op, sys::SCHEDOP_shutdown, &mut reason) }?;
    }
    Ok(())
}

/// Takes the VM's one vCPU from every other process, until Xen's timer ends it.
fn hang() -> Result<()> {
    fs::write("/proc/sys/kernel/sched_rt_runtime_us", "-1")?;
    let priority = libc::sched_param { sched_priority: 99 };
    // SAFETY: the call only reads `priority`.
    ensure!(unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &priority) } == 0);
    loop {
        std::hint::black_box(());
    }
}
