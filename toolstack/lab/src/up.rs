//! Boots a host: its image, its disks, QEMU, and a context for each of its Toolstacks.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use xoar_api::{HostInfo, Route};
use xoar_client::{Client, Context, Contexts, state};
use xoar_config::Host;
use xoar_image::{Multiboot, Parts};

use crate::machine::{self, Machine};
use crate::process::Process;
use crate::{Lab, Options, RUNNING, Running, database, disks, network, qemu, serial};

impl Lab {
    /// Builds the host's image, boots it, waits until it is ready and makes it the current host.
    /// A failure leaves nothing running.
    pub fn up(&self, host: &Host, options: &Options) -> Result<Running> {
        let mut machine = Machine::for_host(host, options.host_folder)?;
        machine.boot = options.boot;
        let has_firmware = !options.boot.uefi || Path::new(machine::OVMF).exists();
        ensure!(has_firmware, "{} is missing; install Debian's ovmf", machine::OVMF);
        qemu::check_version(options.progress)?;
        // It holds guests' disks, and QEMU's monitor and serial line, which ask for nothing.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        fs::create_dir_all(&self.folder)
            .and_then(|()| fs::set_permissions(&self.folder, private))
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
        self.boot(host, &mut machine, options).inspect_err(|_| drop(self.cut_power()))
    }

    /// Puts the image and the disks in place, and returns the folder of the host's credentials.
    fn prepare(&self, host: &Host, machine: &mut Machine, options: &Options) -> Result<PathBuf> {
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
        if options.boot.quick {
            let folder = self.folder.join(machine::MULTIBOOT);
            fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
            machine.multiboot = Some(Multiboot::write(host, &parts, &image, &folder)?);
        } else {
            xoar_image::build(host, &parts, &image, &iso)?;
        }
        for disk in &machine.disks {
            let guest = parts.folder().join("guest");
            disks::prepare(&self.folder, disk, &guest, options.volumes, options.progress)?;
        }
        Ok(credentials)
    }

    fn boot(&self, host: &Host, machine: &mut Machine, options: &Options) -> Result<Running> {
        let Options { progress, .. } = options;
        let credentials = self.prepare(host, machine, options)?;
        progress(&format!("Booting it in QEMU; the serial log is {}", self.serial_log().display()));
        symlink(std::env::current_exe()?, self.folder.join(network::RELAY))?;
        File::create(self.serial_log())?;
        let mut qemu = qemu::start(&self.home, &self.folder, machine, options.attached)?;
        let toolstacks = machine.toolstacks();
        let contexts = toolstacks.iter().map(|(_, api)| format!("lab-{}", api.toolstack)).collect();
        let running = Running { host: machine.name.clone(), qemu: Process::of(&qemu)?, contexts };
        state::write(&self.folder.join(RUNNING), &running).inspect_err(|_| drop(qemu.kill()))?;

        let names = toolstacks.iter().map(|(_, api)| api.toolstack.as_str()).collect();
        serial::await_ready(self, &mut qemu, names, options)?;
        let mut monitor = qemu::Monitor::connect(&self.folder)?;
        monitor.allow_reboots(true)?;
        let forwards = monitor.command_line("info usernet")?;
        // Some containers forbid a process to take its child's descriptors.
        if let Err(error) = crate::backlog::raise(qemu.id(), &forwards) {
            progress(&format!("QEMU will drop connections that come in a burst: {error}"));
        }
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
}
