//! The host's network: the NetBacks' bridges, and the state of their NICs.

pub mod bridges;
pub mod error;
pub mod traffic;
pub mod uplinks;

use xen_abi::Class;
use xoar_guests::services::ServiceVm;

use crate::vm::Vm;

/// The NetBacks whose status this Toolstack may read.
fn netbacks(vm: &Vm) -> impl Iterator<Item = &ServiceVm> {
    let is_shown = |it: &&ServiceVm| it.is_delegated || vm.has_host_controls();
    vm.services().all().iter().filter(|it| it.class == Class::NetBack).filter(is_shown)
}
