//! The limits that GPT sets on volumes.

/// How many partitions a table has room for.
pub const ENTRIES: usize = 128;
/// The longest name, which is what a GPT entry holds.
pub const MAX_NAME: usize = 36;
/// The most volumes on one disk. One more GPT entry is kept for a volume that is being filled.
pub const MAX_VOLUMES: usize = ENTRIES - 1;
/// The most volumes that one request changes together.
pub const MAX_TOGETHER: usize = 20;
/// The largest volume.
pub const MAX_BYTES: u64 = 1 << 50;
/// The unit in which volumes take room, share it and give it back.
pub const BLOCK: u64 = 64 << 10;
