//! The host's updates: it stores them, says which image runs, and sees a new one through its trial.
//! Nothing here decides what may boot, which is the boot medium's job; see `host_update`.

mod describe;
pub mod error;
pub mod images;
mod trial;
