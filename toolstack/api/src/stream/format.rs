//! The parts of a volume stream that its encoder and its decoder share.

use std::hash::Hasher;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;
use utoipa::ToSchema;

use super::blocks::Fingerprint;

pub const MAGIC: [u8; 8] = *b"\x89XoarVol";
pub(super) const VERSION: u64 = 1;
/// This bit of an extent's length says that the extent is zeros, which do not follow.
pub(super) const ZEROS: u64 = 1 << 63;

/// What identifies a volume's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    pub size_bytes: u64,
    pub fingerprint: Fingerprint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub size: u64,
    /// A difference has the content that it changes here, which is no larger than `size`.
    pub base: Option<Summary>,
}

/// Covers each number of a stream so far, and each extent's bytes by their fingerprint.
#[derive(Default)]
pub(super) struct Checksum(XxHash64);

impl Checksum {
    pub fn add(&mut self, number: u64) {
        self.0.write(&number.to_be_bytes());
    }

    pub fn value(&self) -> u64 {
        self.0.finish()
    }
}
