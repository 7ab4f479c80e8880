//! What the API says about service VMs.

use crate::guest::DomainState;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Service {
    pub name: String,
    pub domid: u16,
    pub serial: u64,
    /// `builder`, `xenstore-logic`, `xenstore-state`, `console`, `netback`, `blkback`,
    /// `toolstack`, `qemu` or `custom`.
    pub class: String,
    pub memory_mib: u64,
    pub vcpus: u16,
    pub state: DomainState,
    pub cpu_ns: u64,
    pub version: String,
    /// SHA-256, in hexadecimal.
    pub image_hash: String,
    pub policy: RestartPolicy,
    /// The timer's interval or the watchdog's; 0 for none.
    pub policy_ms: u32,
    pub has_snapshot: bool,
    pub restarts: u64,
    pub rollbacks: Rollbacks,
    /// How many requests XenStore has served, read after `restarts`. Only in XenStore-Logic's own
    /// status, and only for the host's Toolstack.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requests: Option<u64>,
    /// The group that it now serves: `""` is that of untagged guests, and `None` means any.
    pub constraint_group: Option<String>,
    pub linked_guests: u32,
    /// Toolstacks, by name where this one may know it and otherwise by domain id.
    pub delegated_to: Vec<String>,
    /// PCI addresses, such as `0000:01:00.0`.
    pub devices: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RestartPolicy {
    None,
    Timer,
    Event,
}

/// Xen's counters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Rollbacks {
    /// Restarts by crash or watchdog.
    pub crashes: u64,
    /// `none`, `timer`, `self`, `request`, `watchdog`, `crash`, `regroup`, `client` or `fallback`.
    pub last_cause: String,
    pub last_downtime_ns: u64,
    pub total_downtime_ns: u64,
    pub last_pages: u32,
    pub pages_restored: u64,
    /// The pages that a rollback would compare now.
    pub retained_pages: u32,
    /// Memory set aside for copies.
    pub reserved_pages: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ServiceAction {
    /// Returns once a driver VM serves again. A Toolstack that restarts itself answers first.
    Restart,
    Hold,
    Release,
}

impl crate::target::Word for ServiceAction {
    const ALL: &[(&str, Self)] =
        &[("restart", Self::Restart), ("hold", Self::Hold), ("release", Self::Release)];
}

/// Replaces a driver VM's image. The parts are volumes, imported beforehand.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Upgrade {
    pub kernel: String,
    /// With the VM's `/init` and modules. The Toolstack adds its settings.
    pub ramdisk: String,
    /// The default is the command line that driver VMs boot with.
    #[serde(default)]
    pub cmdline: Option<String>,
    pub version: String,
    /// How long the new image has to come up before the old one returns. The default is 2 minutes.
    #[serde(default)]
    pub timeout_ms: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ServiceLogs {
    /// Raw: clean it before it reaches a terminal.
    pub text: String,
    pub denials: Vec<Denial>,
}

/// Something that Xen has refused a service VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Denial {
    /// FLASK's `class.permission`.
    pub permission: String,
    pub count: u32,
    /// The policy allows it, but not on the domain that it was aimed at.
    pub unrelated: bool,
    /// The line that would allow it, such as `permit_hypercall("sysctl.physinfo")`, if one would.
    pub missing: Option<String>,
}

/// A row of the paper's Table 2.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Privileges {
    pub name: String,
    pub class: String,
    /// What its class may do beyond any guest.
    pub class_operations: Vec<String>,
    /// What its `permit_hypercall` lines add.
    pub permitted_hypercalls: Vec<String>,
    pub devices: Vec<String>,
    pub delegated_to: Vec<String>,
    pub policy: RestartPolicy,
    pub policy_ms: u32,
}
