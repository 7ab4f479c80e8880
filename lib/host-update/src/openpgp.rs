//! RSA signatures from `ring`, in the OpenPGP packets (RFC 4880) that are all GRUB can verify.
//!
//! Only one shape of packet is written, so a signature is read by comparing it with that shape.

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use ring::rand::SystemRandom;
use ring::rsa::{KeyPair, PublicKeyComponents};
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RSA_PKCS1_SHA256};

use crate::Error;

const SIGNATURE_PACKET: u8 = 2;
const KEY_PACKET: u8 = 6;
const RSA: u8 = 1;
/// Version 4, of a binary document, by RSA with SHA-256, with no hashed subpackets.
const HASHED_FIELDS: [u8; 6] = [4, 0, RSA, 8, 0, 0];
const HASHED_TRAILER: [u8; 6] = [4, 0xff, 0, 0, 0, HASHED_FIELDS.len() as u8];
/// The length of the unhashed subpackets, and the length and type of the one with the key's id.
const ISSUER: [u8; 4] = [0, 10, 9, 16];

pub struct SigningKey(KeyPair);

/// Its numbers are big-endian.
pub struct PublicKey {
    pub modulus: Vec<u8>,
    pub exponent: Vec<u8>,
}

impl SigningKey {
    pub fn from_pkcs8(der: &[u8]) -> Result<Self, Error> {
        KeyPair::from_pkcs8(der).map(Self).map_err(|_| Error::BadKey)
    }

    pub fn public(&self) -> PublicKey {
        let PublicKeyComponents { n: modulus, e: exponent } = self.0.public().into();
        PublicKey { modulus, exponent }
    }

    /// Returns a detached signature.
    pub(crate) fn sign(&self, document: &[u8]) -> Result<Vec<u8>, Error> {
        let (message, mut value) = (message(document), vec![0; self.0.public().modulus_len()]);
        let signed = self.0.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), &message, &mut value);
        signed.map_err(|_| Error::BadKey)?;
        Ok(self.public().signature_packet(&message, &value))
    }
}

impl PublicKey {
    /// Returns the file that GRUB's `trust` takes.
    pub(crate) fn packet(&self) -> Vec<u8> {
        let version_and_time = [4, 0, 0, 0, 0];
        let numbers = [number(&self.modulus), number(&self.exponent)].concat();
        packet(KEY_PACKET, &[&version_and_time[..], &[RSA], &numbers].concat())
    }

    /// The id only names a key, so the weakness of SHA-1 does no harm.
    fn id(&self) -> Vec<u8> {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &self.packet()).as_ref()[12..].into()
    }

    fn signature_packet(&self, message: &[u8], value: &[u8]) -> Vec<u8> {
        let hash = digest(&ring::digest::SHA256, message);
        let fields = [&HASHED_FIELDS[..], &ISSUER, &self.id(), &hash.as_ref()[..2], &number(value)];
        packet(SIGNATURE_PACKET, &fields.concat())
    }

    /// Checks a signature, which anything may follow.
    pub(crate) fn verify(&self, document: &[u8], signature: &[u8]) -> Result<(), Error> {
        let parse = || {
            let body = signature.get(3..)?.strip_prefix(&HASHED_FIELDS)?.strip_prefix(&ISSUER)?;
            let (id, rest) = body.split_at_checked(8)?;
            let (bits, rest) = rest.get(2..)?.split_first_chunk()?;
            Some((id, rest.get(..usize::from(u16::from_be_bytes(*bits)).div_ceil(8))?))
        };
        let (id, value) = parse().ok_or(Error::NotAnUpdate)?;
        if id != self.id() {
            return Err(Error::OtherKey);
        }
        let zeros = vec![0; self.modulus.len().saturating_sub(value.len())];
        let (message, value) = (message(document), [&zeros, value].concat());
        let key = PublicKeyComponents { n: &self.modulus, e: &self.exponent };
        key.verify(&RSA_PKCS1_2048_8192_SHA256, &message, &value).map_err(|_| Error::Altered)?;
        let is_whole = signature.starts_with(&self.signature_packet(&message, &value));
        is_whole.then_some(()).ok_or(Error::Altered)
    }
}

fn message(document: &[u8]) -> Vec<u8> {
    [document, &HASHED_FIELDS, &HASHED_TRAILER].concat()
}

/// Frames a packet in the old format, with a length of two bytes.
fn packet(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[0x81 | tag << 2][..], &(body.len() as u16).to_be_bytes(), body].concat()
}

/// Encodes a big-endian number as its length in bits, and its bytes without leading zeros.
fn number(bytes: &[u8]) -> Vec<u8> {
    let bytes = &bytes[bytes.iter().take_while(|byte| **byte == 0).count()..];
    let bits = 8 * bytes.len() - bytes.first().map_or(0, |byte| byte.leading_zeros() as usize);
    [&(bits as u16).to_be_bytes(), bytes].concat()
}
