//! What the API says about backups of whole guests.
//!
//! The answer of a backup and the body of a recovery have one shape: the length of a
//! [`GuestBackup`] as a 64-bit big-endian number, its JSON, and a volume stream for each of its
//! volumes in turn.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::stored::StoredGuest;
use crate::stream::Summary;
use crate::volume::Volume;

/// A config of the largest size fits, however JSON has to escape it.
const MAX_DESCRIPTION_BYTES: u64 = 2 << 20;

/// Two snapshots with the same id have the same bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SnapshotId(pub String);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BackUp {
    /// The client chooses a number for each place where it stores a guest's backups.
    #[serde(default)]
    pub series: u16,
    /// The host keeps the writable disks' snapshots, for the next backup of that series.
    #[serde(default)]
    pub keep: bool,
    /// What the client has of earlier backups. A volume whose snapshot is still on the host is sent
    /// as its difference from that, and any other whole.
    #[serde(default)]
    pub since: Vec<BackupBase>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BackupBase {
    pub volume: String,
    pub snapshot: SnapshotId,
    pub content: Summary,
}

/// A guest at one instant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GuestBackup {
    pub guest: String,
    /// By the host's clock, since 1970.
    pub time_s: u64,
    pub was_running: bool,
    pub config: String,
    pub overrides: Vec<String>,
    pub autostart: bool,
    pub order: u32,
    pub volumes: Vec<BackupVolume>,
    /// What the backup lacks.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct BackupVolume {
    pub name: String,
    pub backend: String,
    /// Each is a disk's vdev, `kernel` or `ramdisk`.
    pub uses: Vec<String>,
    pub writable: bool,
    pub size_bytes: u64,
    /// Stands for the one path that may write to the volume.
    pub origin: u64,
    pub snapshot: SnapshotId,
    /// The stream is a difference from the base that the client has named.
    pub is_difference: bool,
    /// This is the name of that base, if the host has kept it. The client deletes it once it has
    /// stored this backup.
    pub since: Option<String>,
    /// The client of a recovery fills this in from the end of the volume's stream.
    pub content: Option<Summary>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RecoverQuery {
    /// Makes a copy of the guest under this name, with disks and MAC addresses of its own.
    pub name: Option<String>,
    /// The default for each volume is the BlkBack of the name that it was on, or else the first.
    pub backend: Option<String>,
    /// A stored guest of that name and the writable disks' volumes are overwritten.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replace: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Recovered {
    pub guest: StoredGuest,
    /// They are in the backup's order.
    pub volumes: Vec<Volume>,
}

impl GuestBackup {
    /// Returns the bytes that come before the volumes' streams.
    pub fn to_bytes(&self) -> io::Result<Vec<u8>> {
        let json = serde_json::to_vec(self)?;
        Ok([&(json.len() as u64).to_be_bytes()[..], &json].concat())
    }

    /// Reads those bytes, which are not trusted.
    pub fn read_from(mut body: impl Read) -> io::Result<Self> {
        let mut length = [0; 8];
        body.read_exact(&mut length)?;
        let length = u64::from_be_bytes(length);
        if length > MAX_DESCRIPTION_BYTES {
            return Err(io::Error::other("the body does not start with a backup's description"));
        }
        let mut json = vec![0; length as usize];
        body.read_exact(&mut json)?;
        Ok(serde_json::from_slice(&json)?)
    }
}
