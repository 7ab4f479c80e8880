//! Hot-plugging and listing a guest's disks and vifs.

use std::time::Duration;

use anyhow::Result;
use xoar_api::{Attach, DetachQuery, Disk, InsertCd, Route, Vif};

use crate::output::table;
use crate::session::Session;
use crate::time::seconds;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a running guest a disk
    BlockAttach {
        guest: String,
        /// As in a config's `disk` list, whole or as separate words
        #[arg(required = true)]
        spec: Vec<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Take a disk from a guest, by vdev or device number
    ///
    /// The guest first writes out what it holds for the disk. If it does not, the disk stays.
    BlockDetach {
        guest: String,
        disk: String,
        /// Take it without asking, and lose what the guest has not written out
        #[arg(short, long)]
        force: bool,
    },
    /// List a guest's disks
    BlockList { guest: String },
    /// Put a volume into an HVM guest's CD drive, in place of any CD that it has
    CdInsert {
        guest: String,
        /// The drive's vdev, such as hdc
        drive: String,
        /// A volume, or a path as in a config
        target: String,
    },
    /// Empty an HVM guest's CD drive
    CdEject { guest: String, drive: String },
    /// Give a running guest a vif
    NetworkAttach {
        guest: String,
        /// As in a config's `vif` list, whole or as separate words
        spec: Vec<String>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Take a vif from a guest, by index or MAC
    NetworkDetach { guest: String, vif: String },
    /// List a guest's vifs
    NetworkList { guest: String },
}

#[derive(clap::Args)]
pub struct Limit {
    /// Take the device away again if it has not connected by then; at most 2 minutes
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Do not wait for the guest to connect, as a paused one cannot
    #[arg(long)]
    no_wait: bool,
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let client = session.client()?;
    match command {
        Command::BlockAttach { guest, spec, limit } => {
            let disk: Disk = client.send(&Route::AttachDisk(guest), &joined(&spec, limit))?;
            session.show(&disk, |_| ())
        }
        Command::NetworkAttach { guest, spec, limit } => {
            let vif: Vif = client.send(&Route::AttachVif(guest), &joined(&spec, limit))?;
            session.show(&vif, |_| ())
        }
        Command::BlockDetach { guest, disk, force } => {
            client.call::<()>(&Route::DetachDisk(guest, disk, DetachQuery { force }))?;
            session.done()
        }
        Command::CdInsert { guest, drive, target } => {
            client.send::<()>(&Route::InsertCd(guest, drive), &InsertCd { target })?;
            session.done()
        }
        Command::CdEject { guest, drive } => {
            client.call::<()>(&Route::EjectCd(guest, drive))?;
            session.done()
        }
        Command::NetworkDetach { guest, vif } => {
            client.call::<()>(&Route::DetachVif(guest, vif))?;
            session.done()
        }
        Command::BlockList { guest } => session
            .show::<Vec<Disk>>(&client.call(&Route::Disks(guest))?, |disks| list_disks(disks)),
        Command::NetworkList { guest } => {
            session.show::<Vec<Vif>>(&client.call(&Route::Vifs(guest))?, |vifs| list_vifs(vifs))
        }
    }
}

/// `target=` takes the rest of a spec, so as a word of its own it goes last.
fn joined(words: &[String], Limit { timeout, no_wait }: Limit) -> Attach {
    let mut words: Vec<_> = words.iter().map(|word| word.trim_end_matches(',')).collect();
    words.sort_by_key(|word| word.starts_with("target="));
    Attach {
        spec: words.join(","),
        timeout_ms: timeout.map(|time| time.as_millis() as u64),
        no_wait,
    }
}

// The columns are xl's, in its places. The API reports no ports and rings, so those are empty.

fn list_disks(disks: &[Disk]) {
    let rows = disks.iter().map(|Disk { connection: end, .. }| {
        [
            end.devid.to_string(),
            end.backend_domid.to_string(),
            end.backend_path.rsplit('/').nth(1).unwrap_or_default().to_owned(),
            end.frontend_state.to_string(),
            String::new(),
            String::new(),
            end.backend_path.clone(),
        ]
    });
    table(["Vdev", "BE", "handle", "state", "evt-ch", "ring-ref", "BE-path"], rows);
}

fn list_vifs(vifs: &[Vif]) {
    let rows = vifs.iter().map(|Vif { mac, connection: end, .. }| {
        [
            end.devid.to_string(),
            end.backend_domid.to_string(),
            mac.clone(),
            end.devid.to_string(),
            end.frontend_state.to_string(),
            String::new(),
            String::new(),
            end.backend_path.clone(),
        ]
    });
    table(
        ["Idx", "BE", "Mac Addr.", "handle", "state", "evt-ch", "tx-/rx-ring-ref", "BE-path"],
        rows,
    );
}
