//! Which stored guests need a volume, as a disk, a kernel or an initrd.

use xen_abi::{Class, Info};
use xoar_config::{Guest, Source};

use crate::Toolstack;
use crate::error::Result;

/// A path in a stored guest's config.
pub(super) struct Need {
    pub guest: String,
    pub path: String,
    pub writable: bool,
    backend: Option<String>,
}

fn needs_of(name: &str, guest: Guest) -> impl Iterator<Item = Need> {
    let images = guest.kernel.into_iter().chain(guest.ramdisk).map(|path| (path, false, None));
    let disks = guest.disks.into_iter().map(|disk| (disk.target, disk.writable, disk.backend));
    let need = |(path, writable, backend)| Need { guest: name.into(), path, writable, backend };
    images.chain(disks).map(need)
}

impl Toolstack {
    pub(super) fn stored_needs(&self) -> Result<Vec<Need>> {
        let mut needs = Vec::new();
        for stored in self.stored_guests()? {
            // A config that cannot be read starts no guest.
            if let Ok(guest) =
                Guest::parse(&Source::new("config", &stored.config), &stored.overrides)
            {
                needs.extend(needs_of(&stored.name, guest.value));
            }
        }
        Ok(needs)
    }

    /// Those of `needs` whose paths lead to the volume `name` on `backend`.
    pub(super) fn needs_for<'a>(
        &self,
        needs: &'a [Need],
        backend: &Info,
        name: &str,
    ) -> Result<Vec<&'a Need>> {
        let mut found = Vec::new();
        for need in needs {
            let (names, wanted) = (volumes::names_for(&need.path), need.backend.as_deref());
            let Some(rank) = names.iter().position(|known| known == name) else { continue };
            if wanted.is_some_and(|wanted| !crate::is_called(backend, wanted)) {
                continue;
            }
            let mut is_shadowed = false;
            for earlier in &names[..rank] {
                for backend in self.backends(Class::BlkBack, wanted)? {
                    is_shadowed |= self.find_volume(&backend, earlier)?.is_some();
                }
            }
            found.extend((!is_shadowed).then_some(need));
        }
        Ok(found)
    }

    /// The names of the stored guests that need a volume.
    pub(super) fn stored_users(
        &self,
        needs: &[Need],
        backend: &Info,
        name: &str,
    ) -> Result<Vec<String>> {
        let needs = self.needs_for(needs, backend, name)?;
        let mut guests = Vec::from_iter(needs.iter().map(|need| need.guest.clone()));
        guests.dedup();
        Ok(guests)
    }
}
