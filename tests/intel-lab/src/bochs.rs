//! Runs Bochs for as long as this program wants it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;

use anyhow::{Context, Result, bail};

use crate::{Disc, disc};

const SERIAL_LOG: &str = "serial.log";
const LOG: &str = "bochs.log";
const CONFIG: &str = "bochsrc";
/// Debian's Bochs starts in its debugger, which reads this file first.
const DEBUGGER_COMMANDS: &str = "debugger.rc";

/// Bochs ends when this is dropped, and with this program however that ends.
pub struct Bochs {
    process: Child,
    folder: PathBuf,
    /// Keeps the thread that started Bochs waiting.
    _parent: Sender<()>,
}

impl Bochs {
    pub fn boot(disc: Disc) -> Result<Self> {
        let Disc { folder } = disc;
        fs::write(folder.join(CONFIG), config())?;
        fs::write(folder.join(DEBUGGER_COMMANDS), "continue\nquit\n")?;
        File::create(folder.join(SERIAL_LOG))?;
        let log = File::create(folder.join(LOG))?;

        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", "bochs", "-f", CONFIG, "-rc", DEBUGGER_COMMANDS]);
        command.current_dir(&folder).env("TERM", "vt100");
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        // The signal comes when the parent's thread ends, and the caller's may end early.
        let ((started, start), (parent, dropped)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || started.send(command.spawn()).map(|()| dropped.recv()));
        let process = start.recv()?.context("cannot run setpriv")?;
        Ok(Self { process, folder, _parent: parent })
    }

    pub fn serial_log(&self) -> PathBuf {
        self.folder.join(SERIAL_LOG)
    }

    /// Fails if Bochs has ended.
    pub fn check(&mut self) -> Result<()> {
        if let Some(status) = self.process.try_wait()? {
            bail!("Bochs ended with {status}; {} says why", self.folder.join(LOG).display());
        }
        Ok(())
    }
}

impl Drop for Bochs {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// `docs/lab.md` has the reasons.
fn config() -> String {
    format!(
        "display_library: term, options=hideIPS\n\
         cpu: model=corei7_icelake_u, ips=100000000, reset_on_triple_fault=0, ignore_bad_msrs=1\n\
         clock: sync=none, time0=utc\n\
         memory: guest=512, host=512\n\
         pci: enabled=1, chipset=i440fx\n\
         vga: extension=none\n\
         speaker: enabled=0\n\
         sound: driver=dummy\n\
         ata0-master: type=cdrom, path={}, status=inserted\n\
         boot: cdrom\n\
         com1: enabled=1, mode=file, dev={SERIAL_LOG}\n\
         info: action=ignore\n\
         panic: action=fatal\n",
        disc::FILE
    )
}
