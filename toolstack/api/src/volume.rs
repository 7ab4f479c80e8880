//! What the API says about volumes and the disks that hold them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Volume {
    pub name: String,
    /// The BlkBack that holds it.
    pub backend: String,
    pub size_bytes: u64,
    /// The guests that have it attached.
    pub used_by: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateVolume {
    pub name: String,
    pub size_bytes: u64,
    /// The default is the first delegated BlkBack.
    #[serde(default)]
    pub backend: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResizeVolume {
    pub size_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CloneVolume {
    /// Of the copy, which is made on the same disk.
    pub name: String,
}

/// An import makes a new volume of the body, or leaves nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImportQuery {
    /// The default is the first delegated BlkBack.
    pub backend: Option<String>,
    /// The body's SHA-256 in hexadecimal. A body that differs is refused.
    pub sha256: Option<String>,
    /// The body is a stream of extents, which leaves zeros out and ends in its own SHA-256.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub extents: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportQuery {
    /// Needed only where two BlkBacks hold a volume of that name.
    pub backend: Option<String>,
    /// The answer is a stream of extents, which leaves zeros out and ends in its own SHA-256.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub extents: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VolumeQuery {
    /// Needed only where two BlkBacks hold a volume of that name.
    pub backend: Option<String>,
}

/// Gives a BlkBack's blank disk an empty partition table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InitDisk {
    /// Also if the disk holds data that is not Xoar's, which is then lost.
    #[serde(default)]
    pub erase: bool,
    /// The default is the first delegated BlkBack.
    #[serde(default)]
    pub backend: Option<String>,
}
