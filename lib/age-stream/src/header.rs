//! The text at a file's start, which has the file's key once for each recipient.

use alloc::format;
use alloc::string::String;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use chacha20poly1305::{AeadInPlace, ChaCha20Poly1305, KeyInit};
use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::{Error, Identity, MAGIC, Recipient, derive};

pub type FileKey = [u8; 16];

const STANZA: &str = "-> X25519 ";
const FOOTER: &str = "\n---";
/// A space, 32 bytes in Base64, and the line's end.
const MAC_TEXT: usize = 45;
/// This has room for hundreds of recipients.
const MAX_HEADER: usize = 64 << 10;

fn wrapper(shared: [u8; 32], share: Recipient, recipient: Recipient) -> ChaCha20Poly1305 {
    let salt = [share.0, recipient.0];
    ChaCha20Poly1305::new(
        &derive(&shared, salt.as_flattened(), "age-encryption.org/v1/X25519").into(),
    )
}

fn mac(key: &FileKey, text: &str) -> Hmac<Sha256> {
    let mac = <Hmac<Sha256> as Mac>::new_from_slice(&derive::<32>(key, &[], "header"));
    mac.expect("HMAC takes any key").chain_update(text)
}

pub fn write(key: &FileKey, recipients: &[Recipient], seed: &[u8; 32]) -> Result<String, Error> {
    let mut text = String::from(MAGIC.trim_end());
    for recipient in recipients {
        let ephemeral = Identity(derive(seed, &recipient.0, "ephemeral key"));
        let (share, mut wrapped) = (ephemeral.recipient(), *key);
        let tag = wrapper(ephemeral.agree(*recipient)?, share, *recipient)
            .encrypt_in_place_detached(&[0; 12].into(), &[], &mut wrapped)
            .expect("a key is far below the cipher's limit");
        let body = BASE64.encode([wrapped, tag.into()].as_flattened());
        text += &format!("\n{STANZA}{}\n{body}", BASE64.encode(share.0));
    }
    text += FOOTER;
    let mac = BASE64.encode(mac(key, &text).finalize().into_bytes());
    Ok(format!("{text} {mac}\n"))
}

/// Returns the file's key and the header's length, unless `start` is too short for that.
pub fn read(start: &[u8], identity: &Identity) -> Result<Option<(FileKey, usize)>, Error> {
    if start.iter().zip(MAGIC.as_bytes()).any(|(found, expected)| found != expected) {
        return Err(Error::NotAge);
    }
    let searched = &start[..start.len().min(MAX_HEADER)];
    let Some(footer) = searched.windows(FOOTER.len()).position(|it| it == FOOTER.as_bytes()) else {
        return if start.len() < MAX_HEADER { Ok(None) } else { Err(Error::Changed) };
    };
    let (text, rest) = start.split_at(footer + FOOTER.len());
    let Some([b' ', stated @ .., b'\n']) = rest.first_chunk::<MAC_TEXT>() else {
        return if rest.len() < MAC_TEXT { Ok(None) } else { Err(Error::Changed) };
    };
    let text = str::from_utf8(text).map_err(|_| Error::Changed)?;
    let mut stanzas = text.split('\n').zip(text.split('\n').skip(1));
    let key = stanzas.find_map(|(line, body)| unwrap(line.strip_prefix(STANZA)?, body, identity));
    let (key, stated) = (key.ok_or(Error::OtherKey)?, BASE64.decode(stated).unwrap_or_default());
    mac(&key, text).verify_slice(&stated).map_err(|_| Error::Changed)?;
    Ok(Some((key, text.len() + MAC_TEXT)))
}

fn unwrap(share: &str, body: &str, identity: &Identity) -> Option<FileKey> {
    let decode = |text| <[u8; 32]>::try_from(BASE64.decode(text).ok()?).ok();
    let (share, body) = (Recipient(decode(share)?), decode(body)?);
    let (mut key, tag) = (*body.first_chunk()?, body.last_chunk::<16>()?);
    wrapper(identity.agree(share).ok()?, share, identity.recipient())
        .decrypt_in_place_detached(&[0; 12].into(), &[], &mut key, tag.into())
        .ok()
        .map(|()| key)
}
