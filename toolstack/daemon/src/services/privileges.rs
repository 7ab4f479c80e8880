//! What each service VM may do beyond any guest, as the host's image has planned it.

use xen_abi::Class;
use xoar_api::Privileges;

use crate::Toolstack;
use crate::error::Result;

impl Toolstack {
    pub fn privileges(&self) -> Result<Vec<Privileges>> {
        let mut rows = Vec::new();
        for info in self.service_domains()? {
            let service = self.describe_service(&info);
            let planned = self.settings.service.services.iter().find(|vm| match info.class() {
                Class::Qemu => vm.class == service.class,
                _ => vm.name == service.name,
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
}
