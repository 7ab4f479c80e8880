//! The identity of a volume's content, which outlasts a transfer to another pool.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::random::random_id;

/// Volumes with the same stamp have the same bytes. It is drawn at random when a snapshot is taken
/// of content that has none, and copies inherit it. As text it is 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "u128", into = "u128")]
pub struct Stamp(pub [u8; 16]);

impl Stamp {
    pub(crate) fn random() -> Result<Self, Error> {
        Ok(Self::from(u128::from(random_id()?) << 64 | u128::from(random_id()?)))
    }
}

impl From<u128> for Stamp {
    fn from(number: u128) -> Self {
        Self(number.to_be_bytes())
    }
}

impl From<Stamp> for u128 {
    fn from(stamp: Stamp) -> Self {
        Self::from_be_bytes(stamp.0)
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", u128::from(*self))
    }
}

impl FromStr for Stamp {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        u128::from_str_radix(text, 16).map(Self::from)
    }
}
