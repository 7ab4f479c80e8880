//! Gives the library `xoar-transactions` a real host.

pub mod capture;
pub mod holds;
pub mod host;
