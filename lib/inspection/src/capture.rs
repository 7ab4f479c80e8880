//! The volume in which a recorder keeps a guest's frames: one sector that says how much there is,
//! and then a pcap file.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

const MARK: [u8; 4] = *b"cap1";

/// The Inspector's program is a recorder if its first disk starts with this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capture {
    /// The host has booted this long after 1970.
    pub boot_ns: u64,
    /// The pcap file has this many bytes so far.
    pub bytes: u64,
}

impl Capture {
    /// The pcap file starts here.
    pub const START: u64 = 512;
    pub const RECORDER_MIB: u32 = 16;

    pub fn encode(&self) -> Vec<u8> {
        let mut sector = super::encode(MARK, self);
        sector.resize(Self::START as usize, 0);
        sector
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        super::decode(MARK, bytes)
    }
}
