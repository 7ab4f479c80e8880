//! What the API says about the guests that are stored on the host's disk.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The most bytes of JSON that a Toolstack saves beside its revocations, such as stored guests.
pub const MAX_STORED_BYTES: usize = 1975 << 10;

/// Replaces the config of a stored guest of that name, and keeps its other settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DefineGuest {
    /// The text of an `xl.cfg` file.
    pub config: String,
    /// `key=value` settings, read as further lines of the config.
    #[serde(default)]
    pub overrides: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateGuest {
    /// The text of an `xl.cfg` file, to replace the guest's. Without it the overrides are added.
    #[serde(default)]
    pub config: Option<String>,
    /// `key=value` settings, read as further lines of the config.
    #[serde(default)]
    pub overrides: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Updated {
    pub guest: StoredGuest,
    pub warnings: Vec<String>,
}

/// A read-only client gets `"(hidden)"` for the values of `user_data` and `ssh_keys`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct StoredGuest {
    pub name: String,
    pub config: String,
    pub overrides: Vec<String>,
    pub autostart: bool,
    pub order: u32,
    /// Of the guest of that name, if one exists.
    pub domid: Option<u16>,
    /// Why autostart failed in this boot.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Autostart {
    /// Whether the guest is started when the host boots.
    pub autostart: bool,
    /// Guests start by rising order, and then by name. It is 100 until it is set.
    #[serde(default)]
    pub order: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct StartQuery {
    /// Leave the guest paused.
    #[serde(default)]
    pub paused: bool,
}
