//! The module that the Builder loads beside a private application. The application trusts its
//! Toolstack, which wrote it.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::Route;

/// The most that one application's private files hold together.
pub const MAX_FILE_BYTES: u64 = 1 << 20;
/// An application's image is a volume, and so may be older than its host. The number is the format.
const MAGIC: &[u8] = b"xoar private 1\n";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle<'a> {
    /// The domain id of its guest.
    pub guest: u16,
    pub routes: Vec<Route>,
    /// Each is a normalised path, and the file's content.
    #[serde(borrow)]
    pub files: Vec<(&'a str, &'a [u8])>,
}

impl<'a> Bundle<'a> {
    pub fn encode(&self) -> Vec<u8> {
        // Nothing but a lack of memory could make this fail.
        postcard::to_extend(self, MAGIC.to_vec()).unwrap_or_default()
    }

    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(MAGIC)?).ok()
    }
}
