//! JSON for the API, XenStore and the disk.

use serde::Serialize;

pub fn json(value: &impl Serialize) -> Vec<u8> {
    // No type of the Toolstack has a map with keys other than text, so this cannot fail.
    serde_json::to_vec(value).unwrap_or_default()
}
