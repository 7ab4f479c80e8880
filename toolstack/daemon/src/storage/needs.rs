//! Which stored guests need a volume, as a disk, a kernel, an initrd, UEFI variables, or the base of
//! a disk that is yet to be cloned.

use std::sync::Arc;

use xoar_guests::guest::Config;
use xoar_guests::services::ServiceVm;

use super::catalog::Catalog;
use crate::error::Result;
use crate::stored::configs::StoredConfigs;

pub struct Needs {
    catalog: Arc<Catalog>,
    configs: Arc<StoredConfigs>,
}

/// A path in a stored guest's config.
pub struct Need {
    pub guest: String,
    pub path: String,
    pub writable: bool,
    backend: Option<String>,
}

impl Needs {
    pub fn new(catalog: &Arc<Catalog>, configs: &Arc<StoredConfigs>) -> Self {
        Self { catalog: catalog.clone(), configs: configs.clone() }
    }

    /// Reads every stored guest's config.
    pub fn all(&self) -> Result<Vec<Need>> {
        let mut needs = Vec::new();
        for (name, definition) in self.configs.all()? {
            // A config that cannot be read starts no guest.
            let Ok(config) = definition.parse() else { continue };
            let mut images = Vec::from_iter(config.other_volumes().map(|(_, path)| path));
            for disk in config.disks.iter().filter(|disk| disk.base.is_some()) {
                let (clone, backend) =
                    (&volumes::names_for(&disk.target)[0], disk.backend.as_deref());
                let is_cloned = self.catalog.has(clone, backend).unwrap_or(false);
                images.extend(disk.base.clone().filter(|_| !is_cloned));
            }
            let images = images.into_iter().map(|it| (it, false, None));
            let disks = config.disks.into_iter().map(|it| (it.target, it.writable, it.backend));
            let need =
                |(path, writable, backend)| Need { guest: name.clone(), path, writable, backend };
            needs.extend(images.chain(disks).map(need));
        }
        Ok(needs)
    }

    pub fn config_of(&self, guest: &str) -> Result<Config> {
        self.configs.get(guest)?.parse()
    }

    /// Returns those of `needs` whose paths lead to the volume `name` on `backend`.
    pub fn leading_to<'a>(
        &self,
        needs: &'a [Need],
        backend: &ServiceVm,
        name: &str,
    ) -> Result<Vec<&'a Need>> {
        let mut found = Vec::new();
        for need in needs {
            let (names, wanted) = (volumes::names_for(&need.path), need.backend.as_deref());
            let Some(rank) = names.iter().position(|known| known == name) else { continue };
            if wanted.is_some_and(|wanted| !backend.is_called(wanted)) {
                continue;
            }
            let mut is_shadowed = false;
            for earlier in &names[..rank] {
                for backend in self.catalog.backends(wanted)? {
                    is_shadowed |= self.catalog.find(backend.domain.id, earlier)?.is_some();
                }
            }
            found.extend((!is_shadowed).then_some(need));
        }
        Ok(found)
    }

    /// Has each of `needs` name the volume `name` on `backend`, all in one change.
    pub fn redirect(&self, needs: &[&Need], backend: &ServiceVm, name: &str) -> Result<()> {
        let has_choice = self.catalog.backends(None)?.len() > 1;
        let guests = Vec::from_iter(needs.iter().map(|need| need.guest.as_str()));
        self.configs.edit_together(&guests, |guest, definition| {
            definition.redirect(|_, path, named| {
                let is_meant =
                    |it: &&Need| it.guest == guest && it.path == *path && it.backend == *named;
                if needs.iter().any(is_meant) {
                    *path = name.into();
                    *named = has_choice.then(|| backend.name.clone()).or(named.take());
                }
            })
        })
    }

    /// Names the stored guests that need a volume.
    pub fn guests(&self, needs: &[Need], backend: &ServiceVm, name: &str) -> Result<Vec<String>> {
        let needs = self.leading_to(needs, backend, name)?;
        let mut guests = Vec::from_iter(needs.iter().map(|need| need.guest.clone()));
        guests.dedup();
        Ok(guests)
    }
}
