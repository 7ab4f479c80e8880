//! What the store has to say in its log.

use crate::connection::RingFault;
use crate::quota::Quota;
use alloc::string::String;
use xenstore_wire::DomId;

/// A line for the log. Each kind is reported once for each client, so none can flood it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} (domain {domain}): {reason}")]
pub struct Notice {
    pub domain: DomId,
    pub name: String,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("refused, over its quota \"{0}\"")]
    Over(Quota),
    #[error("its ring is ignored from now on: {0}")]
    Ring(RingFault),
    #[error("XenStore-Logic failed on its request, which was answered with EIO")]
    LogicFailed,
}
