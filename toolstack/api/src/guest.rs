//! What the API says about guests, their consoles and their devices.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Created {
    pub guest: Guest,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Guest {
    pub name: String,
    pub domid: u16,
    /// Never reused within a boot of the host. A guest that reboots gets a new one.
    pub serial: u64,
    pub memory_mib: u64,
    pub vcpus: u16,
    pub state: DomainState,
    pub cpu_ns: u64,
    #[serde(default)]
    pub disks: u32,
    #[serde(default)]
    pub vifs: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Vcpu {
    pub id: u32,
    /// The CPU that it last ran on, unless it is offline.
    pub cpu: Option<u32>,
    pub running: bool,
    pub blocked: bool,
    pub cpu_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rename {
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitQuery {
    /// Wait for this run of the guest, and not for the latest one of that name.
    pub serial: Option<u64>,
    #[serde(default)]
    pub wait_ms: u64,
}

/// How a run of a guest ended. It is known once `on_poweroff` or its kin has been carried out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Exit {
    pub name: String,
    pub domid: u16,
    pub serial: u64,
    pub reason: ExitReason,
    /// The serial number of the run that replaced it.
    pub restarted_as: Option<u64>,
    /// Why a restart that was due did not happen.
    pub restart_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExitReason {
    Poweroff,
    Reboot,
    Crash,
    Watchdog,
    Destroyed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConsoleQuery {
    /// Read this run of the guest, and not the latest one of that name.
    pub serial: Option<u64>,
    /// Counted from the first byte that the guest wrote.
    #[serde(default)]
    pub offset: u64,
    /// How long to wait if there is nothing at `offset` yet.
    #[serde(default)]
    pub wait_ms: u64,
    #[serde(rename = "type")]
    pub kind: Option<ConsoleType>,
}

/// The default is the serial port of a guest that has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConsoleType {
    Pv,
    Serial,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InputQuery {
    /// Type to this run of the guest, whatever it is called by now.
    pub serial: Option<u64>,
    #[serde(rename = "type")]
    pub kind: Option<ConsoleType>,
}

/// A connection to an HVM guest's VNC server. The next one ends it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Viewer {
    pub session: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScreenQuery {
    pub session: u64,
    /// How many bytes of the session the viewer has. The server forgets those.
    #[serde(default)]
    pub offset: u64,
    #[serde(default)]
    pub wait_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ScreenChunk {
    /// What the VNC server sent from the offset on; base64 in JSON.
    #[serde(with = "base64_text")]
    #[schemars(with = "String")]
    pub data: Vec<u8>,
    /// The session is over and nothing follows `data`.
    pub ended: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ConsoleChunk {
    pub serial: u64,
    /// Where `data` starts: later than was asked for if the buffer has dropped those bytes.
    pub offset: u64,
    /// Raw bytes; base64 in JSON.
    #[serde(with = "base64_text")]
    #[schemars(with = "String")]
    pub data: Vec<u8>,
    /// This run is over and nothing follows `data`.
    pub ended: bool,
}

impl ConsoleChunk {
    /// The offset to ask for next.
    pub fn next_offset(&self) -> u64 {
        self.offset.saturating_add(self.data.len() as u64)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Attach {
    /// One entry of a config's `disk` or `vif` list.
    pub spec: String,
    /// How long both ends have to connect. The default, and the most, is 2 minutes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Disk {
    /// Such as `xvda`.
    pub vdev: String,
    pub volume: String,
    pub writable: bool,
    #[serde(flatten)]
    pub connection: Connection,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Vif {
    pub mac: String,
    pub bridge: String,
    pub ip: Option<String>,
    #[serde(flatten)]
    pub connection: Connection,
}

/// The two ends of a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Connection {
    /// The device's number in XenStore.
    pub devid: u32,
    pub backend: String,
    pub backend_domid: u16,
    pub backend_path: String,
    pub constraint_group: Option<String>,
    /// Xenbus states: 4 is connected, 0 is unknown.
    pub frontend_state: u8,
    pub backend_state: u8,
}

mod base64_text {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
