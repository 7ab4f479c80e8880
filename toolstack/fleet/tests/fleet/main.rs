//! The controller against a real Kubernetes control plane, under the rights that its manifests give
//! it, with SIMULATED hosts. `make fleet-demo` runs it with booted ones.

mod faults;
mod placement;
mod rig;
mod rights;
#[path = "../support/mod.rs"]
mod support;
