//! The pages on which a QemuVM and its Toolstack pass VNC's two byte streams.
//!
//! The QemuVM grants them, and writes its port and their references to its node [`NODE`]. There is
//! one viewer at a time. The Toolstack starts a session by raising [`SESSION`]; the QemuVM then
//! empties both rings, connects to QEMU anew and copies that number to [`ACCEPTED`].
//!
//! Each side can write every byte. A lie garbles this guest's screen and nothing else.

use linux_agent::{PAGE_SIZE, SharedPages};
use nanos::Shared;
pub use nanos::ring::Corrupt;
use nanos::ring::{Ring, Rings};

pub const NODE: &str = "screen";
pub const TO_QEMU_SIZE: usize = 2048;
pub const TO_VIEWER_SIZE: usize = 64 << 10;
pub const PAGES: usize = 1 + TO_VIEWER_SIZE / PAGE_SIZE;

pub const SESSION: usize = 0;
pub const ACCEPTED: usize = 4;
/// The last session that QEMU has ended.
pub const ENDED: usize = 8;
/// Two for each ring.
const INDICES: usize = 16;

/// QEMU is the service, and the viewer its client.
pub fn rings(pages: &SharedPages) -> Rings<'_> {
    let memory = Shared::new(pages.words());
    Rings {
        to_service: Ring::new(memory, PAGE_SIZE - TO_QEMU_SIZE, TO_QEMU_SIZE, INDICES),
        to_client: Ring::new(memory, PAGE_SIZE, TO_VIEWER_SIZE, INDICES + 8),
    }
}

pub fn empty_rings(pages: &SharedPages) {
    pages.write(INDICES, &[0; 16]);
}
