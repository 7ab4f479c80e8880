//! Ends a lab, in order or by cutting its power, and removes what belonged to that boot.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use xoar_api::{Power, PowerAction, Route};
use xoar_client::{Client, Contexts};

use crate::{Lab, RUNNING, Running, drive, machine, network, qemu, serial, switch};

/// What a power-off may take beyond the guests' grace.
const POWER_OFF_TIME: Duration = Duration::from_secs(120);

impl Lab {
    /// Powers the host off in order. If that fails, it cuts the power and reports why.
    pub fn down(&self, grace: Duration, patience: Duration) -> Result<()> {
        let orderly = match self.running()? {
            Some(running) if running.qemu.is_alive() => self.power_off(&running, grace, patience),
            _ => Ok(()),
        };
        self.cut_power()?;
        orderly.context("the power was cut, because the host did not shut down")
    }

    fn power_off(&self, running: &Running, grace: Duration, patience: Duration) -> Result<()> {
        let contexts = Contexts::load(&self.home)?;
        let context = contexts.get(running.contexts.first().map(String::as_str));
        let client = Client::new(context.context("it was not ready yet")?, patience)?;
        // A refusal would end in a power cut, which loses more.
        let grace_ms = Some(grace.as_millis() as u64);
        let power = Power { action: PowerAction::Poweroff, grace_ms, force: true };
        // Xen reboots after a panic. QEMU may also have ended by now.
        let _ = qemu::Monitor::connect(&self.folder).and_then(|mut qemu| qemu.allow_reboots(false));
        let logged = fs::metadata(self.serial_log())?.len();
        match client.send(&Route::Power, &power) {
            // The answer can be lost in the power-off itself.
            Ok(()) | Err(xoar_client::Error::Interrupted(..)) => {}
            Err(_) if !running.qemu.is_alive() => {}
            Err(error) => return Err(error.into()),
        }
        if !running.qemu.ends_within(grace + POWER_OFF_TIME) {
            bail!("it still ran after {} s", (grace + POWER_OFF_TIME).as_secs());
        }
        serial::check_end(self, logged)
    }

    /// Ends QEMU at once, as a power failure would. The last host takes the database with it.
    pub fn cut_power(&self) -> Result<()> {
        if !self.shared.exists() {
            return Ok(());
        }
        let _lock = self.lock_shared_parts()?;
        if let Some(running) = self.running()? {
            running.qemu.kill()?;
            drive::await_end(&self.folder)?;
        }
        if self.is_deserted()? {
            self.stop_database()?;
        }
        self.forget()
    }

    fn is_deserted(&self) -> Result<bool> {
        let [first, second] = self.hosts();
        Ok(first.alive()?.or(second.alive()?).is_none())
    }

    /// Removes what belongs to one boot. The disks, the credentials and the logs stay.
    pub(crate) fn forget(&self) -> Result<()> {
        if let Some(running) = self.running()? {
            Contexts::edit(&self.home, |contexts| {
                running.contexts.iter().for_each(|name| drop(contexts.remove(name)));
                Ok(())
            })?;
        }
        for name in [machine::IMAGE, qemu::MONITOR, qemu::SERIAL, network::RELAY, RUNNING] {
            let _ = fs::remove_file(self.folder.join(name));
        }
        let _ = fs::remove_dir_all(self.folder.join(machine::MULTIBOOT));
        if self.is_deserted()? {
            let networks = fs::read_dir(self.shared.join(network::NETWORKS)).into_iter().flatten();
            networks.flatten().try_for_each(|network| switch::stop(&network.path()))?;
            for name in [network::NETWORKS, network::FORWARDS] {
                let _ = fs::remove_dir_all(self.shared.join(name));
            }
        }
        Ok(())
    }
}
