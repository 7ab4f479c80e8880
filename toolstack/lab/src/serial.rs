//! Follows a boot on the serial line, until the host is ready or has failed, and checks its end.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use crate::{Lab, Options, qemu};

const POLL: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_secs(20);

pub fn await_ready(
    lab: &Lab,
    qemu: &mut Child,
    toolstacks: Vec<&str>,
    options: &Options,
) -> Result<()> {
    let mut log = BufReader::new(File::open(lab.serial_log())?);
    let mut watcher = Watcher { waiting: toolstacks, panicked: false };
    let (start, mut reported) = (Instant::now(), Instant::now());
    let (mut line, mut last) = (Vec::new(), String::new());
    let see = format!("the serial log is {}", lab.serial_log().display());
    loop {
        let exit = qemu.try_wait()?;
        while log.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            last = String::from_utf8_lossy(&std::mem::take(&mut line)).trim().to_owned();
            if let Some(step) = watcher.read(&last).map_err(|error| anyhow!("{error} ({see})"))? {
                (options.progress)(&step);
                reported = Instant::now();
            }
            if watcher.waiting.is_empty() {
                return Ok(());
            }
        }
        let waiting = watcher.waiting.join(", ");
        if let Some(status) = exit {
            match fs::read_to_string(lab.folder.join(qemu::LOG))?.trim() {
                said if !status.success() => bail!("QEMU ended with {status} {said}"),
                _ => bail!("the host reset or powered off while it booted, after {last:?} ({see})"),
            }
        } else if (options.cancelled)() {
            bail!("the boot was given up");
        } else if start.elapsed() > options.timeout {
            bail!("{waiting} was not ready within {} s ({see})", options.timeout.as_secs());
        } else if reported.elapsed() > HEARTBEAT {
            (options.progress)(&format!("Waiting for {waiting}"));
            reported = Instant::now();
        }
        std::thread::sleep(POLL);
    }
}

/// Fails if Xen panicked after the first `skipped` bytes of the log.
pub fn check_end(lab: &Lab, skipped: u64) -> Result<()> {
    let log = fs::read(lab.serial_log())?;
    let end = String::from_utf8_lossy(log.get(skipped as usize..).unwrap_or_default());
    let mut watcher = Watcher { waiting: Vec::new(), panicked: false };
    end.lines().try_for_each(|line| watcher.read(line).map(drop))
}

/// What the lines so far have shown.
struct Watcher<'a> {
    waiting: Vec<&'a str>,
    panicked: bool,
}

impl Watcher<'_> {
    /// Takes one line, and returns the step of the boot that it shows.
    fn read(&mut self, line: &str) -> Result<Option<String>> {
        let text = line.trim_start_matches("(XEN)").trim();
        if let Some((_, cause)) = text.split_once("xoar: cannot boot:") {
            bail!("the host cannot boot: {}", cause.trim());
        }
        // The cause of a panic is on the line after its heading.
        if self.panicked && !text.is_empty() {
            bail!("Xen panicked: {text}");
        }
        self.panicked |= text.contains("Panic on CPU");
        if let Some(version) =
            text.split_once("Xen version ").and_then(|(_, rest)| rest.split(' ').next())
        {
            return Ok(Some(format!("Xen {version} has started")));
        }
        let ready =
            self.waiting.iter().position(|name| text.contains(&format!("xoar: {name} ready")));
        Ok(ready.map(|index| format!("{} listens", self.waiting.remove(index))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(lines: &[&str]) -> Result<Vec<&'static str>, String> {
        let mut watcher = Watcher { waiting: vec!["a", "a-b"], panicked: false };
        lines
            .iter()
            .try_for_each(|line| watcher.read(line).map(drop))
            .map_err(|e| e.to_string())?;
        Ok(watcher.waiting)
    }

    #[test]
    fn every_toolstack_is_waited_for() {
        assert_eq!(follow(&["(a-b) xoar: a-b ready"]), Ok(vec!["a"]));
    }

    #[test]
    fn a_failure_is_reported_with_its_cause() {
        let heading = "(XEN) Panic on CPU 0:";
        assert_eq!(
            follow(&[heading, "(XEN) FATAL PAGE FAULT"]),
            Err("Xen panicked: FATAL PAGE FAULT".into())
        );
        assert_eq!(
            follow(&[heading, "(XEN) xoar: cannot boot: no IOMMU"]),
            Err("the host cannot boot: no IOMMU".into())
        );
    }
}
