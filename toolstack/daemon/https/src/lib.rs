//! The server of a Toolstack's API: hyper over rustls, and the rules that keep its clients from
//! holding each other up. Anyone may connect, and no peer is trusted to send or to read.
//!
//! One thread runs all connections. A request gets a thread of its own only while it is served,
//! and waits for that in one of several queues.

mod bodies;
mod connection;
mod listener;
mod peers;
mod queues;
mod request;
#[cfg(test)]
mod tests;
mod tls;

pub use listener::{listen, raise_limits, serve};
pub use request::Service;
pub use tls::{Tls, authority_key_id};
