//! `xoar backup` and `xoar recover`: whole guests, in a folder on this machine.

mod folder;
mod index;
pub mod recover;
pub mod take;
#[cfg(test)]
mod tests;
