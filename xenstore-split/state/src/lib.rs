//! XenStore-State: the tree, everything that spans requests, and the monitor that checks each
//! access.
//!
//! Trusts what Xen says about domains, and neither a client nor XenStore-Logic. It cuts each
//! client's bytes into messages and never looks inside one. Its caller moves bytes between the
//! rings and [`Store`], reports Xen's domains, and carries jobs to Logic.
#![no_std]

extern crate alloc;

mod client;
mod commit;
mod connection;
mod counters;
mod domain;
mod domains;
mod draft;
mod events;
mod exchange;
mod ledger;
mod nodes;
mod notice;
mod quota;
mod requests;
mod rights;
mod store;
mod tree;
mod turns;
mod watches;

pub use connection::RingFault;
pub use domain::{Domain, Role};
pub use ledger::Full;
pub use notice::{Notice, Reason};
pub use quota::Quota;
pub use store::Store;
