//! The boot archive: magic, version and the plan's offset, then the images, then the plan.
//!
//! The plan has the service VMs' settings, and so every private key of the host. It is encrypted,
//! because an update's archive passes through a Toolstack and lies on a BlkBack's disk.

use alloc::vec::Vec;

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{ChaCha20Poly1305, KeyInit};

use crate::plan::{Blob, Plan, encode};

/// Encrypts the plan. Of all that a host boots from, only its medium has this.
pub type Key = [u8; 32];
/// The option of the Bootstrapper's command line that has the [`Key`], in hexadecimal.
pub const KEY_OPTION: &str = "key";

const MAGIC: [u8; 8] = *b"XOARBOOT";
const VERSION: u32 = 3;
const NONCE: usize = 12;
const HEADER: usize = 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ArchiveError {
    #[error("the boot archive is missing or damaged; write the image again with `xoar image`")]
    Damaged,
    #[error(
        "the boot archive has format {0} and this Bootstrapper reads format {VERSION}; build the image and its parts with one version of Xoar"
    )]
    Version(u32),
    #[error(
        "the boot archive is damaged, or not made for this boot medium's key; make it again with the medium's credentials"
    )]
    Key,
}

#[derive(Default)]
pub struct ArchiveWriter {
    images: Vec<u8>,
    blobs: Vec<Blob>,
}

impl ArchiveWriter {
    /// Adds an image. Equal images are stored once.
    pub fn add(&mut self, image: &[u8]) -> Blob {
        let same = |blob: &&Blob| self.images[blob.offset - HEADER..][..blob.size] == *image;
        if let Some(blob) = self.blobs.iter().find(same) {
            return *blob;
        }
        // Xen copies whole words faster when they are aligned.
        self.images.resize((HEADER + self.images.len()).next_multiple_of(64) - HEADER, 0);
        let blob = Blob { offset: HEADER + self.images.len(), size: image.len() };
        self.images.extend_from_slice(image);
        self.blobs.push(blob);
        blob
    }

    /// The `nonce` must be random.
    pub fn finish(self, plan: &Plan, key: &Key, nonce: [u8; NONCE]) -> Vec<u8> {
        let plan_offset = ((HEADER + self.images.len()) as u64).to_le_bytes();
        let plan = ChaCha20Poly1305::new(key.into()).encrypt(&nonce.into(), &encode(plan)[..]);
        let plan = plan.expect("a plan is far below the cipher's limit");
        [&MAGIC[..], &VERSION.to_le_bytes(), &plan_offset, &self.images, &nonce, &plan].concat()
    }
}

pub struct Archive<'a> {
    pub plan: Plan,
    bytes: &'a [u8],
}

impl<'a> Archive<'a> {
    pub fn read(bytes: &'a [u8], key: &Key) -> Result<Self, ArchiveError> {
        let header = bytes.strip_prefix(&MAGIC).and_then(|rest| {
            let (version, rest) = rest.split_first_chunk()?;
            Some((u32::from_le_bytes(*version), usize::from_le_bytes(*rest.first_chunk()?)))
        });
        let (version, plan_offset) = header.ok_or(ArchiveError::Damaged)?;
        if version != VERSION {
            return Err(ArchiveError::Version(version));
        }
        let rest = bytes.get(plan_offset..).and_then(<[u8]>::split_first_chunk::<NONCE>);
        let (nonce, plan) = rest.ok_or(ArchiveError::Damaged)?;
        let plan = ChaCha20Poly1305::new(key.into()).decrypt(nonce.into(), plan);
        let plan = postcard::from_bytes(&plan.map_err(|_| ArchiveError::Key)?);
        Ok(Self { plan: plan.map_err(|_| ArchiveError::Damaged)?, bytes })
    }

    pub fn image(&self, blob: Blob) -> Result<&'a [u8], ArchiveError> {
        let image = self.bytes.get(blob.offset..).and_then(|rest| rest.get(..blob.size));
        image.ok_or(ArchiveError::Damaged)
    }
}
