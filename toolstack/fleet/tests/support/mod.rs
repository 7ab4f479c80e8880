//! What the tests and the benchmark share: a real control plane, and simulated hosts.
#![allow(dead_code, reason = "the tests and the benchmark each use a part")]

pub mod plane;
pub mod simulated;
