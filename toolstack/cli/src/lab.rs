//! `xoar lab`: a host in QEMU, or two.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use xoar_lab::cables::Cable;
use xoar_lab::drive::Place;
use xoar_lab::{Boot, Lab, Options, ReadyImage, Running};

use crate::output::{Failure, field};
use crate::session::Session;
use crate::terminal::{ESCAPE, RawTerminal};
use crate::time::seconds;
use crate::volumes::Source;

const DEFAULT_HOST: &str = "configs/hosts/public-cloud";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Only this one of two hosts [default: both, and for serial, link and capture the current one]
    #[arg(long = "host", id = "number", global = true, value_name = "1|2")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=2))]
    number: Option<u8>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Build a host's image, boot it, wait until it is ready, and make it the current host
    Up(Up),
    /// Power the lab's hosts off in order; their disks stay
    Down {
        /// Pull the plug instead
        #[arg(long)]
        cut_power: bool,
        /// How long guests have to shut down before they are destroyed
        #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "30")]
        grace: Duration,
    },
    /// Say whether the lab runs; the status is 1 if it does not
    Status,
    /// Join the host's serial line; Ctrl-] leaves, and so does the end of a piped input
    Serial,
    /// Lead a port of 10.0.2.2 in the lab (80, or 8000 to 8007) to a port on this machine's loopback
    Forward { port: u16, local_port: u16 },
    /// Open a loopback port that leads to a server in the lab, and print its address
    Expose {
        #[arg(value_name = "ADDRESS:PORT")]
        target: std::net::SocketAddrV4,
        /// The NetBack whose network it is on
        #[arg(long, value_name = "NAME", default_value = "netback")]
        backend: String,
    },
    /// Pull the cable of one of a NetBack's NICs, or plug it in again
    Link {
        #[arg(value_parser = ["down", "up"])]
        state: String,
        #[command(flatten)]
        place: Port,
    },
    /// Write the frames on a NIC's cable to a pcap file, until --stop
    Capture {
        #[arg(required_unless_present = "stop")]
        file: Option<PathBuf>,
        /// End the capture on that cable
        #[arg(long, conflicts_with = "file")]
        stop: bool,
        #[command(flatten)]
        place: Port,
    },
    /// Take the audit database away from the running host, or bring it back
    Database {
        #[arg(value_parser = ["stop", "start"])]
        action: String,
    },
    /// QEMU runs this for each connection out of the lab.
    #[command(hide = true)]
    Relay { port: u16 },
    /// The lab runs this for each network that two hosts share.
    #[command(hide = true)]
    Switch { qemu: PathBuf, netdev: String },
    /// The lab runs this for each disk that has a volatile cache.
    #[command(hide = true)]
    Drive { file: PathBuf, controller: String, port: String },
}

#[derive(clap::Args)]
struct Port {
    /// The NetBack that has the NIC
    #[arg(long, value_name = "NAME", default_value = "netback")]
    backend: String,
    /// Which NIC of its bond
    #[arg(long, value_name = "NUMBER", default_value = "0")]
    port: usize,
}

#[derive(clap::Args)]
struct Up {
    /// The default is configs/hosts/public-cloud
    #[arg(value_name = "HOSTDIR")]
    host: Option<PathBuf>,
    /// Boot this many hosts from HOSTDIR, on one network and with one audit database
    #[arg(long, value_name = "1|2", default_value_t = 1, conflicts_with = "image")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=2))]
    hosts: u8,
    /// Put a file on the first host's disks, in place of any volume of that name
    #[arg(long = "volume", value_name = "NAME=FILE", value_parser = volume)]
    volumes: Vec<(String, PathBuf)>,
    /// Boot with UEFI (OVMF) instead of a BIOS
    #[arg(long)]
    uefi: bool,
    /// Boot from a CD instead of a USB stick
    #[arg(long)]
    cd: bool,
    /// Skip the image and GRUB, and tune Xen and the CPU for the emulator's speed
    #[arg(long, conflicts_with_all = ["uefi", "cd", "image"])]
    quick: bool,
    /// Give the machine one CPU whose clock is its count of instructions, to measure work by
    #[arg(long)]
    icount: bool,
    /// Boot what `xoar image` has made of HOSTDIR, with blank disks and no audit database
    #[arg(long, value_name = "FILE.iso", conflicts_with = "volumes")]
    image: Option<PathBuf>,
    /// What `xoar image` was given as --credentials
    #[arg(long, value_name = "FOLDER", requires = "image")]
    credentials: Option<PathBuf>,
    /// Stay in the foreground, and cut the power when the standard input ends
    #[arg(long)]
    attached: bool,
    /// Start no PostgreSQL; the host keeps its audit log on its disk
    #[arg(long)]
    no_audit: bool,
    /// How long the boot may take
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "600")]
    timeout: Duration,
}

fn volume(text: &str) -> Result<(String, PathBuf), String> {
    let (name, file) = text.split_once('=').ok_or("write NAME=FILE")?;
    ::volumes::check_name(name).map_err(|error| error.to_string())?;
    Ok((name.into(), file.into()))
}

#[derive(Clone, Serialize)]
struct Status {
    number: u8,
    #[serde(flatten)]
    running: Running,
    serial_log: PathBuf,
}

/// The first host that runs, and all of them.
#[derive(Serialize)]
struct Statuses {
    #[serde(flatten)]
    first: Status,
    hosts: Vec<Status>,
}

fn statuses(places: &[Lab]) -> Result<Statuses> {
    let mut hosts = Vec::new();
    for lab in places {
        let (number, serial_log) = (lab.number(), lab.serial_log());
        hosts.extend(lab.alive()?.map(|running| Status { number, running, serial_log }));
    }
    let first = hosts.first().cloned().with_context(|| match places {
        [only] => {
            let number = only.number();
            format!("host {number} is off; start it with `xoar lab up --hosts 2 --host {number}`")
        }
        _ => "no lab runs; start one with `xoar lab up`".into(),
    })?;
    Ok(Statuses { first, hosts })
}

/// Of the `places` whose hosts run, the one of the chosen context, or else the first.
fn current<'a>(session: &Session, places: &'a [Lab]) -> Result<&'a Lab> {
    let Statuses { first, hosts } = statuses(places)?;
    let is_chosen = |host: &&Status| session.is_among(&host.running.contexts);
    let number = hosts.iter().find(is_chosen).unwrap_or(&first).number;
    places.iter().find(|lab| lab.number() == number).context("the host has gone")
}

pub fn run(session: &Session, Arguments { command, number }: Arguments) -> Result<()> {
    let lab = Lab::new(&session.home()?);
    let mut places = lab.hosts().to_vec();
    places.retain(|lab| number.is_none_or(|number| lab.number() == number));
    let alive = || current(session, &places);
    match command {
        Command::Up(options) => return up(session, places, options),
        Command::Down { cut_power, grace } => {
            let (patience, mut outcome) = (session.patience, Ok(()));
            // The database stops with the last, and one host's failure must not spare the other.
            for lab in places.iter().rev() {
                outcome = outcome.and(if cut_power {
                    lab.cut_power()
                } else {
                    lab.down(grace, patience)
                });
            }
            outcome?
        }
        Command::Status => {
            return session.show(&statuses(&places)?, |all| {
                for Status { running, serial_log, .. } in &all.hosts {
                    field("host", &running.host);
                    field("qemu_pid", running.qemu.pid);
                    field("contexts", running.contexts.join(" "));
                    field("serial_log", serial_log.display());
                }
            });
        }
        Command::Serial => return serial(alive()?),
        Command::Forward { port, local_port } => {
            alive()?;
            lab.forward(port, local_port)?;
        }
        Command::Expose { target, backend } => {
            let local = alive()?.expose(&backend, target)?;
            return session.show(&local, |local| crate::output::text(&format!("{local}\n")));
        }
        Command::Link { state, place: Port { backend, port } } => {
            alive()?.set_link(&Cable { backend: &backend, port }, state == "up")?
        }
        Command::Capture { file, place: Port { backend, port }, .. } => {
            alive()?.capture(&Cable { backend: &backend, port }, file.as_deref())?
        }
        Command::Database { action } if action == "stop" => lab.stop_database()?,
        Command::Database { .. } => alive()?.start_database()?,
        Command::Switch { qemu, netdev } => return xoar_lab::switch::run(&qemu, &netdev),
        Command::Drive { file, controller, port } => {
            return xoar_lab::drive::run(&file, &Place { controller, port });
        }
        // The standard error is the connection too, so a failure only closes it.
        Command::Relay { port } => {
            let relayed = xoar_lab::network::relay(&lab, port);
            return relayed.map_err(|_| Failure { status: 1, message: None }.into());
        }
    }
    session.done()
}

fn serial(lab: &Lab) -> Result<()> {
    let mut line = lab.serial_line()?;
    let terminal = RawTerminal::enter()?;
    let (interactive, mut keyboard) = (terminal.is_some(), line.try_clone()?);
    thread::spawn(move || {
        let mut keys = [0; 256];
        while let Ok(length @ 1..) = io::stdin().read(&mut keys) {
            let keys = &keys[..length];
            if interactive && keys.contains(&ESCAPE) || keyboard.write_all(keys).is_err() {
                break;
            }
        }
        // QEMU hangs up once the host has taken all that was sent.
        keyboard.shutdown(if interactive { Shutdown::Both } else { Shutdown::Write })
    });
    let mut shown = [0; 4096];
    while let Ok(length @ 1..) = line.read(&mut shown) {
        crate::output::write(&shown[..length]);
    }
    Ok(())
}

fn up(session: &Session, mut places: Vec<Lab>, up: Up) -> Result<()> {
    let Up {
        host,
        hosts,
        mut volumes,
        uefi,
        cd,
        quick,
        icount,
        image,
        credentials,
        attached,
        no_audit,
        timeout,
    } = up;
    places.retain(|lab| lab.number() <= hosts);
    ensure!(!places.is_empty(), "--host 2 needs --hosts 2");
    let host_folder = &host.unwrap_or_else(default_host);
    let host = crate::image::read_host(host_folder)?;
    let credentials = crate::image::credentials(session, &host, credentials)?;
    let mut converted = Vec::new();
    for (_, file) in volumes.iter_mut().filter(|(_, file)| file.is_file()) {
        let source =
            Source::open(file, None).context("only `xoar volume import` takes a --format")?;
        if let Some(raw) = source.converted()? {
            *file = raw.path().into();
            converted.push(raw);
        }
    }
    let start = Instant::now();
    // The database is no child of this process, so an interrupt has to leave time to stop it.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let input = attached.then(|| thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink())));
    let cancelled = || {
        interrupted.load(Ordering::Relaxed)
            || input.as_ref().is_some_and(|input| input.is_finished())
    };
    let options = Options {
        host_folder,
        boot: Boot { uefi, cd, quick, icount },
        image: image.map(|iso| ReadyImage { iso, credentials }),
        paired: hosts == 2,
        volumes: &volumes,
        attached,
        audit: !no_audit,
        timeout,
        progress: &|step| note!("[{:5.1} s] {step}", start.elapsed().as_secs_f32()),
        cancelled: &cancelled,
    };
    let started = Lab::up(&places, &host, &options)?;
    drop(converted);
    session.show(&statuses(&places)?, |_| {
        for Running { host, contexts, paired, .. } in &started {
            let context = contexts.first().map_or("", String::as_str);
            match (paired, session.is_among(contexts)) {
                (false, _) => say!("{host} is ready, and is the current host"),
                (true, true) => say!("{host} is ready as {context}, and is the current host"),
                (true, false) => say!("{host} is ready as {context}"),
            }
        }
    })?;
    if attached {
        while !cancelled() {
            thread::sleep(Duration::from_millis(100));
        }
        for (lab, running) in places.iter().zip(started) {
            // By now the folder may be another lab's.
            if lab.running()? == Some(running) {
                lab.cut_power()?;
            }
        }
    }
    Ok(())
}

/// The default host of the tree that this program was built or installed in, or else of the
/// current folder.
fn default_host() -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    let folders = program.ancestors().skip(1).take(4);
    let mut beside = folders.flat_map(|folder| [folder.into(), folder.join("share/xoar")]);
    let tree = beside.find(|tree: &PathBuf| tree.join(DEFAULT_HOST).is_dir());
    tree.unwrap_or_default().join(DEFAULT_HOST)
}
