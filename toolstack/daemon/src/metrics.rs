//! Prometheus metrics, read from Xen and XenStore at each request.

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use xoar_api::{AuditStatus, DomainState, Guest, HostInfo, Service};

use crate::error::Result;
use crate::services::status;
use crate::vm::Vm;
use crate::xenstore::{self, QuotaRefusal, TOTALS};

/// A metric's name, its help, and its value for a `T`. Names that end in `_total` are counters.
type Column<T> = (&'static str, &'static str, fn(&T) -> f64);

const MIB: f64 = (1 << 20) as f64;

const HOST: &[Column<HostInfo>] = &[
    ("cpus", "Physical CPUs", |host| host.nr_cpus.into()),
    ("uptime_seconds", "Time since Xen started", |host| seconds(host.uptime_ns)),
    ("time_seconds", "The host's clock, since 1970", |host| seconds(host.wallclock_ns)),
    ("memory_bytes", "All memory", |host| bytes(host.memory.total_kib)),
    ("free_memory_bytes", "Free memory", |host| bytes(host.memory.free_kib)),
    ("service_memory_bytes", "Memory of service VMs", |host| bytes(host.memory.service_kib)),
    ("snapshot_memory_bytes", "Memory for snapshots", |host| bytes(host.memory.snapshot_kib)),
];

const AUDIT: &[Column<AuditStatus>] = &[
    ("database", "1 if the host has an audit database", |log| log.database.is_some().into()),
    ("up", "1 unless records fail to reach the database or the spool", |log| {
        log.trouble.is_none().into()
    }),
    ("backlog_records", "Records on the host that are in no database", |log| log.backlog as f64),
    ("spool_capacity_records", "Records that the spool has room for", |log| log.capacity as f64),
    ("dropped_records", "Old records that made room, at least", |log| log.dropped as f64),
];

const GUEST: &[Column<Guest>] = &[
    ("domid", "The domain id", |vm| vm.domid.into()),
    ("up", "1 unless it is paused or has ended", |vm| is_up(vm.state)),
    ("cpu_seconds_total", "CPU time of this run", |vm| seconds(vm.cpu_ns)),
    ("memory_bytes", "Memory", |vm| vm.memory_mib as f64 * MIB),
    ("vcpus", "vCPUs", |vm| vm.vcpus.into()),
    ("disks", "Disks", |vm| vm.disks.into()),
    ("vifs", "Network interfaces", |vm| vm.vifs.into()),
];

const SERVICE: &[Column<Service>] = &[
    ("up", "1 unless it is held, restarting or upgrading", |vm| is_up(vm.state)),
    ("cpu_seconds_total", "CPU time", |vm| seconds(vm.cpu_ns)),
    ("memory_bytes", "Memory", |vm| vm.memory_mib as f64 * MIB),
    ("guests", "Guests linked to it", |vm| vm.linked_guests.into()),
    ("restarts_total", "Rollbacks", |vm| vm.restarts as f64),
    ("crashes_total", "Rollbacks after a crash or a hang", |vm| vm.rollbacks.crashes as f64),
    ("downtime_seconds_total", "Time in rollbacks", |vm| seconds(vm.rollbacks.total_downtime_ns)),
];

const REFUSAL: &[Column<QuotaRefusal>] =
    &[("quota_refusals_total", "Requests that a quota stopped", |refusal| refusal.count as f64)];

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

fn bytes(kib: u64) -> f64 {
    kib as f64 * 1024.0
}

fn is_up(state: DomainState) -> f64 {
    matches!(state, DomainState::Running | DomainState::Blocked).into()
}

#[derive(Default)]
struct Sheet(Registry);

impl Sheet {
    fn add<T, const N: usize>(
        &self,
        (group, columns): (&str, &[Column<T>]),
        labels: [&str; N],
        rows: &[T],
        values: impl Fn(&T) -> [&str; N],
    ) -> prometheus::Result<()> {
        for (name, help, value) in columns {
            let options = Opts::new(*name, *help).namespace("xoar").subsystem(group);
            if name.ends_with("_total") {
                let metric = CounterVec::new(options, &labels)?;
                rows.iter()
                    .for_each(|row| metric.with_label_values(&values(row)).inc_by(value(row)));
                self.0.register(Box::new(metric))?;
            } else {
                let metric = GaugeVec::new(options, &labels)?;
                rows.iter().for_each(|row| metric.with_label_values(&values(row)).set(value(row)));
                self.0.register(Box::new(metric))?;
            }
        }
        Ok(())
    }
}

/// Writes the text format, version 0.0.4.
pub fn render(vm: &Vm, host: HostInfo, guests: &[Guest]) -> Result<String> {
    // A held XenStore must not hold up the scrape that would show it.
    let (totals, refusals) = match vm.is_store_held()? {
        true => Default::default(),
        false => (xenstore::totals(vm)?, xenstore::quota_refusals(vm)?),
    };
    let (sheet, services) = (Sheet::default(), status::list(vm)?);
    sheet.add(("audit", AUDIT), [], host.audit.as_slice(), |_| [])?;
    sheet.add(("host", HOST), [], &[host], |_| [])?;
    sheet.add(("guest", GUEST), ["name"], guests, |vm| [&vm.name])?;
    sheet.add(("service", SERVICE), ["name", "class"], &services, |vm| [&vm.name, &vm.class])?;
    sheet.add(("xenstore", REFUSAL), ["name", "quota"], &refusals, |it| [&it.vm, &it.quota])?;
    for ((name, help), total) in TOTALS.into_iter().zip(totals) {
        let name = if name == "requests" { "requests_total" } else { name };
        sheet.add(("xenstore", &[(name, help, |n: &u64| *n as f64)]), [], &[total], |_| [])?;
    }
    Ok(TextEncoder::new().encode_to_string(&sheet.0.gather())?)
}
