//! A host as loose files, for an emulator that starts Xen itself and so needs no GRUB.

use std::fs;
use std::path::Path;

use xoar_config::Host;

use crate::menu::Menu;
use crate::{Error, Options, Parts, compile_policy, hypervisor, plan};

/// What a Multiboot loader needs beside the files.
pub struct Multiboot {
    /// The same as in the lab's entry of GRUB's menu.
    pub xen_options: String,
}

impl Multiboot {
    pub const KERNEL: &str = "xen";
    /// Xen expects them in this order.
    pub const MODULES: [&str; 3] = ["bootstrapper", "archive", "policy"];

    /// Writes the kernel and the modules into `folder`, which must be private: the archive holds
    /// the Toolstacks' keys.
    pub fn write(
        host: &Host,
        parts: &Parts,
        options: &Options,
        folder: &Path,
    ) -> Result<Self, Error> {
        let (xen, parts) = (hypervisor::check(parts)?, &parts.lean());
        let work = tempfile::tempdir_in(folder).map_err(Error::file(folder))?;
        let policy = crate::file::read(&compile_policy(host, parts, work.path())?)?;
        let archive = plan::archive(host, parts, options)?;
        let menu = Menu { host, archive_bytes: archive.len(), microcode: false };
        let modules =
            Self::MODULES.into_iter().zip([parts.read("bin/bootstrapper")?, archive, policy]);
        for (name, content) in modules.chain([(Self::KERNEL, xen)]) {
            let path = folder.join(name);
            fs::write(&path, content).map_err(Error::file(&path))?;
        }
        Ok(Self { xen_options: menu.lab_options() })
    }
}
