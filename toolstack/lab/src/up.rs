//! Boots a host or two: for each its image, its disks, QEMU, and a context for each Toolstack.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::{Context as _, Result, ensure};
use xoar_api::{HostInfo, Route};
use xoar_client::{Client, Context, Contexts, state};
use xoar_config::Host;
use xoar_image::{Multiboot, Parts};

use crate::machine::{self, Machine};
use crate::network::{self, Api};
use crate::process::Process;
use crate::{Lab, Options, RUNNING, Running, database, disks, pair, qemu, serial, switch};

/// A host whose place has been claimed.
struct Claim<'a> {
    lab: &'a Lab,
    host: Host,
    machine: Machine,
    _lock: File,
}

/// A host whose QEMU runs.
struct Started {
    qemu: Child,
    running: Running,
    credentials: PathBuf,
}

impl Lab {
    /// Builds an image of `host` for each of `places`, boots them side by side, waits until they are
    /// ready and makes the lab's first the current host. A failure leaves none of them running.
    pub fn up(places: &[Self], host: &Host, options: &Options) -> Result<Vec<Running>> {
        let claims = places.iter().map(|lab| lab.claim(host, options));
        let mut claims = claims.collect::<Result<Vec<_>>>()?;
        let mut boot = || {
            let (mut started, mut volumes) = (Vec::new(), options.volumes);
            for Claim { lab, host, machine, .. } in &mut claims {
                let volumes = std::mem::take(&mut volumes);
                started.push(lab.start(host, machine, &Options { volumes, ..options.clone() })?);
            }
            let hosts = claims.iter().zip(started);
            hosts
                .map(|(claim, started)| claim.lab.admit(&claim.machine, started, options))
                .collect()
        };
        let booted: Result<_> = boot();
        booted.inspect_err(|_| places.iter().for_each(|lab| drop(lab.cut_power())))
    }

    fn claim(&self, host: &Host, options: &Options) -> Result<Claim<'_>> {
        let host = if options.paired { pair::member(host, self.number)? } else { host.clone() };
        let mut machine = Machine::for_host(&host, options.host_folder)?;
        machine.boot = options.boot;
        let has_firmware = !options.boot.uefi || Path::new(machine::OVMF).exists();
        ensure!(has_firmware, "{} is missing; install Debian's ovmf", machine::OVMF);
        qemu::check_version(options.progress)?;
        // It holds guests' disks, and QEMU's monitor and serial line, which ask for nothing.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        fs::create_dir_all(&self.folder)
            .and_then(|()| fs::set_permissions(&self.shared, private))
            .with_context(|| format!("cannot make {}", self.folder.display()))?;
        let lock = File::open(&self.folder)?;
        let mut is_free = lock.try_lock().is_ok();
        for lab in self.hosts() {
            let is_partner = |it: Running| lab.number != self.number && it.paired && options.paired;
            is_free &= lab.alive()?.is_none_or(is_partner);
        }
        ensure!(
            is_free,
            "a lab already runs in {}; end it with `xoar lab down`, \
             or give this one another XOAR_HOME",
            self.home.display()
        );
        Ok(Claim { lab: self, host, machine, _lock: lock })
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
        let (parts, credentials) = (Parts::find()?, self.shared.join("credentials"));
        let audit = if options.audit { database::start(self, host)? } else { None };
        (options.progress)(&format!("Building the image of {}", machine.name));
        let lab = !options.boot.uefi;
        let image = xoar_image::Options { lab, credentials: credentials.clone(), audit };
        if options.boot.quick {
            let folder = self.folder.join(machine::MULTIBOOT);
            fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
            machine.multiboot = Some(Multiboot::write(host, &parts, &image, &folder)?);
        } else {
            let of_first = xoar_image::Options::of_medium(&credentials)?;
            xoar_image::build(host, &parts, &image, &iso)?;
            // The host's folder describes the first host, so an update is made for that one.
            if self.number != 1 {
                of_first.remember()?;
            }
        }
        for disk in &machine.disks {
            let guest = parts.folder().join("guest");
            let Options { volumes, progress, .. } = options;
            disks::prepare(&self.folder, disk, &guest, self.number == 1, volumes, progress)?;
        }
        Ok(credentials)
    }

    fn start(&self, host: &Host, machine: &mut Machine, options: &Options) -> Result<Started> {
        let _lock = self.lock_shared_parts()?;
        for lab in self.hosts() {
            // What a QEMU that ended by itself has left.
            if lab.alive()?.is_none() {
                lab.forget()?;
            }
        }
        let credentials = self.prepare(host, machine, options)?;
        let log = self.serial_log();
        (options.progress)(&format!("Booting it in QEMU; the serial log is {}", log.display()));
        symlink(std::env::current_exe()?, self.folder.join(network::RELAY))?;
        File::create(log)?;
        let Options { paired, attached, .. } = *options;
        let name = |api: &Api| match (paired, api.host_controls) {
            (false, _) => format!("lab-{}", api.toolstack),
            (true, true) => format!("lab-{}", self.number),
            (true, false) => format!("lab-{}-{}", self.number, api.toolstack),
        };
        let contexts = machine.toolstacks().iter().map(|(_, api)| name(api)).collect();
        let qemu = self
            .plug_in(&std::env::current_exe()?, machine, paired)
            .and_then(|()| qemu::start(&self.home, &self.folder, machine, attached));
        // The switch must see QEMU's end as the end of these.
        machine.nics.iter_mut().for_each(|nic| nic.cable = None);
        let mut qemu = qemu?;
        let running =
            Running { host: machine.name.clone(), qemu: Process::of(&qemu)?, contexts, paired };
        state::write(&self.folder.join(RUNNING), &running).inspect_err(|_| drop(qemu.kill()))?;
        Ok(Started { qemu, running, credentials })
    }

    /// Joins the NICs of a host of a pair to the shared networks.
    pub(crate) fn plug_in(&self, xoar: &Path, machine: &mut Machine, paired: bool) -> Result<()> {
        for index in (0..machine.nics.len()).filter(|_| paired) {
            let first = &machine.nics[if machine.one_network { 0 } else { index }];
            let cable = switch::plug(xoar, &self.home, &self.shared_network(&first.id), first)?;
            let nic = &mut machine.nics[index];
            nic.cable = Some(cable);
            nic.mac = Some(format!("52:54:00:{:02x}:{index:02x}", self.number));
        }
        Ok(())
    }

    /// Waits until the host is ready, and gives it its contexts.
    fn admit(&self, machine: &Machine, started: Started, options: &Options) -> Result<Running> {
        let Started { mut qemu, running, credentials } = started;
        let progress = |step: &str| match options.paired {
            true => (options.progress)(&format!("{}: {step}", running.host)),
            false => (options.progress)(step),
        };
        let toolstacks = machine.toolstacks();
        let names = toolstacks.iter().map(|(_, api)| api.toolstack.as_str()).collect();
        let waiting = Options { progress: &progress, ..options.clone() };
        serial::await_ready(self, &mut qemu, names, &waiting)?;
        self.monitor()?.allow_reboots(true)?;
        let mut raised = Ok(());
        for (name, (nic, api)) in running.contexts.iter().zip(toolstacks) {
            let context = Context {
                address: self.expose(&nic.id, api.address)?.to_string(),
                credentials: credentials.join(&api.toolstack),
            };
            let mut gateway = self.gateway(&nic.id)?;
            let forwards = gateway.command_line("info usernet")?;
            raised = raised.and(crate::backlog::raise(gateway.pid()?, &forwards));
            drop(gateway);
            Client::new(&context, options.timeout)?.call::<HostInfo>(&Route::Host)?;
            Contexts::edit(&self.home, |contexts| contexts.insert(name, context))?;
        }
        // Some containers forbid a process to take its child's descriptors.
        if let Err(error) = raised {
            progress(&format!("QEMU will drop connections that come in a burst: {error}"));
        }
        let is_first = self.number == 1 || self.hosts()[0].alive()?.is_none();
        Contexts::edit(&self.home, |contexts| match is_first {
            true => contexts.choose(running.contexts.first().map_or("", String::as_str)),
            false => Ok(()),
        })?;
        Ok(running)
    }
}
