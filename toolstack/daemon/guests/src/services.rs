//! The service VMs that a Toolstack sees. They are all built and delegated before it starts, so it
//! lists them once. QemuVMs are not among them, because those come and go with their guests.

use std::collections::BTreeSet;

use xen_abi::{Class, DOMID_SELF, DomId, Info};

use crate::domain::Domain;
use crate::error::{Error, Result};
use crate::host::Hypervisor;

/// What never changes about a service VM.
#[derive(Clone, Debug)]
pub struct ServiceVm {
    pub domain: Domain,
    pub name: String,
    pub class: Class,
    /// Whether this Toolstack may link its guests to it.
    pub is_delegated: bool,
}

impl ServiceVm {
    pub fn is_called(&self, name_or_id: &str) -> bool {
        self.name == name_or_id || name_or_id.parse() == Ok(self.domain.id)
    }

    pub fn is_backend(&self) -> bool {
        matches!(self.class, Class::NetBack | Class::BlkBack)
    }
}

pub struct ServiceVms {
    toolstack: Info,
    all: Vec<ServiceVm>,
}

impl ServiceVms {
    pub fn discover(xen: &dyn Hypervisor) -> Result<Self> {
        let toolstack = xen.info(DOMID_SELF)?;
        let describe = |info: &Info| ServiceVm {
            domain: info.into(),
            name: info.name().into(),
            class: info.class(),
            is_delegated: info.delegates().contains(&toolstack.domid),
        };
        let is_service = |info: &&Info| info.owner().is_none();
        let all = xen.list()?.iter().filter(is_service).map(describe).collect();
        Ok(Self { toolstack, all })
    }

    /// Describes this Toolstack's own domain, as it was at the start.
    pub fn toolstack(&self) -> &Info {
        &self.toolstack
    }

    /// Returns them in the order of their domain ids.
    pub fn all(&self) -> &[ServiceVm] {
        &self.all
    }

    pub fn get(&self, id: DomId) -> Option<&ServiceVm> {
        self.all.iter().find(|vm| vm.domain.id == id)
    }

    pub fn name_of(&self, id: DomId) -> String {
        self.get(id).map_or_else(|| id.to_string(), |vm| vm.name.clone())
    }

    /// Returns the delegated backends of a class, or the one called `name`. There is at least one.
    pub fn backends(&self, class: Class, name: Option<&str>) -> Result<Vec<&ServiceVm>> {
        let delegated = self.all.iter().filter(|vm| vm.class == class && vm.is_delegated);
        let is_meant = |vm: &&ServiceVm| name.is_none_or(|name| vm.is_called(name));
        let found = Vec::from_iter(delegated.clone().filter(is_meant));
        let toolstack = self.toolstack.name().into();
        match name {
            _ if !found.is_empty() => Ok(found),
            Some(name) => {
                let known = list(delegated.map(|vm| vm.name.as_str()));
                Err(Error::NoSuchBackend { class, name: name.into(), toolstack, known })
            }
            None => Err(Error::NoBackends { class, toolstack }),
        }
    }
}

/// Lists names for a message, each of them once and in order.
pub(crate) fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names = Vec::from_iter(BTreeSet::from_iter(names));
    if names.is_empty() { "none".into() } else { names.join(", ") }
}
