//! Keeps an operator from what is the administrators' alone.
//!
//! That is the volumes that hold the host's revocations, its audit records and its updates, which an
//! operator could otherwise delete, or give to a guest that rewrites them. It is also the private
//! applications: whoever chooses the program or the routes of one can read its files.

use std::collections::BTreeSet;
use std::sync::Arc;

use volumes::{Origin, UPDATES, names_for};
use xoar_api::{Caller, DefineGuest, Migrant, Role};
use xoar_guests::Guests;

use crate::error::{Error, Result};
use crate::storage::catalog::{Catalog, is_own};
use crate::storage::recovery::own_name;
use crate::stored::configs::StoredConfigs;
use crate::stored::definition::Definition;

pub struct Operators {
    catalog: Arc<Catalog>,
    configs: Arc<StoredConfigs>,
    guests: Arc<Guests>,
}

impl Operators {
    pub fn new(catalog: &Arc<Catalog>, configs: &Arc<StoredConfigs>, guests: &Arc<Guests>) -> Self {
        Self { catalog: catalog.clone(), configs: configs.clone(), guests: guests.clone() }
    }

    /// Refuses names or paths that could mean a volume of the host or of a private application.
    pub fn check_volumes(
        &self,
        caller: &Caller,
        paths: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        if caller.role == Role::Admin {
            return Ok(());
        }
        let wanted = self.wanted_by_applications()?;
        for name in names_outside_the_hosts(paths)? {
            if wanted.contains(&name) || self.is_private(&name)? {
                return Err(Error::ApplicationsVolume(name));
            }
        }
        Ok(())
    }

    pub fn check_config(&self, caller: &Caller, config: &str, overrides: &[String]) -> Result<()> {
        if caller.role == Role::Admin {
            return Ok(());
        }
        self.check_volumes(caller, paths_in(config, overrides)?)
    }

    /// A migration stores its guest's config, which is for administrators.
    pub fn check_migrant(&self, caller: &Caller, migrant: &Migrant) -> Result<()> {
        self.check_config(caller, &migrant.config, &[])?;
        // A private volume could pass for an administrator's.
        let has_private = migrant.volumes.iter().any(|it| Origin::PRIVATE == it.origin.into());
        if caller.role != Role::Admin && (migrant.stored.is_some() || has_private) {
            return Err(Error::NotForOperators);
        }
        let names = migrant.volumes.iter().map(|volume| &volume.name);
        self.check_volumes(caller, names.flat_map(|it| [it.clone(), own_name(&migrant.name, it)]))
    }

    /// The volumes that a stored or a running guest's applications name, which need not exist.
    pub fn wanted_by_applications(&self) -> Result<BTreeSet<String>> {
        let stored = self.configs.all()?.into_iter().filter_map(|(_, it)| it.parse().ok());
        let mut applications = self.guests.private_applications();
        applications.extend(stored.flat_map(|config| config.private));
        let paths = applications.iter_mut().flat_map(xoar_config::Application::volumes);
        Ok(paths.flat_map(|path| names_for(path)).collect())
    }

    /// Any BlkBack's volume counts, since one of that name on another could stand in for it.
    fn is_private(&self, name: &str) -> Result<bool> {
        for backend in self.catalog.backends(None)? {
            let volume = self.catalog.find(backend.domain.id, name)?;
            if volume.is_some_and(|volume| volume.origin == Origin::PRIVATE) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Returns all that `paths` could mean, unless the host has one of those names.
fn names_outside_the_hosts(
    paths: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<String>> {
    let names = paths.into_iter().flat_map(|path| names_for(path.as_ref()));
    let is_hosts = |name: &str| is_own(name) || name == UPDATES;
    names
        .map(|name| if is_hosts(&name) { Err(Error::HostsVolume(name)) } else { Ok(name) })
        .collect()
}

/// Returns the paths of all volumes in a config that an operator may run.
fn paths_in(config: &str, overrides: &[String]) -> Result<Vec<String>> {
    let (config, overrides) = (config.into(), overrides.into());
    let guest = Definition::new(DefineGuest { config, overrides }).parse()?;
    // Its scanner could name any volume, and no operator could end it.
    if guest.transaction.is_some() {
        return Err(Error::NotForOperators);
    } else if !guest.private.is_empty() {
        return Err(Error::HasApplications(guest.name));
    }
    let disks = guest.disks.iter().flat_map(|disk| disk.base.iter().chain([&disk.target]));
    Ok(disks.cloned().chain(guest.other_volumes().map(|(_, path)| path)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(setting: &str) -> Result<Vec<String>> {
        names_outside_the_hosts(paths_in("name = 'a'\nkernel = 'vmlinuz'\n", &[setting.into()])?)
    }

    #[test]
    fn no_spelling_gives_an_operators_guest_one_of_the_hosts_volumes() {
        assert_eq!(check("disk=['web,raw,xvda,rw']").unwrap(), ["web", "vmlinuz"]);
        assert!(check("transaction=1").is_err());
        for setting in [
            "disk=['host-updates,raw,xvda,rw']",
            "disk=['/dev/vg0/toolstack-state,raw,xvda,ro']",
            "disk=['copy,raw,xvda,rw,base=audit-spool']",
            "ramdisk=audit-spool.00ff",
        ] {
            assert!(matches!(check(setting), Err(Error::HostsVolume(_))), "{setting}");
        }
    }

    #[test]
    fn an_operators_guest_has_no_private_application() {
        let setting = r#"private=["class='private'; name='keys'; image='own'\n"]"#;
        assert!(matches!(check(setting), Err(Error::HasApplications(_))));
    }
}
