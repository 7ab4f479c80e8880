//! A machine whose clock is its count of instructions, so that the same work measures the same
//! however busy this machine is. It trusts QEMU's answers.

use anyhow::{Context, Result};
use serde_json::json;

use crate::Monitor;

/// How far the machine's clocks advance for each instruction.
pub const NANOSECONDS_PER_INSTRUCTION: u64 = 2;

/// The value of QEMU's `-icount`. An idle machine's clocks follow real time, so its timeouts still
/// leave this machine the time to answer.
pub(crate) fn option() -> String {
    format!("shift={},sleep=on", NANOSECONDS_PER_INSTRUCTION.ilog2())
}

impl Monitor {
    /// The instructions that the machine has executed since it started, in Xen and in all domains.
    pub fn instructions(&mut self) -> Result<u64> {
        let count = self.execute("query-replay", json!({}))?["icount"].as_u64();
        count.filter(|count| *count > 0).context("the lab was not started with --icount")
    }
}
