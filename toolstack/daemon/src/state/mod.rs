//! What a Toolstack saves across boots of the host: its stored guests and its revocations.

pub mod file;
pub mod volume;
