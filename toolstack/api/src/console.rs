//! What the API says about a guest's console and its screen.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ConsoleQuery {
    /// Read this run of the guest, and not the latest one of that name.
    pub serial: Option<u64>,
    /// Read the run before the latest one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub previous: bool,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConsoleType {
    Pv,
    Serial,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct InputQuery {
    /// Type to this run of the guest, whatever it is called by now.
    pub serial: Option<u64>,
    #[serde(rename = "type")]
    pub kind: Option<ConsoleType>,
}

/// A connection to an HVM guest's VNC server. The next one ends it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, IntoParams,
)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Viewer {
    pub session: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ScreenQuery {
    pub session: u64,
    /// How many bytes of the session the viewer has. The server forgets those.
    #[serde(default)]
    pub offset: u64,
    #[serde(default)]
    pub wait_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ScreenChunk {
    /// What the VNC server sent from the offset on; base64 in JSON.
    #[serde(with = "base64_text")]
    #[schema(value_type = String)]
    pub data: Vec<u8>,
    /// The session is over and nothing follows `data`.
    pub ended: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ConsoleChunk {
    pub serial: u64,
    /// Where `data` starts: later than was asked for if the buffer has dropped those bytes.
    pub offset: u64,
    /// Raw bytes; base64 in JSON.
    #[serde(with = "base64_text")]
    #[schema(value_type = String)]
    pub data: Vec<u8>,
    /// This run is over and nothing follows `data`.
    pub ended: bool,
    /// This run is to be replaced by another, and had written so many bytes when that was decided.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarting_from: Option<u64>,
}

impl ConsoleChunk {
    /// The offset to ask for next.
    pub fn next_offset(&self) -> u64 {
        self.offset.saturating_add(self.data.len() as u64)
    }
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
