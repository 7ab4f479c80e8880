//! What the API says about a host's images: the one on its boot medium, and its updates.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct HostImage {
    /// The time at which it was made, in UTC.
    pub name: String,
    /// Whether it is the boot medium's own. Any other is an update on the disk.
    pub on_medium: bool,
    pub state: ImageState,
    pub running: bool,
    /// Whether the next boot starts it.
    pub next: bool,
    pub given_up: Option<GivenUp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ImageState {
    /// The next boot tries it once.
    Waiting,
    /// This is its first boot, and it has not been confirmed.
    OnTrial,
    Good,
    GivenUp,
}

/// Why an update never boots again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GivenUp {
    pub image: String,
    /// One of `unseen`, `refused`, `failed`, `interrupted`, `unconfirmed`, `withdrawn` and
    /// `superseded`.
    pub reason: String,
    /// The same as a sentence.
    pub message: String,
}

/// The image that a host runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RunningImage {
    pub name: String,
    /// The name of the boot medium's image. Only the host's Toolstack knows it, and only if a
    /// medium has started the host.
    pub medium: Option<String>,
    /// While the image is on trial, how long there is to confirm it.
    pub trial_left_s: Option<u64>,
    /// The latest update, if that has been given up.
    pub given_up: Option<GivenUp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct UpdateQuery {
    /// Takes an update that stores data in a format which the running image cannot read.
    #[serde(default)]
    pub convert: bool,
    /// The body is the update's first 4096 bytes. The host checks them and makes room, and stores
    /// nothing.
    #[serde(default)]
    pub check: bool,
}

/// An update that a host has accepted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Update {
    pub image: String,
    /// How long its first boot waits to be confirmed.
    pub trial_s: u32,
}
