//! A blocking client for a Toolstack's API, and the contexts that say how to reach one.

mod client;
mod context;
pub mod state;
mod watch;

pub use client::{Client, Error};
pub use context::{Context, Contexts};
