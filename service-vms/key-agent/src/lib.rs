//! An SSH agent for one Ed25519 key, as a private application. It lists the key and signs with it,
//! and does nothing else. It trusts no byte from its guest, nor the key's file.
#![no_std]

extern crate alloc;

mod key;
mod request;
mod server;

pub use key::{BadKey, Key, MAX_KEY_FILE};
pub use request::{Frame, MAX_REQUEST, Outcome, answer, frame};
pub use server::Server;
