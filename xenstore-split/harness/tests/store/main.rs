//! The store as its clients see it, through the shipped Logic and client.

mod cost;
mod logic;
mod protocol;
mod quotas;
mod rights;

use xenstore_harness::{HEAP, Host, Peer};
use xenstore_state::Role;

/// A Toolstack (1) and its guest (10).
fn one_guest() -> (Host, Peer, Peer) {
    let host = Host::new(HEAP);
    let toolstack = host.admit(1, Role::Toolstack { host: true }, &[]);
    let guest = host.guest(10, 1);
    (host, toolstack, guest)
}

const NONE: [&str; 0] = [];
