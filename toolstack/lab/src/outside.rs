//! For benchmarks: boots another system on the lab's machine, and opens QEMU's monitor.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Child;

use anyhow::{Context, Result};
use xoar_client::state;
use xoar_config::Host;

use crate::machine::{self, Machine};
use crate::process::Process;
use crate::{Boot, Lab, RUNNING, Running, network, qemu};

impl Lab {
    /// Starts the machine of the host in `folder` from `image`, in a state folder with no lab.
    /// The file `disk` is moved in as its first disk, and `xoar` is the program of that name.
    /// With `paired` it shares its network with the other host of the lab.
    /// QEMU ends when the calling thread does.
    pub fn start_other(
        &self,
        folder: &Path,
        image: &Path,
        disk: &Path,
        xoar: &Path,
        (boot, paired): (Boot, bool),
    ) -> Result<Child> {
        let mut machine = Machine::for_host(&Host::read(folder)?.value, folder)?;
        machine.boot = boot;
        let first = self.folder.join(machine.disks.first().context("the host has no disk")?.file());
        fs::create_dir_all(first.parent().unwrap_or(&first))?;
        fs::rename(disk, first)?;
        symlink(image, self.folder.join(machine::IMAGE))?;
        symlink(xoar, self.folder.join(network::RELAY))?;
        self.plug_in(xoar, &mut machine, paired)?;
        let qemu = qemu::start(&self.home, &self.folder, &machine, true)?;
        let (host, contexts) = (machine.name, vec![]);
        let running = Running { host, qemu: Process::of(&qemu)?, contexts, paired };
        state::write(&self.folder.join(RUNNING), &running)?;
        Ok(qemu)
    }

    /// QEMU's monitor, which serves one connection at a time.
    pub fn monitor(&self) -> Result<qemu::Monitor> {
        qemu::Monitor::connect(&self.folder)
    }
}
