//! A machine whose clock is its count of instructions, so that the same work measures the same
//! however busy this machine is. It trusts QEMU's answers.

use anyhow::{Context, Result};
use serde_json::json;

use crate::Monitor;

/// How far the machine's clocks advance for each instruction.
pub const NANOSECONDS_PER_INSTRUCTION: u64 = 2;

/// Properties of QEMU's devices without which the count misleads, or does not repeat.
const PROPERTIES: [&str; 2] = [
    // The NIC sends by the machine's clock, and not whenever another of QEMU's threads gets to run.
    "virtio-net-pci.tx=timer",
    "virtio-net-pci.ioeventfd=off",
];

/// QEMU's options and their values. An idle machine's clocks follow real time, so its timeouts
/// still leave this machine the time to answer.
pub(crate) fn options() -> impl Iterator<Item = (&'static str, String)> {
    let icount = format!("shift={},sleep=on", NANOSECONDS_PER_INSTRUCTION.ilog2());
    PROPERTIES.into_iter().map(|property| ("-global", property.into())).chain([("-icount", icount)])
}

impl Monitor {
    /// The instructions that the machine has executed since it started, in Xen and in all domains.
    pub fn instructions(&mut self) -> Result<u64> {
        let count = self.execute("query-replay", json!({}))?["icount"].as_u64();
        count.filter(|count| *count > 0).context("the lab was not started with --icount")
    }
}
