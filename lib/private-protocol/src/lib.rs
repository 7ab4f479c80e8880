//! What a private application shares with others: the routes of its calls, the bundle that its
//! Toolstack starts it with, and the messages between it and `xoar-host` in its guest.
//! `docs/private-applications.md` is the manual. It trusts no text and no message.
#![no_std]

extern crate alloc;

mod bundle;
pub mod call;
pub mod meeting;
mod path;
mod route;

pub use bundle::{Bundle, MAX_FILE_BYTES};
pub use path::{MAX_PATH, normalise};
pub use route::{BadRoute, Resource, Route, Side, side_of};
