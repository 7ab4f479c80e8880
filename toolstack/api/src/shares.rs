//! What the API says about a guest's size and its share of the CPUs.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Size {
    /// The memory that the guest is to have.
    pub memory_mib: u32,
    pub max_memory_mib: u32,
    /// What its domain holds at present, by Xen's count.
    pub held_kib: u64,
    pub vcpus: u32,
    pub max_vcpus: u32,
    /// What of a change waits for the guest's next reboot.
    pub warnings: Vec<String>,
}

/// What is left out stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSize {
    pub memory_mib: Option<u32>,
    pub max_memory_mib: Option<u32>,
    pub vcpus: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Schedule {
    /// Each vCPU's weight among this Toolstack's guests.
    pub weight: u32,
    /// In percent of one CPU, and 0 for none.
    pub cap: u32,
    /// The cap that Xen has. It is lower if the guest has offline vCPUs that could use more.
    pub enforced_cap: u32,
}

/// What is left out stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSchedule {
    pub weight: Option<u32>,
    pub cap: Option<u32>,
}

/// An affinity is `all`, or a list such as `0-3,8,^2`. One that is left out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    /// Without it, every vCPU is pinned.
    pub vcpu: Option<u32>,
    /// The CPUs that it may run on.
    pub hard: Option<String>,
    /// The CPUs that it prefers.
    pub soft: Option<String>,
}
