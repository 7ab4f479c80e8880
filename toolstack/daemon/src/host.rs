//! The host as Xen shows it to this Toolstack.

use rustix::time::{ClockId, Timespec, clock_settime};
use xen_abi::{Errno, Info, PAGE_SIZE, sys};
use xoar_api::{
    AuditStatus, Clock, Dmesg, EdgeKind, Graph, GraphEdge, GraphNode, HostInfo, HostMemory,
};
use xoar_guests::domain::mib;

use crate::error::{Error, Result};
use crate::vm::Vm;

const MAX_DMESG_BYTES: usize = 4 << 20;

pub fn info(vm: &Vm, audit: Option<AuditStatus>) -> Result<HostInfo> {
    let (host, own) = (vm.xen().host()?, vm.xen().info(vm.id())?);
    let limits = own.identity;
    let (major, minor) = vm.xen().version()?;
    let extra = vm.xen().version_text(sys::XENVER_extraversion, &mut [0; _])?.to_owned();
    let kib = |pages: u64| pages * PAGE_SIZE as u64 / 1024;
    Ok(HostInfo {
        host: vm.host_name().into(),
        toolstack: vm.name().into(),
        toolstack_restarts: own.restarts.count,
        host_controls: vm.has_host_controls(),
        xoar_version: env!("CARGO_PKG_VERSION").into(),
        xen_version: format!("{major}.{minor}{extra}"),
        xen_source: vm.xen().version_text(sys::XENVER_changeset, &mut [0; _])?.to_owned(),
        boot_id: hex::encode(host.boot_id),
        uptime_ns: host.uptime_ns,
        wallclock_ns: host.wallclock_ns,
        nr_cpus: host.cpus,
        // No host boots without these.
        virt_caps: ["hvm", "hvm_directio", "hap"].map(String::from).into(),
        cpu_features: cpu_features(&host.cpu_features),
        boot_retired: host.retired != 0,
        memory: HostMemory {
            total_kib: kib(host.total_pages),
            free_kib: kib(host.free_pages),
            service_kib: kib(host.service_pages),
            snapshot_kib: kib(host.snapshot_pages),
            boot_kib: kib(host.boot_pages),
            image_kib: kib(host.image_pages),
        },
        max_guests: Some(limits.max_guests).filter(|limit| *limit != 0),
        max_guest_memory_mib: Some(mib(limits.max_guest_pages.into())).filter(|l| *l != 0),
        audit,
        image: None,
    })
}

/// Leaves out the words at the end that have no feature.
fn cpu_features(words: &[u32]) -> String {
    let used = words.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1);
    Vec::from_iter(words[..used].iter().map(|word| format!("{word:08x}"))).join("-")
}

pub fn set_clock(vm: &Vm, Clock { wallclock_ns }: Clock) -> Result<()> {
    vm.require_host_controls("set the clock")?;
    vm.xen().set_clock(wallclock_ns).map_err(|errno| match errno {
        Errno::ERANGE => Error::ClockRange,
        _ => errno.into(),
    })?;
    // Linux reads Xen's clock only as it starts, and this VM checks certificates by its own.
    let (seconds, rest) = (wallclock_ns / 1_000_000_000, wallclock_ns % 1_000_000_000);
    let now = Timespec { tv_sec: seconds as i64, tv_nsec: rest as i64 };
    Ok(clock_settime(ClockId::Realtime, now).map_err(std::io::Error::from)?)
}

pub fn dmesg(vm: &Vm) -> Result<Dmesg> {
    vm.require_host_controls("read Xen's log")?;
    let (mut text, mut index, mut buffer) = (Vec::new(), 0, vec![0; 64 << 10]);
    while text.len() < MAX_DMESG_BYTES {
        let count = vm.xen().read_console(&mut index, &mut buffer)?;
        text.extend(&buffer[..count]);
        if count < buffer.len() {
            break;
        }
    }
    Ok(Dmesg { text: String::from_utf8_lossy(&text).into() })
}

pub fn graph(vm: &Vm) -> Result<Graph> {
    let (domains, mut edges) = (vm.all_domains()?, Vec::new());
    for info in &domains {
        let edge = |from, to, kind| GraphEdge { from, to, kind };
        edges.extend(info.links().iter().map(|&to| edge(info.domid, to, EdgeKind::Link)));
        edges.extend(info.owner().map(|to| edge(info.domid, to, EdgeKind::Owner)));
        let delegates = info.delegates().iter();
        edges.extend(delegates.map(|&from| edge(from, info.domid, EdgeKind::Delegation)));
    }
    let known = |domid| domains.iter().any(|info| info.domid == domid);
    edges.retain(|edge| known(edge.from) && known(edge.to));
    let node = |info: &Info| GraphNode {
        domid: info.domid,
        name: info.name().into(),
        class: info.class().name().into(),
        constraint_group: info.group().map(String::from),
    };
    Ok(Graph { nodes: domains.iter().map(node).collect(), edges })
}
