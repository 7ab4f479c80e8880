//! Reads a key in OpenSSH's format, and signs with it.

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use ed25519_dalek::{Signer, SigningKey};
use ssh_key::{HashAlg, PrivateKey};
use tainted::Tainted;

pub const MAX_KEY_FILE: usize = 16 << 10;
const ALGORITHM: &[u8] = b"ssh-ed25519";

/// No message quotes the file.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadKey {
    #[error("it is no private key in OpenSSH's format; make one with `ssh-keygen -t ed25519`")]
    Format,
    #[error("it has a passphrase; remove that with `ssh-keygen -p`")]
    Encrypted,
    #[error("it is no Ed25519 key; make one with `ssh-keygen -t ed25519`")]
    Algorithm,
    #[error("it is damaged, since its two halves do not belong together")]
    Mismatch,
}

pub struct Key {
    secret: SigningKey,
    /// The public key as SSH sends it.
    pub blob: Vec<u8>,
    pub comment: String,
    pub fingerprint: String,
}

/// Appends a string of SSH's wire format.
pub fn put(to: &mut Vec<u8>, bytes: &[u8]) {
    to.extend((bytes.len() as u32).to_be_bytes());
    to.extend(bytes);
}

fn named(bytes: &[u8]) -> Vec<u8> {
    let mut blob = Vec::new();
    put(&mut blob, ALGORITHM);
    put(&mut blob, bytes);
    blob
}

impl Key {
    pub fn read(file: Tainted<&[u8]>) -> Result<Self, BadKey> {
        file.validate(|file| Self::parse(str::from_utf8(file).map_err(|_| BadKey::Format)?))
    }

    fn parse(text: &str) -> Result<Self, BadKey> {
        let lines = text.trim_matches(['\u{feff}', '\0']).split(['\r', '\n']).map(str::trim);
        let text = Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n");
        let key = PrivateKey::from_openssh(text).map_err(|error| match error {
            ssh_key::Error::AlgorithmUnknown | ssh_key::Error::AlgorithmUnsupported { .. } => {
                BadKey::Algorithm
            }
            _ => BadKey::Format,
        })?;
        if key.is_encrypted() {
            return Err(BadKey::Encrypted);
        }
        let pair = key.key_data().ed25519().ok_or(BadKey::Algorithm)?;
        let secret = SigningKey::from_bytes(pair.private.as_ref());
        if secret.verifying_key().to_bytes() != pair.public.0 {
            return Err(BadKey::Mismatch);
        }
        let fingerprint = key.fingerprint(HashAlg::Sha256).to_string();
        Ok(Self { secret, blob: named(&pair.public.0), comment: key.comment().into(), fingerprint })
    }

    /// Returns the signature as SSH sends it.
    pub fn sign(&self, data: &[u8]) -> Vec<u8> {
        named(&self.secret.sign(data).to_bytes())
    }
}
