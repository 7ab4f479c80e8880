//! Lets a burst of connections wait at QEMU's forwarded ports.
//!
//! QEMU's user network listens with a backlog of 1. Linux drops the connections beyond it, and
//! repeats them together, so that most are dropped again. A second `listen` raises the backlog.

use std::io;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

const BACKLOG: i32 = 1024;

/// `usernet` is the monitor's `info usernet`, which has each listening socket's descriptor.
pub fn raise(qemu: u32, usernet: &str) -> io::Result<()> {
    let pid = i32::try_from(qemu).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::NotFound)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    for line in usernet.lines() {
        let mut words = line.split_whitespace();
        if let (Some("TCP[HOST_FORWARD]"), Some(Ok(fd))) =
            (words.next(), words.next().map(str::parse))
        {
            rustix::net::listen(pidfd_getfd(&process, fd, PidfdGetfdFlags::empty())?, BACKLOG)?;
        }
    }
    Ok(())
}
