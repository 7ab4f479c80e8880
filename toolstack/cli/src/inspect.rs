//! The commands that print what the host says of itself: `info`, `dmesg`, `store` and `metrics`.

use anyhow::Result;
use serde_json::json;
use xoar_api::{Clock, Dmesg, HostInfo, Route, StoreCounters, StoreNode, StoreQuery};

use crate::output::{self, field};
use crate::session::Session;
use crate::update;

#[derive(clap::Args)]
pub struct Store {
    /// The subtree to print; the default is all that this Toolstack may read
    path: Option<String>,
    /// Print XenStore's counters instead
    #[arg(long, conflicts_with = "path")]
    counters: bool,
}

pub fn info(session: &Session) -> Result<()> {
    let host: HostInfo = session.client()?.call(&Route::Host)?;
    let mib = |kib: u64| json!(kib >> 10);
    let (audit, image) = (host.audit.as_ref(), host.image.as_ref());
    let given_up = image.and_then(|it| it.given_up.as_ref());
    let fields = [
        ("host", json!(host.host)),
        ("machine", json!("x86_64")),
        ("nr_cpus", json!(host.nr_cpus)),
        ("virt_caps", json!(host.virt_caps.join(" "))),
        ("cpu_features", json!(host.cpu_features)),
        ("total_memory", mib(host.memory.total_kib)),
        ("free_memory", mib(host.memory.free_kib)),
        ("service_memory", mib(host.memory.service_kib)),
        ("snapshot_memory", mib(host.memory.snapshot_kib)),
        ("image_memory", mib(host.memory.image_kib)),
        ("xen_version", json!(host.xen_version)),
        ("xen_source", json!(host.xen_source)),
        ("xoar_version", json!(host.xoar_version)),
        ("image", json!(image.map(|it| &it.name))),
        ("medium_image", json!(image.and_then(|it| it.medium.as_ref()))),
        ("image_trial_left", json!(image.and_then(|it| it.trial_left_s))),
        ("image_given_up", json!(given_up.map(|it| format!("{} {}", it.image, update::why(it))))),
        ("toolstack", json!(host.toolstack)),
        ("host_controls", json!(host.host_controls)),
        ("max_guests", json!(host.max_guests)),
        ("max_guest_memory", json!(host.max_guest_memory_mib)),
        ("boot_id", json!(host.boot_id)),
        ("uptime", json!(host.uptime_ns / 1_000_000_000)),
        ("time", json!(Clock { wallclock_ns: host.wallclock_ns }.to_string())),
        ("audit_database", json!(audit.map(|it| it.database.as_deref().unwrap_or("none")))),
        ("audit_backlog", json!(audit.map(|it| it.backlog))),
        ("audit_dropped", json!(audit.map(|it| it.dropped).filter(|dropped| *dropped > 0))),
        ("audit_trouble", json!(audit.and_then(|it| it.trouble.as_ref()))),
    ];
    let mut object = json!(host);
    for (key, value) in &fields {
        if object.get(key).is_none() {
            object[key] = value.clone();
        }
    }
    session.show(&object, |_| {
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            field(key, value.as_str().map_or_else(|| value.to_string(), String::from));
        }
    })
}

pub fn dmesg(session: &Session) -> Result<()> {
    let log: Dmesg = session.client()?.call(&Route::Dmesg)?;
    session.show(&log, |log| output::text(&log.text))
}

pub fn store(session: &Session, Store { path, counters }: Store) -> Result<()> {
    let client = session.client()?;
    if counters {
        let counters: StoreCounters = client.call(&Route::StoreCounters)?;
        return session
            .show(&counters, |all| all.iter().for_each(|(key, count)| field(key, count)));
    }
    let nodes: Vec<StoreNode> = client.call(&Route::Store(StoreQuery { path }))?;
    session.show(&nodes, |nodes| {
        nodes.iter().for_each(|node| say!("{} = {:?}", node.path, node.value))
    })
}

pub fn metrics(session: &Session) -> Result<()> {
    let text = std::io::read_to_string(session.client()?.download(&Route::Metrics)?)?;
    session.show(&text, |text| output::text(text))
}
