//! The limits of a pool.

/// The longest name of a volume.
pub const MAX_NAME: usize = 36;
/// The most volumes that one Toolstack has in one pool.
pub const MAX_VOLUMES: usize = 10_000;
/// The most volumes that one request changes together.
pub const MAX_TOGETHER: usize = 20;
/// The largest volume.
pub const MAX_BYTES: u64 = 1 << 50;
/// The most disks of one pool.
pub const MAX_DISKS: usize = 32;
/// The unit in which volumes take room, share it and give it back.
pub const BLOCK: u64 = 64 << 10;
