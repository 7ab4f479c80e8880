//! `xoar top`: what the VMs use.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use xoar_api::{AuditStatus, Guest, GuestCounters, HostInfo, Route, Service, Totals};
use xoar_client::Client;

use crate::guests::list::flags;
use crate::output::{self, table};
use crate::session::Session;
use crate::time::seconds;

/// Moves the cursor home and clears the screen.
const CLEAR: &[u8] = b"\x1b[H\x1b[2J";
const SECTOR: u64 = 512;

#[derive(clap::Args)]
pub struct Options {
    /// The time between updates
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds, default_value = "3")]
    delay: Duration,
    /// End after this many updates; with --json the default is 1
    #[arg(short, long, value_name = "COUNT")]
    iterations: Option<usize>,
    /// Print one update after another, as when the output is no terminal
    #[arg(short, long)]
    batch: bool,
    /// Also show the service VMs
    #[arg(long)]
    services: bool,
    /// Begin each update with the host and its audit backlog, as on a terminal
    #[arg(long)]
    summary: bool,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    vm: Guest,
    /// Of one CPU, since the last update.
    cpu_percent: f64,
    #[serde(flatten)]
    totals: Totals,
}

fn sample(client: &Client, services: bool) -> Result<Vec<Guest>> {
    let mut vms: Vec<Guest> = client.call(&Route::Guests)?;
    let services: Vec<Service> = if services { client.call(&Route::Services)? } else { Vec::new() };
    for Service { name, domid, serial, memory_mib, vcpus, state, cpu_ns, .. } in services {
        vms.push(Guest {
            uuid: None,
            name,
            domid,
            serial,
            memory_mib,
            vcpus,
            state,
            cpu_ns,
            disks: 0,
            vifs: 0,
            waits_for_space: false,
            spare_of: None,
        });
    }
    Ok(vms)
}

pub fn run(session: &Session, options: &Options) -> Result<()> {
    let client = session.client()?;
    let updates = options.iterations.unwrap_or(if session.json { 1 } else { usize::MAX });
    let redraws = !options.batch && !session.json && std::io::stdout().is_terminal();
    let (mut then_ns, mut used) = (0, BTreeMap::new());
    // The first look only gives the first update something to compare with.
    for update in 0..=updates {
        let (vms, host) =
            (sample(&client, options.services)?, client.call::<HostInfo>(&Route::Host)?);
        let passed = host.uptime_ns.saturating_sub(std::mem::replace(&mut then_ns, host.uptime_ns));
        let before =
            std::mem::replace(&mut used, vms.iter().map(|vm| (vm.serial, vm.cpu_ns)).collect());
        let counters: Vec<GuestCounters> =
            if update > 0 { client.call(&Route::GuestCounters)? } else { Vec::new() };
        let totals = BTreeMap::from_iter(counters.into_iter().map(|it| (it.serial, it.totals)));
        let mut rows = Vec::from_iter(vms.into_iter().map(|vm| {
            let spent = vm.cpu_ns.saturating_sub(before.get(&vm.serial).copied().unwrap_or(0));
            let totals = totals.get(&vm.serial).copied().unwrap_or_default();
            Row { vm, totals, cpu_percent: 100.0 * spent as f64 / passed.max(1) as f64 }
        }));
        rows.sort_by(|a, b| b.cpu_percent.total_cmp(&a.cpu_percent));
        if update > 0 {
            output::write(if redraws { CLEAR } else { b"" });
            session.show(&rows, |rows| print(&host, rows, redraws || options.summary))?;
        }
        if update < updates {
            let most = if update == 0 { Duration::from_secs(1) } else { Duration::MAX };
            std::thread::sleep(options.delay.min(most));
        }
    }
    Ok(())
}

fn describe(audit: &AuditStatus) -> String {
    let AuditStatus { database, backlog, capacity, trouble, .. } = audit;
    let place = match database {
        Some(database) => format!("wait for the database at {database}"),
        None => "are on the host, which has no database".into(),
    };
    let trouble = trouble.as_ref().map(|why| format!("; {why}")).unwrap_or_default();
    format!("Audit backlog: {backlog} records {place}, and the spool holds {capacity}{trouble}")
}

/// The columns have `xentop`'s names, as far as the host counts them.
fn print(host: &HostInfo, rows: &[Row], with_summary: bool) {
    let (total, free) = (host.memory.total_kib, host.memory.free_kib);
    if with_summary {
        say!(
            "{}: Xen {}, {} CPUs, {total}k memory, {free}k free",
            host.host,
            host.xen_version,
            host.nr_cpus
        );
        host.audit.iter().for_each(|audit| say!("{}", describe(audit)));
        say!("");
    }
    let rows = rows.iter().map(|Row { vm, cpu_percent, totals }| {
        let kib = vm.memory_mib << 10;
        let [memory, share] =
            [kib.to_string(), format!("{:.1}", 100.0 * kib as f64 / total as f64)];
        [
            vm.name.clone(),
            flags(vm.state).into(),
            (vm.cpu_ns / 1_000_000_000).to_string(),
            format!("{cpu_percent:.1}"),
            memory.clone(),
            share.clone(),
            memory,
            share,
            vm.vcpus.to_string(),
            vm.vifs.to_string(),
            vm.disks.to_string(),
            (totals.transmit_bytes >> 10).to_string(),
            (totals.receive_bytes >> 10).to_string(),
            totals.transmit_drops.saturating_add(totals.receive_drops).to_string(),
            totals.reads.to_string(),
            totals.writes.to_string(),
            (totals.read_bytes / SECTOR).to_string(),
            (totals.written_bytes / SECTOR).to_string(),
        ]
    });
    let header = [
        "NAME",
        "STATE",
        "CPU(sec)",
        "CPU(%)",
        "MEM(k)",
        "MEM(%)",
        "MAXMEM(k)",
        "MAXMEM(%)",
        "VCPUS",
        "NETS",
        "VBDS",
        "NETTX(k)",
        "NETRX(k)",
        "NETDROP",
        "VBD_RD",
        "VBD_WR",
        "VBD_RSECT",
        "VBD_WSECT",
    ];
    table(header, rows);
}
