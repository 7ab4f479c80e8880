//! What the API says about bridges, the NICs behind them, and what guests send and store.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Bridge {
    pub name: String,
    /// The NetBack that has it.
    pub backend: String,
    /// Whether its frames reach the wire.
    pub uplink: bool,
    pub vlan: Option<u16>,
    pub mtu: u16,
    pub tenant_permits: bool,
    /// The Toolstacks that may use it. A tenant's Toolstack names only itself.
    pub toolstacks: Vec<String>,
    /// It was added through the API, and is not in `host.cfg`.
    pub added: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AddBridge {
    /// As an entry of the `bridge` list in `host.cfg`. Without `toolstacks=`, it is for the host's
    /// Toolstack alone.
    pub spec: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct BridgeQuery {
    /// The NetBack, where several have a bridge of that name.
    pub backend: Option<String>,
}

/// The NICs of one NetBack. Several are a bond.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Uplink {
    pub backend: String,
    pub ports: Vec<UplinkPort>,
    /// How often the traffic has moved to another port.
    pub failovers: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct UplinkPort {
    /// Its place among the devices in the NetBack's file, from 0.
    pub port: u32,
    pub mac: String,
    pub driver: String,
    pub link: bool,
    /// It is the one that carries the traffic.
    pub active: bool,
    pub mtu: u32,
}

/// What all vifs and disks of one run of a guest have carried, as the guest sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GuestCounters {
    pub name: String,
    pub serial: u64,
    #[serde(flatten)]
    pub totals: Totals,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Totals {
    pub transmit_bytes: u64,
    pub transmit_packets: u64,
    pub transmit_drops: u64,
    pub receive_bytes: u64,
    pub receive_packets: u64,
    pub receive_drops: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub reads: u64,
    pub writes: u64,
}
