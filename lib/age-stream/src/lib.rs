//! The [age](https://age-encryption.org/v1) file format with X25519 keys, a piece at a time.
//!
//! The `age` crate needs an operating system, and a Mover has none. So this crate has the format's
//! framing, and takes every cipher from a library. Its tests compare it with the `age` program.
//! It trusts no byte of a file, and its caller supplies the randomness.
#![no_std]

extern crate alloc;

mod header;
mod keys;
mod payload;

pub use keys::{Identity, Recipient, derive};
pub use payload::{Decryptor, Encryptor};

/// Every file starts with this line.
pub const MAGIC: &str = "age-encryption.org/v1\n";

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize,
)]
pub enum Error {
    #[error("it is not encrypted in the age format")]
    NotAge,
    #[error("it is encrypted for another key")]
    OtherKey,
    #[error("it has been changed")]
    Changed,
    #[error("it is cut short")]
    CutShort,
    #[error("its end is cut short or has been changed")]
    BadEnd,
    #[error("that is no X25519 key of age")]
    BadKey,
}
