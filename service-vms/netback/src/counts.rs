//! The numbers that NetBack keeps through its rollbacks. An earlier run may have left any values.

pub use vm_settings::network::column::*;

/// After the columns that a Toolstack reads: the time up to which a vif has used its `rate=`.
pub const PAID_UNTIL: usize = COUNT;
/// How many of the guest's frames its manifest has refused.
pub const REFUSALS: usize = COUNT + 1;

pub type Counters = backend::Counters<{ COUNT + 2 }>;
pub type Meter = backend::Meter<{ COUNT + 2 }>;
