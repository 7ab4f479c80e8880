//! The host of one side for one run: booted in the lab, or a real one that runs already.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use system_harness::{DEADLINE, HostBuilder, Output, Xoar, part, repository};
use workloads::Network;
use workloads::control::{Control, DISK, GUEST};
use xoar_lab::{Boot, Lab};

use crate::counts::Probes;
use crate::plan::Real;
use crate::results::{Side, folder};
use crate::stock::Dom0;
use crate::symbols::Symbols;

/// Stock Xen boots on the same machine as this host.
pub const HOST: &str = "configs/hosts/public-cloud";

/// What the clocks of a lab's machine follow.
#[derive(Clone, Copy, PartialEq)]
pub enum Clock {
    Wall,
    Instructions,
}

pub enum Toolstack {
    Xoar(Xoar),
    Stock(Dom0),
}

pub struct Host {
    pub toolstack: Toolstack,
    pub network: Network,
    pub lab: Option<Emulated>,
}

/// Dropping it cuts the power.
pub struct Emulated {
    pub home: PathBuf,
    pub xen: Symbols,
    pub probes: Probes,
    /// From Xen's first line until the host takes requests.
    pub boot_seconds: f64,
    _xoar: Option<system_harness::Host>,
}

impl Drop for Emulated {
    fn drop(&mut self) {
        let _ = Lab::new(&self.home).cut_power();
        let _ = fs::remove_dir_all(self.home.join("lab/disks"));
    }
}

/// A Xoar host with the volumes that the workloads need.
pub fn xoar_lab(folder: impl AsRef<Path>) -> HostBuilder {
    let builder = system_harness::Host::lab(folder).through_grub();
    builder.volume("hello", part("bin/hello")).volume(DISK, part("bench/disk"))
}

/// The id and the name of each domain, also of Gates and private applications.
pub fn all_domains(xoar: &Xoar) -> Vec<(u16, String)> {
    let graph = xoar.json(&["graph"]);
    let domain = |node: &serde_json::Value| {
        Some((node["domid"].as_u64()? as u16, node["name"].as_str()?.into()))
    };
    graph["nodes"].as_array().expect("an array").iter().filter_map(domain).collect()
}

impl Host {
    pub fn boot(side: Side, clock: Clock) -> Self {
        match side {
            Side::Xoar => Self::boot_xoar(clock),
            Side::Stock => Self::boot_stock("pvh", clock),
            Side::StockPv => Self::boot_stock("pv", clock),
        }
    }

    fn boot_xoar(clock: Clock) -> Self {
        Self::boot_built(match clock {
            Clock::Wall => xoar_lab(HOST),
            Clock::Instructions => xoar_lab(HOST).counting_instructions(),
        })
    }

    pub fn boot_built(builder: HostBuilder) -> Self {
        let home = builder.home().to_owned();
        let xen = Symbols::of(&part("xen/xen-syms"));
        let probes = Probes::set(&home, &xen);
        let timer = time_boot(home.join("lab/serial.log"), "xoar: toolstack ready");
        let host = builder.boot();
        let (xoar, boot_seconds) = (host.clone(), timer.join().expect("a boot"));
        let lab = Emulated { home, xen, probes, boot_seconds, _xoar: Some(host) };
        Self {
            toolstack: Toolstack::Xoar(xoar.clone()),
            network: Network::Lab(xoar),
            lab: Some(lab),
        }
    }

    fn boot_stock(kind: &str, clock: Clock) -> Self {
        let home = system_harness::Host::fresh_home();
        let xen = Symbols::of(&part("stock/xen-syms"));
        let probes = Probes::set(&home, &xen);
        let boot = Boot { icount: clock == Clock::Instructions, ..Boot::default() };
        let (xoar, (dom0, boot_seconds)) = (Xoar::new(&home), start_stock(&home, None, kind, boot));
        let lab = Emulated { home, xen, probes, boot_seconds, _xoar: None };
        Self { toolstack: Toolstack::Stock(dom0), network: Network::Lab(xoar), lab: Some(lab) }
    }

    pub fn real(real: &Real, side: Side) -> Self {
        let toolstack = match (side, &real.xoar, &real.stock) {
            (Side::Xoar, Some(home), _) => Toolstack::Xoar(Xoar::new(home)),
            (_, _, Some(command)) => Toolstack::Stock(Dom0::open(command, &folder())),
            _ => unreachable!("the plan has only sides that have a host"),
        };
        Self { toolstack, network: real.network.clone(), lab: None }
    }
}

impl Toolstack {
    pub fn control(&mut self) -> &mut dyn Control {
        match self {
            Self::Xoar(xoar) => xoar,
            Self::Stock(dom0) => dom0,
        }
    }

    /// The id and the name of each domain, while the workloads' guest runs.
    pub fn domains(&mut self) -> Vec<(u16, String)> {
        let guest = match self {
            Self::Stock(dom0) => dom0.domid(GUEST),
            Self::Xoar(xoar) => xoar.xoar(&["domid", GUEST]).ok(),
        };
        let mut domains = self.control_plane();
        domains.push((guest.parse().expect("a domain id"), "guest".into()));
        domains
    }

    /// The id and the name of dom0, or of each service VM.
    pub fn control_plane(&mut self) -> Vec<(u16, String)> {
        match self {
            Self::Stock(_) => vec![(0, "dom0".into())],
            Self::Xoar(xoar) => {
                let services = xoar.json(&["list", "--services"]);
                let services = services.as_array().expect("an array").iter().map(|vm| {
                    let id = vm["domid"].as_u64().expect("an id") as u16;
                    (id, vm["name"].as_str().expect("a name").to_owned())
                });
                services.collect()
            }
        }
    }

    /// In MiB: what the control plane takes, and that with Xen's own.
    pub fn memory(&mut self) -> [f64; 2] {
        match self {
            Self::Stock(dom0) => dom0.memory(),
            Self::Xoar(xoar) => {
                let memory = &xoar.json(&["info"])["memory"];
                let mib = |of| memory[format!("{of}_kib")].as_f64().expect("a size") / 1024.0;
                let own = ["service", "snapshot", "boot", "image"].map(mib).iter().sum();
                [own, mib("total") - mib("free")]
            }
        }
    }
}

/// Boots stock Xen, alone or as that `member` of a pair, and returns its seconds of boot too.
pub fn start_stock(home: &Path, member: Option<usize>, kind: &str, boot: Boot) -> (Dom0, f64) {
    let (index, disk) = (member.unwrap_or(0), home.join("disk"));
    let (lab, image) = (&Lab::new(home).hosts()[index], part(&format!("stock/{kind}.iso")));
    Output::of(Command::new("cp").arg(part("stock/disk")).arg(&disk), b"").ok();
    let timer = time_boot(lab.serial_log(), "dom0: ready");
    let qemu = lab.start_other(
        &repository(HOST),
        &image,
        &disk,
        &part("bin/xoar"),
        (boot, member.is_some()),
    );
    let mut qemu = qemu.expect("starting QEMU");
    thread::spawn(move || qemu.wait());
    let boot_seconds = timer.join().expect("a boot");
    let shell =
        Xoar::new(home).xoar(&["lab", "expose", &format!("10.0.2.{}:443", 15 + index)]).ok();
    (Dom0::open(&format!("busybox nc {}", shell.replace(':', " ")), home), boot_seconds)
}

/// Watches the serial line for the seconds from Xen's first line to `ready`.
fn time_boot(log: PathBuf, ready: &'static str) -> JoinHandle<f64> {
    let seen = move |text: &str| {
        let start = Instant::now();
        loop {
            let serial = String::from_utf8_lossy(&fs::read(&log).unwrap_or_default()).into_owned();
            if serial.contains(text) {
                return Instant::now();
            }
            let alive = !serial.contains("Resetting with") && start.elapsed() < DEADLINE;
            assert!(alive, "no {text:?} in {}", log.display());
            thread::sleep(Duration::from_millis(25));
        }
    };
    thread::spawn(move || {
        let started = seen("Xen version");
        (seen(ready) - started).as_secs_f64()
    })
}
