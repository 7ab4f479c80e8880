//! What the API says about the host as a whole.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostInfo {
    pub host: String,
    /// The Toolstack that answers.
    pub toolstack: String,
    /// How often it has been rolled back. A request that was open then is never answered.
    #[serde(default)]
    pub toolstack_restarts: u64,
    /// Whether it has the host-wide controls.
    pub host_controls: bool,
    pub xoar_version: String,
    pub xen_version: String,
    /// In hexadecimal. New at each boot.
    pub boot_id: String,
    pub uptime_ns: u64,
    /// Since 1970, UTC.
    pub wallclock_ns: u64,
    pub nr_cpus: u32,
    pub virt_caps: Vec<String>,
    /// The Bootstrapper has given up its memory and rights.
    pub boot_retired: bool,
    pub memory: HostMemory,
    /// This Toolstack's limits.
    pub max_guests: Option<u32>,
    pub max_guest_memory_mib: Option<u64>,
}

/// Xen's own accounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostMemory {
    pub total_kib: u64,
    pub free_kib: u64,
    /// Given to service VMs.
    pub service_kib: u64,
    /// Set aside for their snapshots.
    pub snapshot_kib: u64,
    /// Still held by the Bootstrapper and PCIBack.
    pub boot_kib: u64,
    /// The firmware and the QemuVM's image, which Xen keeps for the Builder.
    pub image_kib: u64,
}

/// Xen's log. The text is raw: clean it before it reaches a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dmesg {
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PowerAction {
    Poweroff,
    Reboot,
}

/// Answered at once; the host then stops its guests, its disks and its audit log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Power {
    pub action: PowerAction,
    /// How long guests have to shut down before they are destroyed. The default is a minute.
    #[serde(default)]
    pub grace_ms: Option<u64>,
}

/// Who depends on what, among the domains that Xen shows to this Toolstack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Graph {
    pub nodes: Vec<GraphNode>,
    pub edges: Vec<GraphEdge>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GraphNode {
    pub domid: u16,
    pub name: String,
    /// `guest`, or a service VM's class.
    pub class: String,
    pub constraint_group: Option<String>,
}

/// Domain `from` depends on domain `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GraphEdge {
    pub from: u16,
    pub to: u16,
    pub kind: EdgeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EdgeKind {
    /// A client and its service.
    Link,
    /// A guest and its Toolstack.
    Owner,
    /// A Toolstack and a service VM that it may link guests to.
    Delegation,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoreQuery {
    /// The subtree to dump. The default is all that this Toolstack may read.
    pub path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreNode {
    pub path: String,
    /// Raw, and perhaps written by a guest.
    pub value: String,
}

/// XenStore-State's counters, by name.
pub type StoreCounters = BTreeMap<String, u64>;
