//! What the API says about the booted copies of a stored guest that wait to be taken.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Take {
    /// The default is the stored guest's name with random digits.
    pub name: Option<String>,
    /// Rules beside those of the config.
    pub allow: Vec<String>,
    /// The manifest that gets them. Only a guest with several needs it.
    pub manifest: Option<String>,
    /// Each is a disk as in a config, or only a volume, which is then the first free writable `xvd`.
    pub disks: Vec<String>,
    /// Leave the guest paused.
    pub paused: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct SparePool {
    /// The stored guest's name.
    pub name: String,
    pub wanted: u32,
    pub ready: u32,
    pub booting: u32,
    /// Why the last one could not be made.
    pub error: Option<String>,
}
