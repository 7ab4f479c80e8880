//! What the API says about saves, restores and migrations. `docs/moves.md` has the order of the
//! requests.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::stream::Summary;

/// A save or a migration, as one host knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Move {
    /// A migration has the same on both hosts, and in their audit logs.
    pub id: String,
    pub guest: String,
    pub state: MoveState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MoveState {
    Saving,
    Sending,
    /// The source has given the guest away, and runs it again only if the target discards it.
    Given,
    Receiving,
    /// The guest is the target's, for good.
    Arrived,
    /// The target will never run the guest.
    Discarded,
    /// This host knows no such move.
    Over,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MoveStep {
    /// The source notes on its disk that the guest is given away.
    Give,
    /// The target notes on its disk that the guest is its own and runs it, or else discards it.
    Take,
    /// Either host undoes its part, unless it has given or taken the guest.
    Cancel,
    /// The source runs the guest again, also after it has given it away.
    Resume,
    /// The source destroys its copy, and either host forgets the move.
    Finish,
}

impl crate::target::Word for MoveStep {
    const ALL: &[(&str, Self)] = &[
        ("give", Self::Give),
        ("take", Self::Take),
        ("cancel", Self::Cancel),
        ("resume", Self::Resume),
        ("finish", Self::Finish),
    ];
}

/// What a guest has been told of its machine that its config does not say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Layout {
    /// Its domain has this much beside the guest's `memory`, for the PV shim or for firmware.
    pub extra_mib: u32,
    /// This is the `maxmem` that it has booted with.
    pub seen_mib: u32,
    /// These are the device numbers of its vifs, in the config's order.
    pub vifs: Vec<u32>,
    /// These are the numbers of an HVM guest's disks and vifs that its QemuVM emulates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub emulated_disks: Vec<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub emulated_vifs: Vec<u32>,
}

/// A guest that is to migrate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Migrant {
    pub name: String,
    /// This describes it as it runs.
    pub config: String,
    pub layout: Layout,
    pub stored: Option<StoredMigrant>,
    pub volumes: Vec<MigrantVolume>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct StoredMigrant {
    pub config: String,
    pub overrides: Vec<String>,
    pub autostart: bool,
    pub order: u32,
    /// The guest takes this config at its next reboot.
    pub is_newer: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct MigrantVolume {
    pub name: String,
    pub backend: String,
    /// Each is a disk's vdev, `kernel` or `ramdisk`.
    pub uses: Vec<String>,
    pub size_bytes: u64,
    /// It needs about this much room.
    pub used_bytes: u64,
    /// Stands for the one path that may write to the volume.
    pub origin: u64,
    /// It is null if the guest writes to the volume.
    pub content: Option<Summary>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Invitation {
    pub id: String,
    /// Only the source's Mover reads this.
    pub ticket: String,
    /// These are the positions of the volumes that the target lacks.
    pub volumes: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Migrate {
    /// The request is refused if the guest has changed since it was described so.
    pub migrant: Migrant,
    pub invitation: Invitation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RoundQuery {
    /// The guest is suspended first. A save has only this round.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub last: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RestoreQuery {
    /// These lines of a config override the saved one's.
    pub settings: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// A disk that has changed since the save gets its content from then back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub revert: bool,
    /// The disks are used as they are, which corrupts a file system that has changed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_disks: bool,
}

/// What a saved guest's config has in a comment on its first line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedGuest {
    pub layout: Layout,
    /// These are the writable ones. A guest from stock Xen lists none.
    pub disks: Vec<SavedDisk>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedDisk {
    pub vdev: String,
    /// This is the name of the snapshot from the instant of the save.
    pub snapshot: String,
    pub content: crate::SnapshotId,
}

impl SavedGuest {
    /// The number is the format's version.
    const START: &str = "# xoar-saved 1 ";

    pub fn before(&self, config: &str) -> String {
        format!("{}{}\n{config}", Self::START, serde_json::json!(self))
    }

    /// Returns `None` if the text is another format's.
    pub fn of(text: &str) -> Option<Self> {
        serde_json::from_str(text.strip_prefix(Self::START)?.lines().next()?).ok()
    }
}
