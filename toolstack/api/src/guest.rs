//! What the API says about a guest, from its creation to its end.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateGuest {
    /// The text of an `xl.cfg` file.
    pub config: String,
    /// `key=value` settings, read as further lines of the config.
    #[serde(default)]
    pub overrides: Vec<String>,
    /// Leave the guest paused.
    #[serde(default)]
    pub paused: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Created {
    pub guest: Guest,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Guest {
    pub name: String,
    pub domid: u16,
    /// Never reused within a boot of the host. A guest that reboots gets a new one.
    pub serial: u64,
    /// A guest that is half built or half gone has none.
    #[serde(default)]
    pub uuid: Option<String>,
    pub memory_mib: u64,
    pub vcpus: u16,
    pub state: DomainState,
    pub cpu_ns: u64,
    #[serde(default)]
    pub disks: u32,
    #[serde(default)]
    pub vifs: u32,
    /// Its writes to a disk are paused until the pool has room for them.
    #[serde(default)]
    pub waits_for_space: bool,
    /// The stored guest whose spare it is, until it is taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare_of: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Vcpu {
    pub id: u32,
    /// The CPU that it last ran on, unless it is offline.
    pub cpu: Option<u32>,
    pub running: bool,
    pub blocked: bool,
    pub cpu_ns: u64,
    /// The CPUs that it may run on, as `all` or as in `0-3,8`.
    #[serde(default = "all_cpus")]
    pub hard_affinity: String,
    /// The CPUs that it prefers.
    #[serde(default = "all_cpus")]
    pub soft_affinity: String,
}

fn all_cpus() -> String {
    "all".into()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rename {
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DomainState {
    Running,
    Blocked,
    Paused,
    Shutdown,
    Crashed,
    Dying,
    /// Service VMs only.
    Held,
    Restarting,
    Upgrading,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum GuestAction {
    /// Asks the guest, and does not wait.
    Shutdown,
    /// Asks the guest, and does not wait.
    Reboot,
    Pause,
    Unpause,
}

impl crate::target::Word for GuestAction {
    const ALL: &[(&str, Self)] = &[
        ("shutdown", Self::Shutdown),
        ("reboot", Self::Reboot),
        ("pause", Self::Pause),
        ("unpause", Self::Unpause),
    ];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct WaitQuery {
    /// Wait for this run of the guest, and not for the latest one of that name.
    pub serial: Option<u64>,
    #[serde(default)]
    pub wait_ms: u64,
}

/// How a run of a guest ended. It is known once `on_poweroff` or its kin has been carried out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Exit {
    pub name: String,
    pub domid: u16,
    pub serial: u64,
    pub reason: ExitReason,
    /// The serial number of the run that replaced it.
    pub restarted_as: Option<u64>,
    /// Why a restart that was due did not happen.
    pub restart_error: Option<String>,
    /// Why it found nothing to start. That counts as a crash, and no restart follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot_error: Option<String>,
    /// The id of the transaction that this run was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transaction: Option<String>,
    /// How often the manifest of that transaction has refused it something, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusals: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExitReason {
    Poweroff,
    Reboot,
    Crash,
    Watchdog,
    Destroyed,
}
