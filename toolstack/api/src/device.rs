//! What the API says about a guest's disks and vifs.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Attach {
    /// One entry of a config's `disk` or `vif` list.
    pub spec: String,
    /// How long both ends have to connect. The default, and the most, is 2 minutes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
    /// Answer once the backend has the device, and leave the guest to connect when it can.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_wait: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct InsertCd {
    /// A volume's name, or a path as in a config.
    pub target: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct DetachQuery {
    /// Take the disk even if the guest has not written out what it holds for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Disk {
    /// Such as `xvda`.
    pub vdev: String,
    pub volume: String,
    pub writable: bool,
    #[serde(flatten)]
    pub connection: Connection,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Vif {
    pub mac: String,
    pub bridge: String,
    pub ip: Option<String>,
    /// Those that its NetBack has seen the guest lease or take, beside the ones in `ip`.
    #[serde(default)]
    pub addresses: Vec<String>,
    #[serde(flatten)]
    pub connection: Connection,
}

/// The two ends of a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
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
