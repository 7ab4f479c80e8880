//! Keeps two paths from meaning one writable volume. A volume remembers the path under which it was
//! imported or first written, and BlkBack is trusted to store that.

use volumes::Origin;

use super::Located;
use crate::Toolstack;
use crate::devices::Device;
use crate::error::{Error, Result, refusal};

fn taken(name: &str, path: &str, owner: &str) -> Error {
    let own = volumes::names_for(path).remove(0);
    let import = match own == name {
        true => "import this file under a new name and give that name".into(),
        false => format!("import this file with `xoar volume import {own} FILE`"),
    };
    refusal!(
        Conflict,
        "`{path}` leads to volume `{name}`, which {owner}; {import}, \
         or write `{name}` in place of the path if they are the same disk"
    )
}

/// The volume's origin once `path` writes to it.
fn admit(volume: &volumes::Volume, path: &str) -> Result<Origin> {
    let refuse = || taken(&volume.name, path, "was imported or written under another path");
    volume.origin.admit(&volume.name, path).ok_or_else(refuse)
}

impl Toolstack {
    /// As [`Self::holders`], less the volumes that the disk may not write to.
    pub fn disk_holders(&self, disk: &xoar_config::Disk) -> Result<Vec<Located>> {
        let holders = self.holders(&disk.target, disk.backend.as_deref())?;
        if !disk.writable {
            return Ok(holders);
        }
        let (mut admitted, mut refusal) = (Vec::new(), None);
        for located in holders {
            match self.check_path(&located, &disk.target) {
                Ok(()) => admitted.push(located),
                Err(error) => refusal = Some(error),
            }
        }
        refusal.filter(|_| admitted.is_empty()).map_or(Ok(admitted), Err)
    }

    /// A stored guest that has not written to the volume yet still has the first right to it.
    fn check_path(&self, Located { backend, volume }: &Located, path: &str) -> Result<()> {
        let origin = admit(volume, path)?;
        if origin == volume.origin || !path.contains('/') {
            return Ok(());
        }
        let needs = self.stored_needs()?;
        let mut rivals = self.needs_for(&needs, backend, &volume.name)?;
        rivals.retain(|need| {
            need.writable && need.path.contains('/') && admit(volume, &need.path).is_ok()
        });
        match rivals.first() {
            Some(rival) if rivals.iter().all(|need| Origin::written(&need.path) != origin) => {
                let owner = format!("the stored guest {} has as `{}`", rival.guest, rival.path);
                Err(taken(&volume.name, path, &owner))
            }
            _ => Ok(()),
        }
    }

    /// Ties a writable disk's volume to `path`. The caller holds `placing`.
    pub fn remember_path(&self, device: &Device, path: Option<&str>) -> Result<()> {
        let (Some((name, true)), Some(path)) = (device.volume(), path) else { return Ok(()) };
        let backend = self.xen.info(device.backend)?;
        let volume = self.find_volume(&backend, name)?;
        let volume = volume.ok_or_else(|| volumes::Error::NotFound(name.into()))?;
        let origin = admit(&volume, path)?;
        if origin != volume.origin {
            self.change_volumes(&backend)?.set_origin(&volume, origin)?;
        }
        Ok(())
    }
}
