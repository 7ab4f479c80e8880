//! File and socket calls for a private application, each routed by rule to its own VM or to
//! `xoar-host` in its guest. `docs/private-applications.md` is the manual. It needs a heap.
//!
//! It trusts Xen, XenStore and the Toolstack's bundle, and the guest with nothing. A length or a
//! descriptor in an answer is checked here, and all else is handed on as [`Tainted`].
#![no_std]

extern crate alloc;

mod error;
mod forward;
mod machine;
mod private;
mod system;
mod xen;

pub use error::Error;
pub use machine::{Machine, Wait};
pub use private_protocol::Side;
pub use private_protocol::call::{
    Address, Interest, MAX_DATA, MAX_DESCRIPTORS, Mode, Seek, Status,
};
pub use system::{Fd, System};
pub use tainted::Tainted;
pub use xen::{Xen, start};

pub type Result<T> = core::result::Result<T, Error>;
