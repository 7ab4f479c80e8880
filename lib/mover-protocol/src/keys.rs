//! The keys of one Toolstack's Movers on one host. No Toolstack can read them.

use alloc::vec::Vec;

use age_stream::{Identity, Recipient, derive};
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::{Error, MoveId};

#[derive(Clone, Serialize, Deserialize)]
pub struct Keys {
    /// Opens the guests that were saved here.
    pub host: Identity,
    /// Is the same on all hosts that exchange this Toolstack's guests.
    pub peers: [u8; 32],
    /// Captures and saved guests are encrypted to these.
    pub analysts: Vec<Recipient>,
}

/// The key of a Mover that waits for one migration, and the proof that it is a peer's Mover. Its
/// secret half ends with that Mover, so the stream can never run twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub key: Recipient,
    pub proof: [u8; 32],
}

impl Keys {
    /// With more, the keys would not fit into the place that Xen has for them.
    pub const MAX_ANALYSTS: usize = 100;

    fn proof(&self, key: Recipient) -> Hmac<Sha256> {
        Hmac::new_from_slice(&self.peers).expect("HMAC takes any key").chain_update(key.0)
    }

    pub fn vouch(&self, key: Recipient) -> Ticket {
        Ticket { key, proof: self.proof(key).finalize().into_bytes().into() }
    }

    pub fn admit(&self, Ticket { key, proof }: Ticket) -> Result<Recipient, Error> {
        self.proof(key).verify_slice(&proof).map(|()| key).map_err(|_| Error::NoPeer)
    }
}

impl Ticket {
    pub fn id(&self) -> MoveId {
        derive(&self.key.0, &[], "xoar migration id")
    }
}
