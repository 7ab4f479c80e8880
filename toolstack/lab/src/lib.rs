//! The lab: a host's image booted in QEMU, with disks that outlive it.
//!
//! One lab runs for each state folder, and keeps its files in `lab/` there. It trusts those
//! files. It gives the host in it no way out but the ports in [`network`].

mod database;
mod disks;
mod machine;
pub mod network;
mod outside;
mod process;
mod qemu;
mod serial;

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use xoar_api::{HostInfo, Power, PowerAction, Route};
use xoar_client::{Client, Context, Contexts, state};
use xoar_config::Host;
use xoar_image::Parts;

use machine::Machine;
use process::Process;
pub use qemu::Monitor;

/// What a power-off may take beyond the guests' grace.
const POWER_OFF_TIME: Duration = Duration::from_secs(120);

pub struct Lab {
    home: PathBuf,
    folder: PathBuf,
}

/// How the machine starts. The default is a BIOS and a USB stick.
#[derive(Clone, Copy, Default)]
pub struct Boot {
    pub uefi: bool,
    pub cd: bool,
}

/// What `xoar image` has made of the host.
pub struct ReadyImage {
    pub iso: PathBuf,
    pub credentials: PathBuf,
}

pub struct Options<'a> {
    pub host_folder: &'a Path,
    pub boot: Boot,
    /// Boots this as a real machine would: new disks are blank, and there is no database.
    pub image: Option<ReadyImage>,
    /// Files to put on the disks, in place of any volumes of those names.
    pub volumes: &'a [(String, PathBuf)],
    /// QEMU ends when the calling thread does.
    pub attached: bool,
    /// Whether the host sends its audit log to a private PostgreSQL.
    pub audit: bool,
    pub timeout: Duration,
    pub progress: &'a dyn Fn(&str),
    /// Whether to give the boot up.
    pub cancelled: &'a dyn Fn() -> bool,
}

/// What is stored about a lab that has been started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Running {
    pub host: String,
    pub qemu: Process,
    /// One for each Toolstack, the host's first.
    pub contexts: Vec<String>,
}

impl Lab {
    pub fn new(home: &Path) -> Self {
        Self { home: home.into(), folder: home.join("lab") }
    }

    pub fn serial_log(&self) -> PathBuf {
        self.folder.join("serial.log")
    }

    /// The host's serial line. QEMU serves one connection at a time.
    pub fn serial_line(&self) -> Result<UnixStream> {
        qemu::connect(&self.folder, qemu::SERIAL)
    }

    /// The lab that was started and not taken down. Its QEMU may have ended.
    pub fn running(&self) -> Result<Option<Running>> {
        Ok(state::read(&self.folder.join("running.json"))?)
    }

    /// Builds the host's image, boots it, waits until it is ready and makes it the current host.
    /// A failure leaves nothing running.
    pub fn up(&self, host: &Host, options: &Options) -> Result<Running> {
        let mut machine = Machine::for_host(host, options.host_folder)?;
        machine.boot = options.boot;
        let has_firmware = !options.boot.uefi || Path::new(machine::OVMF).exists();
        ensure!(has_firmware, "{} is missing; install Debian's ovmf", machine::OVMF);
        qemu::check_version(options.progress)?;
        fs::create_dir_all(&self.folder)
            .with_context(|| format!("cannot make {}", self.folder.display()))?;
        let lock = File::open(&self.folder)?;
        let running = self.running()?.filter(|running| running.qemu.is_alive());
        if lock.try_lock().is_err() || running.is_some() {
            bail!(
                "a lab already runs in {}; end it with `xoar lab down`, \
                 or give this one another XOAR_HOME",
                self.home.display()
            );
        }
        self.forget()?;
        self.boot(host, &machine, options).inspect_err(|_| drop(self.cut_power()))
    }

    /// Puts the image and the disks in place, and returns the folder of the host's credentials.
    fn prepare(&self, host: &Host, machine: &Machine, options: &Options) -> Result<PathBuf> {
        let iso = self.folder.join(machine::IMAGE);
        if let Some(ready) = &options.image {
            let cannot =
                |path: &Path| format!("cannot read {}; `xoar image` makes it", path.display());
            let find = |path: &Path| path.canonicalize().with_context(|| cannot(path));
            symlink(find(&ready.iso)?, iso)?;
            machine.disks.iter().try_for_each(|disk| disks::open(&self.folder, disk).map(drop))?;
            return find(&ready.credentials);
        }
        let (parts, credentials) = (Parts::find()?, self.folder.join("credentials"));
        let audit = if options.audit { database::start(self, host)? } else { None };
        (options.progress)(&format!("Building the image of {}", machine.name));
        let lab = !options.boot.uefi;
        let image = xoar_image::Options { lab, credentials: credentials.clone(), audit };
        xoar_image::build(host, &parts, &image, &iso)?;
        for disk in &machine.disks {
            disks::prepare(&self.folder, disk, &parts.folder().join("guest"), options.volumes)?;
        }
        Ok(credentials)
    }

    fn boot(&self, host: &Host, machine: &Machine, options: &Options) -> Result<Running> {
        let Options { progress, .. } = options;
        let credentials = self.prepare(host, machine, options)?;
        progress(&format!("Booting it in QEMU; the serial log is {}", self.serial_log().display()));
        symlink(std::env::current_exe()?, self.folder.join(network::RELAY))?;
        File::create(self.serial_log())?;
        let mut qemu = qemu::start(&self.home, &self.folder, machine, options.attached)?;
        let toolstacks = machine.toolstacks();
        let contexts = toolstacks.iter().map(|(_, api)| format!("lab-{}", api.toolstack)).collect();
        let running = Running { host: machine.name.clone(), qemu: Process::of(&qemu)?, contexts };
        state::write(&self.folder.join("running.json"), &running)
            .inspect_err(|_| drop(qemu.kill()))?;

        let names = toolstacks.iter().map(|(_, api)| api.toolstack.as_str()).collect();
        serial::await_ready(self, &mut qemu, names, options)?;
        let mut monitor = qemu::Monitor::connect(&self.folder)?;
        monitor.allow_reboots(true)?;
        let forwards = monitor.command_line("info usernet")?;
        for (name, (nic, api)) in running.contexts.iter().zip(toolstacks) {
            let context = Context {
                address: network::find_forward(&forwards, &nic.id, api.address)?.to_string(),
                credentials: credentials.join(&api.toolstack),
            };
            Client::new(&context, options.timeout)?.call::<HostInfo>(&Route::Host)?;
            Contexts::edit(&self.home, |contexts| contexts.insert(name, context))?;
        }
        Contexts::edit(&self.home, |contexts| {
            contexts.choose(running.contexts.first().map_or("", String::as_str))
        })?;
        Ok(running)
    }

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
        let power =
            Power { action: PowerAction::Poweroff, grace_ms: Some(grace.as_millis() as u64) };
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

    /// Ends QEMU at once, as a power failure would, and then the database.
    pub fn cut_power(&self) -> Result<()> {
        if let Some(running) = self.running()? {
            running.qemu.kill()?;
        }
        self.stop_database()?;
        self.forget()
    }

    /// Removes what belongs to one boot. The disks, the credentials and the logs stay.
    fn forget(&self) -> Result<()> {
        if let Some(running) = self.running()? {
            Contexts::edit(&self.home, |contexts| {
                running.contexts.iter().for_each(|name| drop(contexts.remove(name)));
                Ok(())
            })?;
        }
        for name in [machine::IMAGE, qemu::MONITOR, qemu::SERIAL, network::RELAY, "running.json"] {
            let _ = fs::remove_file(self.folder.join(name));
        }
        let _ = fs::remove_dir_all(self.folder.join(network::FORWARDS));
        Ok(())
    }
}
