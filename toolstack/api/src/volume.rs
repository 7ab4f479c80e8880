//! What the API says about volumes and the disks that hold them.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub name: String,
    /// The BlkBack that holds it.
    pub backend: String,
    pub size_bytes: u64,
    /// The guests that have it attached.
    pub used_by: Vec<String>,
    /// The stored guests that need it, as a disk, a kernel or an initrd. It is null while the
    /// stored guests cannot be read.
    #[serde(default)]
    pub stored_by: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateVolume {
    pub name: String,
    pub size_bytes: u64,
    /// The default is the first delegated BlkBack.
    #[serde(default)]
    pub backend: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ResizeVolume {
    pub size_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CloneVolume {
    /// Of the copy, which is made on the same disk.
    pub name: String,
}

/// An import makes a new volume of the body, or leaves nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ImportQuery {
    /// The default is the first delegated BlkBack.
    pub backend: Option<String>,
    /// The body's SHA-256 in hexadecimal. A body that differs is refused.
    pub sha256: Option<String>,
    /// The path of the body's file. A config then writes to the volume only by its name, or by a
    /// path with the same last folder.
    pub path: Option<String>,
    /// The body is a stream of extents, which leaves zeros out and ends in its own SHA-256.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub extents: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ExportQuery {
    /// Needed only where two BlkBacks hold a volume of that name.
    pub backend: Option<String>,
    /// The answer is a stream of extents, which leaves zeros out and ends in its own SHA-256.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub extents: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct VolumeQuery {
    /// Only this BlkBack is asked. It is needed where two hold a volume of the same name.
    pub backend: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct DeleteQuery {
    /// Needed only where two BlkBacks hold a volume of that name.
    pub backend: Option<String>,
    /// Also if a stored guest needs the volume.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
}

/// A disk of a BlkBack's controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Drive {
    pub backend: String,
    pub model: String,
    /// No other disk of the controller has the same.
    pub serial: String,
    pub size_bytes: u64,
    pub content: DriveContent,
}

impl fmt::Display for Drive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, serial, size_bytes, .. } = self;
        let gib = *size_bytes as f64 / f64::from(1 << 30);
        write!(f, "the disk {model} (serial number {serial}, {gib:.1} GiB)")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DriveContent {
    Volumes,
    Blank,
    /// It holds data that is not Xoar's.
    Foreign,
    /// It is Xoar's, and its table cannot be read.
    Damaged,
    /// Its table has a newer format.
    Newer,
    /// It is too small, or cannot be read.
    Unusable,
}

/// Gives a BlkBack's blank disk an empty partition table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct InitDisk {
    /// Also if the disk holds data that is not Xoar's, which is then lost.
    #[serde(default)]
    pub erase: bool,
    /// The disk's serial number. It is needed where there is a choice, and to erase a table of
    /// Xoar's that cannot be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<String>,
    /// The default is the first delegated BlkBack.
    #[serde(default)]
    pub backend: Option<String>,
}
