//! A host's FLASK policy. The config has refused each permit that would break a promise.

use std::path::{Path, PathBuf};

use flask_policy::Vm;
use xen_abi::Class;
use xoar_config::{Host, Service};

use crate::{Error, Parts};

pub fn vm(service: &Service) -> Vm {
    service.in_policy()
}

/// Compiles the policy in the folder `work`, and returns its path.
pub fn compile_policy(host: &Host, parts: &Parts, work: &Path) -> Result<PathBuf, Error> {
    let pciback = Vm::new(Class::PciBack.name(), Class::PciBack);
    let vms: Vec<Vm> = host.services.iter().chain(&host.qemu).map(vm).chain([pciback]).collect();
    Ok(flask_policy::compile(&vms, host.trace_privileges, &parts.path("xen/flask")?, work)?)
}
