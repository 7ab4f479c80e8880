//! A secret key and its public key, and how age writes them as text.

use alloc::string::String;
use core::fmt;
use core::str::FromStr;

use bech32::{Bech32, Hrp};
use hkdf::Hkdf;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use x25519_dalek::{X25519_BASEPOINT_BYTES, x25519};

use crate::Error;

const PUBLIC: Hrp = Hrp::parse_unchecked("age");
const SECRET: Hrp = Hrp::parse_unchecked("age-secret-key-");

/// A secret key. Any bytes are one.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(pub [u8; 32]);

/// A public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipient(pub [u8; 32]);

/// HKDF with SHA-256.
pub fn derive<const N: usize>(secret: &[u8], salt: &[u8], purpose: &str) -> [u8; N] {
    let mut key = [0; N];
    let expanded = Hkdf::<Sha256>::new(Some(salt), secret).expand(purpose.as_bytes(), &mut key);
    expanded.expect("a key is far shorter than HKDF's limit");
    key
}

impl Identity {
    pub fn recipient(&self) -> Recipient {
        Recipient(x25519(self.0, X25519_BASEPOINT_BYTES))
    }

    /// Refuses a key that would make the result the same for every identity.
    pub(crate) fn agree(&self, other: Recipient) -> Result<[u8; 32], Error> {
        Some(x25519(self.0, other.0)).filter(|shared| *shared != [0; 32]).ok_or(Error::BadKey)
    }

    /// This is no `Display`, so that no message shows it by accident.
    pub fn reveal(&self) -> String {
        bech32::encode_upper::<Bech32>(SECRET, &self.0).expect("a key is short enough")
    }
}

fn decode(text: &str, kind: Hrp) -> Result<[u8; 32], Error> {
    let (_, bytes) = bech32::decode(text).ok().filter(|it| it.0 == kind).ok_or(Error::BadKey)?;
    bytes.try_into().map_err(|_| Error::BadKey)
}

impl FromStr for Identity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        decode(text, SECRET).map(Self)
    }
}

impl FromStr for Recipient {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let recipient = Self(decode(text, PUBLIC)?);
        Identity([1; 32]).agree(recipient).map(|_| recipient)
    }
}

impl fmt::Display for Recipient {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        bech32::encode_lower_to_fmt::<Bech32, _>(f, PUBLIC, &self.0).map_err(|_| fmt::Error)
    }
}
