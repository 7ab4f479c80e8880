//! The Toolstack's HTTPS API: its routes and the JSON that travels over them.
//!
//! The daemon and its clients both build on this crate, so they cannot disagree. It trusts
//! nobody and checks only syntax. `docs/api.md` is the manual.

mod access;
mod backup;
pub mod body;
mod console;
mod device;
mod error;
mod event;
pub mod extents;
mod guest;
pub mod handover;
mod hexadecimal;
mod host;
mod job;
mod limits;
mod manifest;
mod moves;
mod network;
mod openapi;
mod route;
mod service;
mod shares;
mod spares;
mod stored;
pub mod stream;
mod target;
mod transaction;
mod update;
mod volume;

pub use access::*;
pub use backup::*;
pub use console::*;
pub use device::*;
pub use error::*;
pub use event::*;
pub use guest::*;
pub use host::*;
pub use job::*;
pub use limits::*;
pub use manifest::*;
pub use moves::*;
pub use network::*;
pub use openapi::openapi;
pub use route::*;
pub use service::*;
pub use shares::*;
pub use spares::*;
pub use stored::*;
pub use target::Word;
pub use transaction::*;
pub use update::*;
pub use volume::*;

/// The word that JSON uses for a value of an enum.
pub fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}
