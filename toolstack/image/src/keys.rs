//! The keys that tie a host's updates to its boot medium. They are in the authority's folder of the
//! host's Toolstack, and are made with the first medium that needs them.
//!
//! `update.key` signs updates, and stays on this machine. From `image.secret` come the key that
//! opens the boot archives, which the medium holds, and the token in the label of their volume.

use std::path::Path;
use std::process::Command;

use host_plan::Key;
use host_update::{Label, SigningKey};
use ring::hmac;
use ring::rand::{self, SystemRandom};

use crate::Error;
use crate::credentials::{read_pem, save_new};

const SIGNING_KEY: &str = "update.key";
const SECRET: &str = "image.secret";
/// GRUB knows no elliptic curves. This is as strong as the P-256 of the certificates.
const RSA_BITS: u32 = 3072;
/// Such a key is made in a quarter of the time, and each new lab makes one.
const LAB_RSA_BITS: u32 = 2048;

pub struct Keys {
    pub signing: SigningKey,
    secret: [u8; 32],
}

impl Keys {
    /// Opens the keys in `folder`, and first makes any that it lacks.
    pub fn create(folder: &Path, is_for_lab: bool) -> Result<Self, Error> {
        let [signing, secret] = [SIGNING_KEY, SECRET].map(|name| folder.join(name));
        if !signing.exists() {
            save_new(&signing, &rsa_key(if is_for_lab { LAB_RSA_BITS } else { RSA_BITS })?)?;
        }
        if !secret.exists() {
            save_new(&secret, &format!("{}\n", hex::encode(random::<32>()?)))?;
        }
        Self::open(folder)
    }

    pub fn open(folder: &Path) -> Result<Self, Error> {
        if let Some(name) = [SIGNING_KEY, SECRET].iter().find(|name| !folder.join(name).exists()) {
            return Err(Error::Credentials(format!(
                "{} has no {name}; an update needs the credentials that made the host's boot \
                 medium, which --credentials names",
                folder.display()
            )));
        }
        let damaged = |name| {
            let file = folder.join(name);
            Error::Credentials(format!("{} is damaged; restore it from a backup", file.display()))
        };
        let pem = read_pem(&folder.join(SIGNING_KEY))?;
        let pem = x509_parser::pem::parse_x509_pem(pem.as_bytes()).ok();
        let signing = pem.and_then(|(_, pem)| SigningKey::from_pkcs8(&pem.contents).ok());
        let mut secret = [0; 32];
        hex::decode_to_slice(read_pem(&folder.join(SECRET))?.trim(), &mut secret)
            .map_err(|_| damaged(SECRET))?;
        Ok(Self { signing: signing.ok_or_else(|| damaged(SIGNING_KEY))?, secret })
    }

    /// Every medium and every update of a host has to agree on the result.
    fn derive(&self, purpose: &str) -> [u8; 32] {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.secret), purpose.as_bytes());
        std::array::from_fn(|index| tag.as_ref()[index])
    }

    pub fn archive_key(&self) -> Key {
        self.derive("boot archive")
    }

    pub fn label_token(&self) -> [u8; 32] {
        self.derive("volume label")
    }

    pub fn label(&self) -> Label {
        Label::new(&self.label_token())
    }
}

pub fn random<const N: usize>() -> Result<[u8; N], Error> {
    let bytes = rand::generate(&SystemRandom::new()).map(rand::Random::expose);
    bytes.map_err(|_| Error::Credentials("this machine gives no random numbers".into()))
}

/// `ring` signs with RSA, and makes no such keys.
fn rsa_key(bits: u32) -> Result<String, Error> {
    let mut openssl = Command::new("openssl");
    openssl.args(["genpkey", "-algorithm", "RSA", "-pkeyopt", &format!("rsa_keygen_bits:{bits}")]);
    let failed = |why| Error::Credentials(format!("cannot make {SIGNING_KEY} with openssl: {why}"));
    let output = openssl.output().map_err(|error| failed(format!("{error}; install it")))?;
    if !output.status.success() {
        return Err(failed(String::from_utf8_lossy(&output.stderr).trim().into()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
