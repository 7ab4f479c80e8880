//! Whose a volume is.

use std::fmt;

use sha2::{Digest, Sha256};

/// A Toolstack, by the start of the SHA-256 of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(pub(crate) [u8; 8]);

impl Owner {
    pub fn named(toolstack: &str) -> Self {
        let hash = Sha256::digest(toolstack);
        Self(std::array::from_fn(|index| hash[index]))
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", u64::from_be_bytes(self.0))
    }
}
