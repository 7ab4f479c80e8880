//! What the API says about the host as a whole.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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
    /// The package that Xen was built from, with a remark if it is not the tested one.
    #[serde(default)]
    pub xen_source: String,
    /// In hexadecimal. New at each boot.
    pub boot_id: String,
    pub uptime_ns: u64,
    /// Since 1970, UTC.
    pub wallclock_ns: u64,
    pub nr_cpus: u32,
    pub virt_caps: Vec<String>,
    /// What a new guest's CPU has, as a `cpu_baseline` lists it.
    #[serde(default)]
    pub cpu_features: String,
    /// The Bootstrapper has given up its memory and rights.
    pub boot_retired: bool,
    pub memory: HostMemory,
    /// This Toolstack's limits.
    pub max_guests: Option<u32>,
    pub max_guest_memory_mib: Option<u64>,
    /// Only from the host's Toolstack.
    #[serde(default)]
    pub audit: Option<AuditStatus>,
    /// A host from before there were updates has none.
    #[serde(default)]
    pub image: Option<crate::RunningImage>,
}

/// Where the host's audit records are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AuditStatus {
    /// The address of its database. With none, the host keeps its records.
    pub database: Option<String>,
    /// How many are on the host and in no database. Of those in Xen's ring, at most 64 count.
    pub backlog: u64,
    /// How many the spool has room for in all. It is 0 while there is no spool.
    pub capacity: u64,
    /// With no database, at least this many older records have made room for newer ones.
    pub dropped: u64,
    /// Why records are not reaching the database or the spool.
    pub trouble: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct AuditQuery {
    /// The `next` of an earlier answer. The default is the oldest record.
    #[serde(default)]
    pub from: u64,
}

/// Some of the records that a host with no audit database keeps, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AuditRecords {
    /// Each has the columns of `audit.log` that a host sends, and `time_us` since 1970 by its clock.
    pub records: Vec<serde_json::Value>,
    /// Where to go on, unless these are the last. It holds until the Toolstack restarts.
    pub next: Option<u64>,
}

/// Xen's own accounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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

    /// Reads a date and a time of day. They are in UTC, unless an offset east of it follows.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        Self::read(&text.trim().to_uppercase()).ok_or(
            "write the time as 2030-01-31T12:00:00Z, or with an offset as \"2030-01-31 14:00 UTC+2\"",
        )
    }

    fn read(text: &str) -> Option<Self> {
        let (date, rest) = text.split_once(['T', ' '])?;
        let rest = rest.trim_start();
        let end = rest.find(|c: char| !c.is_ascii_digit() && !":.".contains(c));
        let (time, zone) = rest.split_at(end.unwrap_or(rest.len()));
        let seconds = if time.len() == "12:00".len() { ":00" } else { "" };
        // The library would read `12:00:00.5+02:00` as UTC, so it gets no zone.
        let local = humantime::parse_rfc3339(&format!("{date}T{time}{seconds}Z")).ok()?;

        let zone = zone.replace(' ', "");
        let offset = ["UTC", "GMT", "Z"].iter().find_map(|name| zone.strip_prefix(name));
        let Some((sign, offset)) = offset.unwrap_or(&zone).split_at_checked(1) else {
            return offset.unwrap_or(&zone).is_empty().then(|| Self::at(local));
        };
        let (hours, minutes) = match offset.len() {
            ..=2 => (offset, "00"),
            length => offset.split_once(':').or(offset.split_at_checked(length - 2))?,
        };
        let number = |digits: &str, limit: u64| {
            digits.parse::<u64>().ok().filter(|n| *n <= limit && !digits.starts_with('+'))
        };
        let offset = Duration::from_secs(number(hours, 14)? * 3600 + number(minutes, 59)? * 60);
        match sign {
            "+" => local.checked_sub(offset),
            "-" => local.checked_add(offset),
            _ => None,
        }
        .map(Self::at)
    }
}

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(self.wallclock_ns))
            .fmt(f)
    }
}

/// Xen's log. The text is raw: clean it before it reaches a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Dmesg {
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PowerAction {
    Poweroff,
    Reboot,
}

/// Answered at once; the host then stops its guests, its disks and its audit log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Power {
    pub action: PowerAction,
    /// How long guests have to shut down before they are destroyed. The default is a minute.
    #[serde(default)]
    pub grace_ms: Option<u64>,
    /// Goes ahead although audit records would be lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
}

/// Who depends on what, among the domains that Xen shows to this Toolstack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Graph {
    pub nodes: Vec<GraphNode>,
    pub edges: Vec<GraphEdge>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GraphNode {
    pub domid: u16,
    pub name: String,
    /// `guest`, or a service VM's class.
    pub class: String,
    pub constraint_group: Option<String>,
}

/// Domain `from` depends on domain `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GraphEdge {
    pub from: u16,
    pub to: u16,
    pub kind: EdgeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EdgeKind {
    /// A client and its service.
    Link,
    /// A guest and its Toolstack.
    Owner,
    /// A Toolstack and a service VM that it may link guests to.
    Delegation,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct StoreQuery {
    /// The subtree to dump. The default is all that this Toolstack may read.
    pub path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct StoreNode {
    pub path: String,
    /// Raw, and perhaps written by a guest.
    pub value: String,
}

/// XenStore-State's counters, by name. `refusals/VM/QUOTA` is how often a quota stopped a VM.
pub type StoreCounters = BTreeMap<String, u64>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clocks_offset_counts_east_of_utc() {
        let read = |typed| Clock::parse(typed).map(|clock| clock.to_string());
        for typed in [
            "2030-01-31T12:00:00Z",
            " 2030-01-31 12:00\r",
            "2030-01-31 12:00:00 utc",
            "2030-01-31T14:00:00.5+02:00",
            "2030-01-31T14:00:00+0200",
            "2030-01-31 14:00 UTC+2",
            "2030-01-31 17:30 GMT +5:30",
            "2030-01-31 07:00 -05",
        ] {
            assert_eq!(read(typed).as_deref(), Ok("2030-01-31T12:00:00Z"), "{typed}");
        }
        for bad in ["CET", "CET+1", "+", "+25", "+2:60", "++2", "UTC2", "+5.5", "é", "+é1", "PM"]
        {
            assert!(Clock::parse(&format!("2030-01-31 12:00 {bad}")).is_err(), "{bad}");
        }
    }
}
