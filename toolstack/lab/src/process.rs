//! A process that the lab started, told apart from any later one with the same pid.

use std::fs;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// This machine's boot, and the tick in it at which the process started.
    started: String,
}

impl Process {
    pub(crate) fn of(child: &Child) -> Result<Self> {
        let (started, _) = inspect(child.id()).context("cannot read /proc")?;
        Ok(Self { pid: child.id(), started })
    }

    pub fn is_alive(&self) -> bool {
        inspect(self.pid).is_some_and(|(started, alive)| alive && started == self.started)
    }

    pub(crate) fn ends_within(&self, limit: Duration) -> bool {
        let start = Instant::now();
        while self.is_alive() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(50));
        }
        !self.is_alive()
    }

    pub(crate) fn kill(&self) -> Result<()> {
        let pid = i32::try_from(self.pid).ok().and_then(Pid::from_raw);
        if let Some(pid) = pid.filter(|_| self.is_alive()) {
            match kill_process(pid, Signal::KILL) {
                Ok(()) | Err(rustix::io::Errno::SRCH) => {}
                Err(error) => {
                    return Err(error).context(format!("cannot end process {}", self.pid));
                }
            }
        }
        ensure!(self.ends_within(Duration::from_secs(60)), "process {} does not end", self.pid);
        Ok(())
    }
}

/// When a process started, and whether any of its threads still runs. See proc_pid_stat(5).
fn inspect(pid: u32) -> Option<(String, bool)> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    let (state, threads, start) = (*fields.first()?, *fields.get(17)?, *fields.get(19)?);
    Some((format!("{}/{start}", boot.trim()), state != "Z" || !["0", "1"].contains(&threads)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_process_that_was_started_is_ended() {
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let process = Process::of(&child).unwrap();
        let earlier = Process { pid: process.pid, started: "another boot/1".into() };
        earlier.kill().unwrap();
        let spared = !process.ends_within(Duration::from_millis(200));
        process.kill().unwrap();
        assert!(!child.wait().unwrap().success());
        assert!(spared);
    }
}
