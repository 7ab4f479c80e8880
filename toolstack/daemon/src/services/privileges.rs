//! What each service VM may do beyond any guest, as the host's image has planned it.

use xen_abi::Class;
use xoar_api::Privileges;

use super::status;
use crate::error::Result;
use crate::vm::Vm;

pub fn list(vm: &Vm) -> Result<Vec<Privileges>> {
    let mut rows = Vec::new();
    for info in status::all(vm)? {
        let service = status::describe(vm, &info);
        let planned = vm.settings().services.iter().find(|it| match info.class() {
            Class::Qemu => it.class == service.class,
            _ => it.name == service.name,
        });
        let Some(planned) = planned else { continue };
        let named = |permitted: bool| {
            let chosen = planned
                .privileges
                .iter()
                .filter(|p| p.reason.contains(flask_policy::PERMITTED) == permitted);
            chosen.map(|privilege| privilege.hypercall.clone()).collect()
        };
        rows.push(Privileges {
            name: service.name,
            class: service.class,
            class_operations: named(false),
            permitted_hypercalls: named(true),
            devices: service.devices,
            delegated_to: service.delegated_to,
            policy: service.policy,
            policy_ms: service.policy_ms,
        });
    }
    Ok(rows)
}
