//! Which Toolstack may use which console. It follows Xen's rule for who acts on a domain.

use xen_abi::{Class, Info};

pub fn may_use(toolstack: &Info, vm: &Info) -> bool {
    match vm.class() {
        Class::Guest | Class::Qemu | Class::Private => vm.owner() == Some(toolstack.domid),
        _ => {
            toolstack.is_host()
                || vm.serial == toolstack.serial
                || vm.delegates() == [toolstack.domid]
        }
    }
}
