//! A host's FLASK policy, with a broken promise reported at the line that breaks it.

use std::path::{Path, PathBuf};

use flask_policy::Vm;
use xen_abi::Class;
use xoar_config::{Host, Service};

use crate::{Error, Parts};

pub fn vm(service: &Service) -> Vm {
    Vm {
        name: service.name.value.clone(),
        class: service.class,
        host: service.host,
        restarted: service.restart.is_some(),
        driver: !service.devices.is_empty(),
        clients: service.clients.iter().map(|name| name.value.clone()).collect(),
        permits: service.permits.iter().map(|name| name.value.clone()).collect(),
    }
}

/// Compiles the policy in the folder `work`, and returns its path.
pub fn compile_policy(host: &Host, parts: &Parts, work: &Path) -> Result<PathBuf, Error> {
    let pciback = Vm::new(Class::PciBack.name(), Class::PciBack);
    let vms: Vec<Vm> = host.services.iter().chain(&host.qemu).map(vm).chain([pciback]).collect();
    match flask_policy::compile(&vms, host.trace_privileges, &parts.path("xen/flask")?, work) {
        Err(flask_policy::Error::Promise { vm, permit, promise }) => {
            let vm = &host.services[vm];
            let permit = &vm.permits[permit];
            let message = format!("`{}` may not have {}: {promise}", *vm.name, **permit);
            Err(permit.span.error(message, "remove the line").into())
        }
        compiled => Ok(compiled?),
    }
}
