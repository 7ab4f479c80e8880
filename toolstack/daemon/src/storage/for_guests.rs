//! The volumes as the guests' lifecycle uses them, for disks, kernels and ramdisks.
//!
//! Two paths must not mean one writable volume. So a volume remembers the path under which it was
//! imported or first written, and BlkBack is trusted to store that. It remembers in the same way
//! that it has been a private application's.

use std::sync::Arc;

use volumes::{Origin, Volume};
use xen_abi::DomId;
use xoar_config::GuestType;
use xoar_guests::guest::Config;
use xoar_guests::host::{BootFiles, Edition, Footprint, Volumes};
use xoar_transactions::INSPECTOR_KERNEL;

use super::catalog::{Catalog, Located};
use super::needs::Needs;
use crate::error::{Error, Result};
use crate::kernel::cache::{ImageCache, Wanted};
use crate::transactions::holds::Holds;

pub struct GuestVolumes {
    catalog: Arc<Catalog>,
    needs: Arc<Needs>,
    images: Arc<ImageCache>,
    holds: Arc<Holds>,
}

impl GuestVolumes {
    pub fn new(
        catalog: &Arc<Catalog>,
        needs: &Arc<Needs>,
        images: &Arc<ImageCache>,
        holds: &Arc<Holds>,
    ) -> Self {
        Self {
            catalog: catalog.clone(),
            needs: needs.clone(),
            images: images.clone(),
            holds: holds.clone(),
        }
    }

    /// A stored guest that has not written to the volume yet still has the first right to it.
    fn check_path(&self, Located { backend, volume }: &Located, path: &str) -> Result<()> {
        let origin = admit(volume, path)?;
        if origin == volume.origin || !path.contains('/') {
            return Ok(());
        }
        let needs = self.needs.all()?;
        let mut rivals = self.needs.leading_to(&needs, backend, &volume.name)?;
        rivals.retain(|need| {
            need.writable && need.path.contains('/') && admit(volume, &need.path).is_ok()
        });
        match rivals.first() {
            Some(rival) if rivals.iter().all(|need| Origin::written(&need.path) != origin) => {
                let owner = format!("the stored guest {} has as `{}`", rival.guest, rival.path);
                Err(taken(&volume.name, path, owner))
            }
            _ => Ok(()),
        }
    }

    /// The guest has reserved the volume, so no other path is tied to it meanwhile.
    fn tie_to_path(&self, backend: DomId, name: &str, path: &str) -> Result<()> {
        let volume = self.catalog.find(backend, name)?;
        let volume = volume.ok_or_else(|| volumes::Error::NotFound(name.into()))?;
        let origin = admit(&volume, path)?;
        if origin != volume.origin {
            self.catalog.change(backend)?.set_origin(&volume, origin)?;
        }
        Ok(())
    }
}

impl Volumes for GuestVolumes {
    fn find_disk(&self, disk: &xoar_config::Disk) -> xoar_guests::Result<(String, Vec<DomId>)> {
        let found = self.catalog.locate(&disk.target, disk.backend.as_deref())?;
        let (mut backends, mut refusal) = (Vec::new(), None);
        for located in &found {
            match if disk.writable { self.check_path(located, &disk.target) } else { Ok(()) } {
                Ok(()) => backends.push(located.backend.domain.id),
                Err(error) => refusal = Some(error),
            }
        }
        match refusal {
            Some(error) if backends.is_empty() => Err(error.into()),
            _ => Ok((found[0].volume.name.clone(), backends)),
        }
    }

    fn admit(&self, guest: &Config, backend: DomId, volume: &str) -> xoar_guests::Result<()> {
        self.catalog.find(backend, volume)?.as_ref().map_or(Ok(()), require_public)?;
        let member = guest.member.as_ref().map(|member| member.id.as_str());
        let backends = self.catalog.backends(None)?.into_iter();
        let mut own = backends.filter(|it| it.domain.id == backend);
        Ok(own.try_for_each(|it| self.holds.require_free(&it.name, volume, member))?)
    }

    fn make_private(&self, backend: DomId, volume: &str) -> xoar_guests::Result<()> {
        let found = self.catalog.find(backend, volume)?;
        if let Some(volume) = found.filter(|it| it.origin != Origin::PRIVATE) {
            let mut client = self.catalog.change(backend)?;
            client.set_origin(&volume, Origin::PRIVATE).map_err(Error::from)?;
        }
        Ok(())
    }

    fn prepare_to_write(
        &self,
        backend: DomId,
        volume: &str,
        path: Option<&str>,
    ) -> xoar_guests::Result<()> {
        self.images.forget(backend, volume);
        Ok(path.map_or(Ok(()), |path| self.tie_to_path(backend, volume, path))?)
    }

    fn editions(&self, path: &str, backend: Option<&str>) -> xoar_guests::Result<Vec<Edition>> {
        let mut editions = Vec::new();
        for name in volumes::names_for(path) {
            for backend in self.catalog.backends(backend)? {
                let volume = self.catalog.find(backend.domain.id, &name)?.filter(|it| it.complete);
                let located = volume.map(|volume| Located { backend: backend.clone(), volume });
                editions.extend(located.map(|it| self.images.editions.of(&it)));
            }
            if !editions.is_empty() {
                break;
            }
        }
        Ok(editions)
    }

    fn open_boot_files(
        &self,
        config: &Config,
        is_private: bool,
        has_writer: &dyn Fn(DomId, &str) -> bool,
    ) -> xoar_guests::Result<Option<BootFiles<'_>>> {
        if config.member.is_some() && config.kernel.as_deref() == Some(INSPECTOR_KERNEL) {
            let kernel = Box::new(std::fs::read(inspection::PROGRAM).map_err(Error::from)?);
            let (kernel_name, footprint) = (INSPECTOR_KERNEL.into(), Footprint::default());
            return Ok(Some(BootFiles { kernel_name, kernel, ramdisk: None, footprint }));
        }
        let find = |setting: &str, path: &Option<String>| {
            let locate = |path| {
                let located = self.catalog.locate(path, None)?.remove(0);
                if is_private {
                    Ok(located)
                } else {
                    require_public(&located.volume).map(|()| located)
                }
            };
            path.as_deref().map(locate).transpose().map_err(|it| it.about(setting))
        };
        let (kernel, ramdisk) =
            (find("kernel", &config.kernel)?, find("ramdisk", &config.ramdisk)?);
        let (is_pv, memory) = (config.kind == GuestType::Pv, u64::from(config.memory()) << 20);
        let open =
            |kernel| self.images.open(&Wanted { kernel, ramdisk, is_pv, memory, has_writer });
        Ok(kernel.map(open).transpose()?)
    }
}

fn require_public(volume: &Volume) -> Result<()> {
    match volume.origin {
        Origin::PRIVATE => Err(Error::VolumePrivate(volume.name.clone())),
        _ => Ok(()),
    }
}

/// Returns the volume's origin once `path` writes to it.
fn admit(volume: &Volume, path: &str) -> Result<Origin> {
    require_public(volume)?;
    let refuse = || taken(&volume.name, path, "was imported or written under another path".into());
    volume.origin.admit(&volume.name, path).ok_or_else(refuse)
}

fn taken(name: &str, path: &str, owner: String) -> Error {
    let own = volumes::names_for(path).remove(0);
    let cure = match own == name {
        true => "import this file under a new name and give that name".into(),
        false => format!("import this file with `xoar volume import {own} FILE`"),
    };
    Error::PathTaken { path: path.into(), name: name.into(), owner, cure }
}
