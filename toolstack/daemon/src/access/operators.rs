//! Keeps an operator from the volumes that hold the host's revocations, its audit records and its
//! updates. An operator could otherwise delete one, or give it to a guest that rewrites it.

use volumes::{UPDATES, names_for};
use xoar_api::{Caller, DefineGuest, Migrant, Role};

use crate::error::{Error, Result};
use crate::storage::catalog::is_own;
use crate::stored::definition::Definition;

/// Refuses a name or a path that could mean such a volume.
pub fn check_volume(caller: &Caller, path: &str) -> Result<()> {
    match names_for(path).into_iter().find(|name| is_own(name) || name == UPDATES) {
        Some(name) if caller.role != Role::Admin => Err(Error::HostsVolume(name)),
        _ => Ok(()),
    }
}

pub fn check_config(caller: &Caller, config: &str, overrides: &[String]) -> Result<()> {
    if caller.role == Role::Admin {
        return Ok(());
    }
    let (config, overrides) = (config.into(), overrides.into());
    let guest = Definition::new(DefineGuest { config, overrides }).parse()?;
    // Its scanner could name any volume, and no operator could end it.
    if guest.transaction.is_some() {
        return Err(Error::NotForOperators);
    }
    let disks = guest.disks.iter().flat_map(|disk| disk.base.iter().chain([&disk.target]));
    let mut paths = disks.cloned().chain(guest.other_volumes().map(|(_, path)| path));
    paths.try_for_each(|path| check_volume(caller, &path))
}

/// A migration stores its guest's config, which is for administrators.
pub fn check_migrant(caller: &Caller, migrant: &Migrant) -> Result<()> {
    if migrant.stored.is_some() && caller.role != Role::Admin {
        return Err(Error::NotForOperators);
    }
    migrant.volumes.iter().try_for_each(|volume| check_volume(caller, &volume.name))?;
    check_config(caller, &migrant.config, &[])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::policy::tests::caller;

    #[test]
    fn no_spelling_gives_an_operators_guest_one_of_the_hosts_volumes() {
        let operator = Caller { role: Role::Operator, ..caller("fleet") };
        let config = "name = 'a'\nkernel = 'vmlinuz'\n";
        let check = |caller, setting: &str| check_config(caller, config, &[setting.into()]);
        assert!(check(&operator, "disk=['web,raw,xvda,rw']").is_ok());
        assert!(check(&operator, "transaction=1").is_err());
        let admin = caller("admin");
        for setting in [
            "disk=['host-updates,raw,xvda,rw']",
            "disk=['/dev/vg0/toolstack-state,raw,xvda,ro']",
            "disk=['copy,raw,xvda,rw,base=audit-spool']",
            "ramdisk=audit-spool.00ff",
        ] {
            assert!(matches!(check(&operator, setting), Err(Error::HostsVolume(_))), "{setting}");
            assert!(check(&admin, setting).is_ok());
        }
    }
}
