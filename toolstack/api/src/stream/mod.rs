//! The volume stream, in which a volume's content, or its difference from an earlier content,
//! travels over the API and lies in a backup. `docs/backups.md` gives the format.
//!
//! Its checksums find damage, and cost a small part of what SHA-256 does. They do not stand up to
//! a forger, whom TLS keeps off the connection.

mod blocks;
mod decoder;
mod encoder;
mod format;
mod merge;
#[cfg(test)]
mod tests;

pub use blocks::{BLOCK, Buffer, Fingerprint, MAX_RUN, Runs};
pub use decoder::{Decoder, Extent, expect_end};
pub use encoder::{Encoder, PieceReader, encode};
pub use format::{Header, MAGIC, Summary};
pub use merge::Merge;
