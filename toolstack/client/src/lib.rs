//! A blocking client for a Toolstack's API, and the contexts that say how to reach one.

mod client;
mod context;
mod error;
mod holder;
mod link;
pub mod state;
mod tls;
mod watch;

pub use client::Client;
pub use context::{Context, Contexts};
pub use error::Error;
