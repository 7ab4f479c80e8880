//! The commands. Their options are declared in the modules that carry them out.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::session::Session;
use crate::{
    audit, configs, console, contexts, devices, graph, guests, host, lab, screen, services, volumes,
};

/// Builds and manages Xen hosts that have no dom0.
///
/// Any unique prefix is a command. A guest is named by its name or its domain id.
#[derive(Parser)]
#[command(name = "xoar", version, infer_subcommands = true, arg_required_else_help = true)]
pub struct Arguments {
    #[command(flatten)]
    pub session: Session,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create a guest from an xl.cfg file
    Create(guests::Create),
    /// List guests, or service VMs
    List(guests::List),
    /// Attach to a guest's console; Ctrl-] leaves it
    Console(console::Options),
    /// Show an HVM guest's screen in a VNC viewer
    Vncviewer(screen::Options),
    /// Ask a guest to power off
    Shutdown(guests::Stop),
    /// Ask a guest to reboot
    Reboot(guests::Stop),
    /// End a guest at once
    Destroy { guest: String },
    /// Stop running a guest
    Pause { guest: String },
    /// Let a paused guest run
    Unpause { guest: String },
    /// Wait until a guest ends, or prints a text
    ///
    /// The exit status is 0 for a power-off, 3 for a crash, 4 if the guest was destroyed, and 124
    /// if the time ran out.
    Wait(guests::Wait),
    /// Print a guest's domain id
    Domid { guest: String },
    /// Print a guest's name
    Domname { guest: String },
    #[command(flatten)]
    Device(devices::Command),
    /// Describe the host
    Info,
    /// Print Xen's log
    Dmesg,
    /// Print XenStore's nodes or counters
    Store(host::Store),
    /// Power the host off, reboot it, or wait for it
    #[command(subcommand)]
    Host(host::Command),
    /// Manage the disks and kernels on the host
    Volume(volumes::Options),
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
    /// Build a host's boot image
    Image(configs::Image),
    /// Run a host in QEMU
    #[command(subcommand)]
    Lab(lab::Command),
    /// Choose the host and Toolstack that commands go to
    #[command(subcommand)]
    Context(contexts::Command),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    #[command(external_subcommand)]
    Other(Vec<String>),
}
