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
    /// This counts the blocks that it has, including those that it shares with other volumes.
    #[serde(default)]
    pub used_bytes: u64,
    /// A snapshot never changes.
    #[serde(default)]
    pub snapshot: bool,
    /// All of its room is set aside, where any other volume takes room as it is written.
    #[serde(default)]
    pub reserved: bool,
    /// By the host's clock, since 1970.
    #[serde(default)]
    pub created_s: u64,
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
    /// All of its room is set aside at once, so that a full pool does not pause its guest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reserved: bool,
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
    /// This names the clone or the snapshot, which is made in the same pool.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RevertVolume {
    /// It is in the same pool, and stays.
    pub snapshot: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RenameVolume {
    pub name: String,
    /// The stored guests that need the volume keep the old name, as for a volume that will take it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leave_stored: bool,
}

/// The room in one BlkBack's pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    pub backend: String,
    /// The pool has this much for all Toolstacks together.
    pub size_bytes: u64,
    /// No Toolstack uses this much of it.
    pub free_bytes: u64,
    /// This Toolstack may use this much. The other fields are about this Toolstack too.
    pub quota_bytes: u64,
    pub used_bytes: u64,
    /// Its guests can write this much more before they pause.
    pub available_bytes: u64,
    /// About this much of what it uses belongs to deleted volumes that are being zeroed.
    pub freeing_bytes: u64,
    pub volumes: u64,
    /// So many disks of its guests wait for room.
    pub paused_disks: u64,
}

impl Pool {
    /// Says how much of what this Toolstack can have it uses, rounded down.
    pub fn percent_used(&self) -> u64 {
        let [used, available] = [self.used_bytes, self.available_bytes].map(u128::from);
        (100 * used).checked_div(used + available).unwrap_or(0) as u64
    }
}

/// An import makes a new volume of the body, or applies a difference, or changes nothing.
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
    /// The body is a volume stream, which is quicker, and may be a difference.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stream: bool,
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
    /// The answer is a volume stream, which is quicker.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stream: bool,
    /// The answer is a volume stream with the difference from this snapshot.
    pub since: Option<String>,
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

/// Gives a BlkBack's pool its blank disks, or one disk, and makes the pool if there is none.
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
