//! Prometheus metrics, read from Xen, XenStore and the backends at each request.

use std::cell::RefCell;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use vm_settings::network::column::*;
use xoar_api::{AuditStatus, DomainState, Guest, HostInfo, Pool, Service, Uplink, UplinkPort};
use xoar_guests::device::Bus;

use crate::counters::Counted;
use crate::error::Result;
use crate::network::uplinks;
use crate::services::status;
use crate::vm::Vm;
use crate::xenstore::{self, QuotaRefusal, TOTALS};

/// A metric's name, its help, and its value for a `T`. Names that end in `_total` are counters.
pub type Column<T> = (&'static str, &'static str, fn(&T) -> f64);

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

/// A vif and its number.
type Vif<'a> = (&'a Counted, String);

fn vif_columns<'a>() -> [Column<Vif<'a>>; 6] {
    fn count<const COLUMN: usize>((vif, _): &Vif) -> f64 {
        vif.sum(COLUMN) as f64
    }
    [
        ("transmit_bytes_total", "Bytes that it has sent", count::<SENT_BYTES>),
        ("transmit_packets_total", "Packets that it has sent", count::<SENT_PACKETS>),
        ("transmit_drops_total", "Its packets that were refused or lost", count::<SENT_DROPS>),
        ("receive_bytes_total", "Bytes that it has received", count::<RECEIVED_BYTES>),
        ("receive_packets_total", "Packets that it has received", count::<RECEIVED_PACKETS>),
        ("receive_drops_total", "Packets that it could not take", count::<RECEIVED_DROPS>),
    ]
}

const UPLINK: &[Column<Uplink>] =
    &[("failovers_total", "Moves of a bond to another port", |it| it.failovers as f64)];

/// A port, its NetBack and its number.
const PORT: &[Column<(UplinkPort, [String; 2])>] = &[
    ("link_up", "1 if the NIC has a link", |(port, _)| port.link.into()),
    ("active", "1 if the NIC is the one that carries the traffic", |(port, _)| port.active.into()),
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

/// The text so far. Each metric is written as it is added, so that the thousands of series of a
/// full host are never in memory at once.
#[derive(Default)]
pub struct Sheet(RefCell<String>);

impl Sheet {
    /// Adds each column as a metric. Of several rows with the same labels, the last counts.
    pub fn add<T, const N: usize>(
        &self,
        (group, columns): (&str, &[Column<T>]),
        labels: [&str; N],
        rows: &[T],
        values: impl Fn(&T) -> [&str; N],
    ) -> prometheus::Result<()> {
        let mut rows = Vec::from_iter(rows.iter().rev());
        rows.sort_by_key(|row| values(row));
        rows.dedup_by_key(|row| values(row));
        let mut series = Vec::from_iter(rows.iter().map(|row| labelled(labels, values(row))));
        for (name, help, value) in columns.iter().filter(|_| !rows.is_empty()) {
            let is_counter = name.ends_with("_total");
            for (metric, row) in series.iter_mut().zip(&rows) {
                let (mut counter, mut gauge) = (Counter::default(), Gauge::default());
                counter.set_value(value(row));
                gauge.set_value(value(row));
                if is_counter { metric.set_counter(counter) } else { metric.set_gauge(gauge) }
            }
            let mut family = [MetricFamily::default()];
            family[0].set_name(format!("xoar_{group}_{name}"));
            family[0].set_help(help.to_string());
            family[0].set_field_type(if is_counter {
                MetricType::COUNTER
            } else {
                MetricType::GAUGE
            });
            family[0].set_metric(series);
            TextEncoder::new().encode_utf8(&family, &mut self.0.borrow_mut())?;
            series = family[0].take_metric();
        }
        Ok(())
    }
}

fn labelled<const N: usize>(labels: [&str; N], values: [&str; N]) -> Metric {
    let mut pairs = Vec::from_iter(labels.into_iter().zip(values));
    pairs.sort();
    let pair = |(name, value): (&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    };
    let mut metric = Metric::default();
    metric.set_label(pairs.into_iter().map(pair).collect());
    metric
}

fn add_network(sheet: &Sheet, devices: &[Counted], uplinks: &[Uplink]) -> prometheus::Result<()> {
    let vifs = devices.iter().filter(|it| it.device.bus() == Bus::Vif);
    let vifs = Vec::from_iter(vifs.map(|vif| (vif, vif.device.devid.to_string())));
    let columns = ("guest_network", &vif_columns()[..]);
    sheet.add(columns, ["name", "vif"], &vifs, |(vif, number)| [&vif.guest, number])?;
    let ports = Vec::from_iter(uplinks.iter().flat_map(|Uplink { backend, ports, .. }| {
        ports.iter().map(|port| (port.clone(), [backend.clone(), port.port.to_string()]))
    }));
    sheet.add(("uplink", PORT), ["backend", "port"], &ports, |(_, [a, b])| [a, b])?;
    sheet.add(("uplink", UPLINK), ["backend"], uplinks, |it| [&it.backend])
}

/// Writes the text format, version 0.0.4.
pub fn render(
    vm: &Vm,
    host: HostInfo,
    guests: &[Guest],
    devices: &[Counted],
    pools: &[Pool],
) -> Result<String> {
    // A held XenStore must not hold up the scrape that would show it.
    let (totals, refusals, uplinks) = match vm.is_store_held()? {
        true => Default::default(),
        false => (xenstore::totals(vm)?, xenstore::quota_refusals(vm)?, uplinks::list(vm)?),
    };
    let (sheet, services) = (Sheet::default(), status::list(vm)?);
    sheet.add(("audit", AUDIT), [], host.audit.as_slice(), |_| [])?;
    sheet.add(("host", HOST), [], &[host], |_| [])?;
    sheet.add(("guest", GUEST), ["name"], guests, |vm| [&vm.name])?;
    add_network(&sheet, devices, &uplinks)?;
    crate::storage::metrics::add_to(&sheet, pools, devices)?;
    sheet.add(("service", SERVICE), ["name", "class"], &services, |vm| [&vm.name, &vm.class])?;
    sheet.add(("xenstore", REFUSAL), ["name", "quota"], &refusals, |it| [&it.vm, &it.quota])?;
    for ((name, help), total) in TOTALS.into_iter().zip(totals) {
        let name = if name == "requests" { "requests_total" } else { name };
        sheet.add(("xenstore", &[(name, help, |n: &u64| *n as f64)]), [], &[total], |_| [])?;
    }
    Ok(sheet.0.into_inner())
}
