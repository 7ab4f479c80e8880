//! The Toolstack's HTTPS API: its routes and the JSON that travels over them.
//!
//! The daemon and its clients both build on this crate, so they cannot disagree. It trusts
//! nobody and checks only syntax. `docs/api.md` is the manual.

mod access;
mod console;
mod device;
mod error;
mod event;
pub mod extents;
mod guest;
mod host;
mod openapi;
mod operation;
mod route;
mod service;
mod stored;
mod target;
mod volume;

pub use access::*;
pub use console::*;
pub use device::*;
pub use error::*;
pub use event::*;
pub use guest::*;
pub use host::*;
pub use openapi::openapi;
pub use route::*;
pub use service::*;
pub use stored::*;
pub use target::Word;
pub use volume::*;

/// The word that JSON uses for a value of an enum.
pub fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

/// The name in every Toolstack's certificate. Its own authority tells one from another.
pub const SERVER_NAME: &str = "toolstack.xoar";
/// The most bytes in a request's line and headers.
pub const MAX_HEAD_BYTES: usize = 8 << 10;
/// The most bytes in a JSON body.
pub const MAX_JSON_BYTES: u64 = 256 << 10;
/// The most bytes in one write to a console or a screen.
pub const MAX_CONSOLE_WRITE_BYTES: u64 = 4 << 10;
/// The longest that one request waits for an event. Longer waits are cut to this.
pub const MAX_WAIT_MS: u64 = 60_000;
/// How long a connection may be silent before the Toolstack closes it.
pub const IDLE_SECONDS: u64 = 120;
