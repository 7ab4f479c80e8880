//! The commands. Their options are declared in the modules that carry them out.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::session::Session;
use crate::{
    audit, backups, console, contexts, credentials, devices, events, graph, guests, host, image,
    inspect, lab, moves, screen, services, shares, stored, top, volumes,
};

/// Builds and manages Xen hosts that have no dom0.
///
/// Any unique prefix is a command. A guest is named by its name or its domain id.
#[derive(Parser)]
#[command(name = "xoar", version, infer_subcommands = true, arg_required_else_help = true)]
pub struct Arguments {
    #[command(flatten)]
    pub session: Session,
    /// As in xl; it changes nothing
    #[arg(short, hide = true, action = clap::ArgAction::Count)]
    _verbose: u8,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create a guest from an xl.cfg file
    Create(guests::create::Options),
    /// List guests, or service VMs
    List(guests::list::Options),
    /// Attach to a guest's console; Ctrl-] leaves it
    Console(console::Options),
    /// Print a guest's console output without its escape sequences, also shortly after its end
    Logs {
        guest: String,
        /// Go on until the guest ends
        #[arg(short, long)]
        follow: bool,
        /// Show the run before the guest's last reboot or restart
        #[arg(short, long)]
        previous: bool,
    },
    /// Show an HVM guest's screen in a VNC viewer
    Vncviewer(screen::Options),
    /// Ask a guest to power off
    Shutdown(guests::ending::Stop),
    /// Ask a guest to reboot
    Reboot(guests::ending::Stop),
    /// End a guest at once
    Destroy {
        guest: String,
        /// As in xl; it changes nothing
        #[arg(short, hide = true)]
        _force: bool,
    },
    /// Stop running a guest
    Pause { guest: String },
    /// Let a paused guest run
    Unpause { guest: String },
    /// Wait until a guest ends, or prints a text
    ///
    /// The exit status is 0 for a power-off, 3 for a crash, 4 if the guest was destroyed, 5 if its
    /// transaction was aborted, and 124 if the time ran out.
    Wait(guests::ending::Wait),
    /// Print a guest's domain id
    Domid { guest: String },
    /// Print a guest's name
    Domname { guest: String },
    /// Give a guest another name, also a stored one
    Rename { guest: String, name: String },
    /// List guests' vCPUs
    VcpuList { guests: Vec<String> },
    #[command(flatten)]
    Share(shares::Command),
    /// Show what the guests use, again and again
    Top(top::Options),
    #[command(flatten)]
    Device(devices::Command),
    #[command(flatten)]
    Manifest(crate::manifests::Command),
    #[command(flatten)]
    Stored(stored::Command),
    #[command(flatten)]
    Spare(crate::spares::Command),
    /// Capture a guest's memory as an ELF core, and decrypt it on this machine
    DumpCore(moves::capture::GuestOptions),
    /// Save a guest's memory to an encrypted file, and take snapshots of its disks
    Save(moves::save::Options),
    /// Let a saved guest go on, also one that stock xl has saved
    Restore(moves::restore::Options),
    /// Move a guest and its disks to another host, while it runs
    Migrate(moves::migrate::Options),
    /// List the saves and migrations that are not over, and end one by hand
    #[command(subcommand)]
    Move(moves::Command),
    /// See what a guest has changed in a transaction, and commit or abort that
    #[command(subcommand)]
    Tx(crate::transactions::Command),
    /// Print what happens on the host, until interrupted
    Events(events::Options),
    /// Print the Prometheus metrics
    Metrics,
    /// Describe the host
    Info,
    /// Print Xen's log
    Dmesg,
    /// Print XenStore's nodes or counters
    Store(inspect::Store),
    /// Power the host off, reboot it, drain it, update it, wait for it, or set its clock
    #[command(subcommand)]
    Host(host::Command),
    /// Manage the disks and kernels on the host
    Volume(volumes::Options),
    /// Save a guest's config and disks from one instant to a folder, while it runs
    ///
    /// If the folder has an earlier backup, only the difference is sent.
    Backup(backups::take::Options),
    /// Make a stored guest and its volumes from a folder of backups
    Recover(backups::recover::Options),
    /// List, add and remove bridges and VLANs
    #[command(subcommand)]
    Bridge(crate::bridges::Command),
    /// Show the NICs, their links, and which of a bond carries the traffic
    Uplinks,
    /// Inspect, restart and upgrade service VMs
    #[command(subcommand)]
    Service(services::Command),
    /// Ask the audit log who was exposed to what, also with the host off
    Audit(Box<audit::Options>),
    /// Show who depends on what
    Graph {
        #[arg(long, value_enum, default_value_t)]
        format: graph::Format,
    },
    /// Check a guest's or service VM's file, or a host folder, with no host
    Check { file: PathBuf },
    /// Read volumes off a dead host's disks, with no host
    #[command(subcommand)]
    Rescue(crate::rescue::Command),
    /// Build a host's boot image
    Image(image::Options),
    /// Run a host in QEMU
    Lab(lab::Arguments),
    /// Choose the host and Toolstack that commands go to
    #[command(subcommand)]
    Context(contexts::Command),
    /// Issue, rotate and revoke client certificates
    #[command(subcommand)]
    Credential(credentials::Command),
    /// Print the API's OpenAPI document
    Openapi,
    /// Write a man page for each command into a folder
    Manual { folder: PathBuf },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    #[command(external_subcommand)]
    Other(Vec<String>),
}
