//! What the API says about the host as a whole.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Clock {
    /// Since 1970, UTC, and in the years 2000 to 2069.
    pub wallclock_ns: u64,
}

impl Clock {
    pub fn at(time: SystemTime) -> Self {
        let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { wallclock_ns: since.as_nanos().try_into().unwrap_or(u64::MAX) }
    }

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let time = humantime::parse_rfc3339_weak(text.trim());
        time.map(Self::at).map_err(|_| "write the time in UTC, such as 2030-01-31T12:00:00Z")
    }
}

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(self.wallclock_ns))
            .fmt(f)
    }
}

/// Xen's log. The text is raw: clean it before it reaches a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Dmesg {
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PowerAction {
    Poweroff,
    Reboot,
}

/// Answered at once; the host then stops its guests, its disks and its audit log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Power {
    pub action: PowerAction,
    /// How long guests have to shut down before they are destroyed. The default is a minute.
    #[serde(default)]
    pub grace_ms: Option<u64>,
}

/// Who depends on what, among the domains that Xen shows to this Toolstack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Graph {
    pub nodes: Vec<GraphNode>,
    pub edges: Vec<GraphEdge>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GraphNode {
    pub domid: u16,
    pub name: String,
    /// `guest`, or a service VM's class.
    pub class: String,
    pub constraint_group: Option<String>,
}

/// Domain `from` depends on domain `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct GraphEdge {
    pub from: u16,
    pub to: u16,
    pub kind: EdgeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EdgeKind {
    /// A client and its service.
    Link,
    /// A guest and its Toolstack.
    Owner,
    /// A Toolstack and a service VM that it may link guests to.
    Delegation,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StoreQuery {
    /// The subtree to dump. The default is all that this Toolstack may read.
    pub path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StoreNode {
    pub path: String,
    /// Raw, and perhaps written by a guest.
    pub value: String,
}

/// XenStore-State's counters, by name. `refusals/VM/QUOTA` is how often a quota stopped a VM.
pub type StoreCounters = BTreeMap<String, u64>;
