//! A file's content, in chunks that each have a tag. The last one's nonce says that it is the last,
//! so a chunk is sealed or opened only once it is known whether more follows.

use alloc::vec::Vec;

use chacha20poly1305::{AeadInPlace, ChaCha20Poly1305, KeyInit, Nonce};

use crate::header::{self, FileKey};
use crate::{Error, Identity, Recipient, derive};

const CHUNK: usize = 64 << 10;
const TAG: usize = 16;
const SALT: usize = 16;

struct Chunks {
    cipher: ChaCha20Poly1305,
    count: u128,
    id: [u8; 16],
}

impl Chunks {
    fn new(key: &FileKey, salt: &[u8; SALT]) -> Self {
        let cipher = ChaCha20Poly1305::new(&derive(key, salt, "payload").into());
        Self { cipher, count: 0, id: derive(key, salt, "xoar file id") }
    }

    fn nonce(&self, is_last: bool) -> Nonce {
        *Nonce::from_slice(&(self.count << 8 | u128::from(is_last)).to_be_bytes()[4..])
    }

    /// Adds the chunk's content to `plain` if it is genuine.
    fn open(&self, chunk: &[u8], is_last: bool, plain: &mut Vec<u8>) -> bool {
        let Some((content, tag)) = chunk.split_last_chunk::<TAG>() else { return false };
        let (start, nonce) = (plain.len(), self.nonce(is_last));
        plain.extend_from_slice(content);
        let opened =
            self.cipher.decrypt_in_place_detached(&nonce, &[], &mut plain[start..], tag.into());
        opened.map_err(|_| plain.truncate(start)).is_ok()
    }
}

pub struct Encryptor {
    chunks: Chunks,
    /// The bytes below `taken` are spent, those below `sealed` are ready, and the rest are plain.
    buffer: Vec<u8>,
    taken: usize,
    sealed: usize,
}

impl Encryptor {
    /// The `seed` must be secret, and never be used twice.
    pub fn new(recipients: &[Recipient], seed: &[u8; 32]) -> Result<Self, Error> {
        let (key, salt) = (derive(seed, &[], "file key"), derive(seed, &[], "payload salt"));
        let buffer = [header::write(&key, recipients, seed)?.as_bytes(), &salt].concat();
        Ok(Self { chunks: Chunks::new(&key, &salt), taken: 0, sealed: buffer.len(), buffer })
    }

    /// Tells this file from all others, and gives nothing away.
    pub fn id(&self) -> [u8; 16] {
        self.chunks.id
    }

    /// Says how long the file will be with so much content. Call it before anything else.
    pub fn file_size(&self, content: u64) -> u64 {
        self.sealed as u64 + content + content.div_ceil(CHUNK as u64).max(1) * TAG as u64
    }

    pub fn write(&mut self, mut plain: &[u8]) {
        self.buffer.drain(..self.taken);
        (self.sealed, self.taken) = (self.sealed - self.taken, 0);
        while !plain.is_empty() {
            if self.buffer.len() - self.sealed == CHUNK {
                self.seal(false);
            }
            let room = self.sealed + CHUNK - self.buffer.len();
            let (now, later) = plain.split_at(room.min(plain.len()));
            self.buffer.extend_from_slice(now);
            plain = later;
        }
    }

    /// Ends the file. Nothing may be written afterwards.
    pub fn finish(&mut self) {
        self.seal(true);
    }

    fn seal(&mut self, is_last: bool) {
        let (nonce, chunk) = (self.chunks.nonce(is_last), &mut self.buffer[self.sealed..]);
        let tag = self.chunks.cipher.encrypt_in_place_detached(&nonce, &[], chunk);
        self.buffer.extend_from_slice(&tag.expect("a chunk is far below the cipher's limit"));
        (self.sealed, self.chunks.count) = (self.buffer.len(), self.chunks.count + 1);
    }

    /// Says how many of the file's bytes wait to be taken.
    pub fn ready(&self) -> usize {
        self.sealed - self.taken
    }

    /// Takes up to `most` of the file's next bytes.
    pub fn take(&mut self, most: usize) -> &[u8] {
        let start = self.taken;
        self.taken += self.ready().min(most);
        &self.buffer[start..self.taken]
    }
}

pub struct Decryptor {
    identity: Identity,
    /// These are known once the header has been read.
    chunks: Option<Chunks>,
    pending: Vec<u8>,
}

impl Decryptor {
    pub fn new(identity: Identity) -> Self {
        Self { identity, chunks: None, pending: Vec::new() }
    }

    /// Returns what [`Encryptor::id`] did, once the header has been read.
    pub fn id(&self) -> Option<[u8; 16]> {
        self.chunks.as_ref().map(|chunks| chunks.id)
    }

    /// Takes the file's next bytes, and adds to `plain` the content that has proved genuine.
    pub fn write(&mut self, bytes: &[u8], plain: &mut Vec<u8>) -> Result<(), Error> {
        self.pending.extend_from_slice(bytes);
        let mut done = 0;
        if self.chunks.is_none()
            && let Some((key, length)) = header::read(&self.pending, &self.identity)?
            && let Some(salt) = self.pending[length..].first_chunk()
        {
            (self.chunks, done) = (Some(Chunks::new(&key, salt)), length + SALT);
        }
        while let Some(chunks) = &mut self.chunks
            && self.pending.len() - done > CHUNK + TAG
        {
            if !chunks.open(&self.pending[done..][..CHUNK + TAG], false, plain) {
                return Err(Error::Changed);
            }
            (chunks.count, done) = (chunks.count + 1, done + CHUNK + TAG);
        }
        self.pending.drain(..done);
        Ok(())
    }

    /// Is called at the file's end. Only its success says that the content was whole.
    pub fn finish(&self, plain: &mut Vec<u8>) -> Result<(), Error> {
        let chunks = self.chunks.as_ref().ok_or(Error::CutShort)?;
        if chunks.open(&self.pending, true, plain) {
            Ok(())
        } else if self.pending.len() < TAG || chunks.open(&self.pending, false, &mut Vec::new()) {
            Err(Error::CutShort)
        } else {
            Err(Error::BadEnd)
        }
    }
}
