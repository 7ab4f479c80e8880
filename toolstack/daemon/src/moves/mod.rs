//! Captures, saves, restores and migrations. A Mover reads or fills the memory, and this Toolstack
//! carries its ciphertext and the volumes. `xoar-guests` has the steps that keep to one running copy.

mod capture;
pub mod cores;
pub mod error;
mod frames;
pub mod ledger;
mod mover;
pub mod parts;
mod receiving;
mod restoring;
mod saving;
mod sending;
mod sessions;
