//! One entry of a node's permission list. Trusts nobody.

use crate::message::Errno;
use crate::text::{DomId, decimal};
use core::{fmt, str::FromStr};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    None,
    Read,
    Write,
    Both,
}

impl Access {
    pub fn reads(self) -> bool {
        matches!(self, Self::Read | Self::Both)
    }

    pub fn writes(self) -> bool {
        matches!(self, Self::Write | Self::Both)
    }
}

/// A list's first entry names the node's owner, and gives the access of everyone not listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permission {
    pub access: Access,
    pub domain: DomId,
}

impl Permission {
    /// `n<domain>`: as the first entry, an owner that shares with nobody.
    pub const fn owner(domain: DomId) -> Self {
        Self { access: Access::None, domain }
    }

    /// `r<domain>`
    pub const fn read(domain: DomId) -> Self {
        Self { access: Access::Read, domain }
    }

    /// `b<domain>`
    pub const fn both(domain: DomId) -> Self {
        Self { access: Access::Both, domain }
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = match self.access {
            Access::None => 'n',
            Access::Read => 'r',
            Access::Write => 'w',
            Access::Both => 'b',
        };
        write!(out, "{letter}{}", self.domain)
    }
}

impl FromStr for Permission {
    type Err = Errno;

    fn from_str(text: &str) -> Result<Self, Errno> {
        let (access, domain) = match text.split_at_checked(1) {
            Some(("n", domain)) => (Access::None, domain),
            Some(("r", domain)) => (Access::Read, domain),
            Some(("w", domain)) => (Access::Write, domain),
            Some(("b", domain)) => (Access::Both, domain),
            _ => return Err(Errno::Invalid),
        };
        Ok(Self { access, domain: decimal(domain).ok_or(Errno::Invalid)? })
    }
}
