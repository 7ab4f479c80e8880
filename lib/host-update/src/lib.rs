//! Updates of a host: the signed file, the volume that holds two of them, and the part of the boot
//! medium that chooses among them. `docs/updating.md` is the manual.
//!
//! The administrator's machine makes an update, the host's Toolstack stores it, and the medium's
//! GRUB verifies and starts it. Only GRUB's checks protect the host. The Toolstack repeats them, so
//! that a bad update is refused with its cause and before any guest stops.
//!
//! A medium is never rewritten. Whatever `grub/updates.cfg` reads or sets is therefore fixed for
//! as long as such media are supported.

mod admission;
mod cpio;
mod error;
mod image;
pub mod medium;
mod openpgp;
mod package;
mod report;
mod slots;
mod volume;

pub use admission::Running;
pub use error::Error;
pub use image::{Formats, Image};
pub use openpgp::{PublicKey, SigningKey};
pub use package::{HEAD_BYTES, Head, Manifest, START_SCRIPT, pack};
pub use report::Report;
pub use slots::{Reason, Slot, Slots, Status};
pub use volume::{Disk, Label, SLOT_BYTES, VOLUME_BYTES, Volume};
