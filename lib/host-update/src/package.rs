//! An update as a file. It trusts none of its bytes before their signature is checked.
//!
//! GRUB verifies a file as it reads it into memory only if the signature is a file beside it, so an
//! update has to be a file system. Its first sector therefore signs the next seven, which hold all
//! of that file system but the content of `image`, and GRUB checks that before it parses any of it.
//!
//! | From byte | Content |
//! |---|---|
//! | 0 | The signature of the bytes from 512 to [`HEAD_BYTES`] |
//! | 512 | A cpio archive of `manifest.json`, `image.sig` and `image` |
//!
//! `image` is a cpio archive too. It has the files to boot, [`START_SCRIPT`], and `identity`.

use std::io::Read;

use ring::digest::{Context, SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::volume::{SECTOR, SLOT_BYTES, environment_block};
use crate::{Error, Image, PublicKey, SigningKey, cpio};

/// How much of an update shows whether a host may take it.
pub const HEAD_BYTES: usize = 4096;
/// The GRUB script that boots an image. `grub/updates.cfg` lists the variables that it gets.
pub const START_SCRIPT: &str = "start.cfg";
const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const SIGNATURE: &str = "image.sig";
const IMAGE: &str = "image";
const CHUNK: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub host: String,
    pub image: Image,
    /// How long its first boot waits to be confirmed.
    pub trial_s: u32,
}

/// The content of `manifest.json`. Its length and hash are those of all that follows the head.
#[derive(Serialize, Deserialize)]
struct Description {
    format: u32,
    #[serde(flatten)]
    manifest: Manifest,
    bytes: u64,
    sha256: String,
}

/// Makes the update that boots `files`, of which one is [`START_SCRIPT`].
pub fn pack(
    manifest: &Manifest,
    files: &[(&str, &[u8])],
    key: &SigningKey,
) -> Result<Vec<u8>, Error> {
    let names = [("xoar_image", &*manifest.image.name), ("xoar_image_host", &manifest.host)];
    let identity = environment_block(names);
    let bytes = files.iter().map(|(_, content)| content.len() as u64).sum();
    if bytes > SLOT_BYTES {
        return Err(Error::TooLarge(bytes));
    }
    let image = cpio::archive([("identity", &identity[..])].into_iter().chain(files.to_vec()));
    let signature = key.sign(&image)?;

    // Spaces after the manifest make the image start where the head ends.
    let headers: usize = [MANIFEST, SIGNATURE, IMAGE].map(cpio::header_bytes).iter().sum();
    let room = HEAD_BYTES - SECTOR - headers - signature.len().next_multiple_of(4);
    let rest = [&image[..], &cpio::archive([])].concat();
    let (bytes, sha256) = (rest.len() as u64, hex::encode(digest(&SHA256, &rest)));
    let description = Description { format: FORMAT, manifest: manifest.clone(), bytes, sha256 };
    let json = serde_json::to_string(&description).expect("plain data always encodes");
    let json = format!("{json:room$}");
    let archive =
        cpio::archive([(MANIFEST, json.as_bytes()), (SIGNATURE, &signature), (IMAGE, &image)]);

    let mut update = key.sign(&archive[..HEAD_BYTES - SECTOR])?;
    if update.len() > SECTOR {
        return Err(Error::BadKey);
    }
    update.resize(SECTOR, 0);
    update.extend(archive);
    let bytes = update.len() as u64;
    if bytes > SLOT_BYTES { Err(Error::TooLarge(bytes)) } else { Ok(update) }
}

/// The start of an update, whose signature is good.
pub struct Head {
    pub(crate) bytes: Vec<u8>,
    description: Description,
}

impl Head {
    pub fn read(update: &mut impl Read, key: &PublicKey) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        update.take(HEAD_BYTES as u64).read_to_end(&mut bytes)?;
        if bytes.len() < HEAD_BYTES {
            return Err(Error::NotAnUpdate);
        }
        let (signature, archive) = bytes.split_at(SECTOR);
        key.verify(archive, signature)?;
        let json: serde_json::Value = serde_json::from_reader(::cpio::NewcReader::new(archive)?)
            .map_err(|_| Error::NotAnUpdate)?;
        if let Some(format) = json["format"].as_u64().filter(|it| *it > FORMAT.into()) {
            return Err(Error::Newer(format.try_into().unwrap_or(u32::MAX)));
        }
        let description: Description =
            serde_json::from_value(json).map_err(|_| Error::NotAnUpdate)?;
        match description.bytes.saturating_add(HEAD_BYTES as u64) {
            ..=SLOT_BYTES => Ok(Self { bytes, description }),
            bytes => Err(Error::TooLarge(bytes)),
        }
    }

    pub fn manifest(&self) -> &Manifest {
        &self.description.manifest
    }

    /// Passes on what follows the head, and fails at its end unless it was what the head describes.
    pub(crate) fn copy_rest(
        &self,
        update: impl Read,
        mut write: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut rest, mut hash) = (update.take(self.description.bytes), Context::new(&SHA256));
        let mut chunk = Vec::with_capacity(CHUNK);
        while rest.limit() > 0 {
            chunk.clear();
            match rest.by_ref().take(CHUNK as u64).read_to_end(&mut chunk) {
                Ok(1..) => hash.update(&chunk),
                Ok(0) | Err(_) => return Err(Error::CutShort),
            }
            write(&chunk)?;
        }
        let has_ended = matches!(rest.into_inner().read(&mut [0]), Ok(0));
        let is_whole = has_ended && hex::encode(hash.finish()) == self.description.sha256;
        is_whole.then_some(()).ok_or(Error::Altered)
    }
}
