//! A host as loose files, for an emulator that starts Xen itself and so needs no GRUB.

use std::fs;
use std::path::Path;

use xoar_config::Host;

use crate::edition::Edition;
use crate::start::Start;
use crate::{Error, Options, Parts, compile_policy, hypervisor, plan};

/// What a Multiboot loader needs beside the files.
pub struct Multiboot {
    /// The same as in the lab's entry of GRUB's menu.
    pub xen_options: String,
    /// The command line of the first module. It has no comma.
    pub bootstrapper_options: String,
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
        let edition = &Edition::without_medium();
        let archive = plan::archive(host, parts, options, edition)?;
        let start = Start { host, edition, archive_bytes: archive.len(), microcode: false };
        let modules =
            Self::MODULES.into_iter().zip([parts.read("bin/bootstrapper")?, archive, policy]);
        for (name, content) in modules.chain([(Self::KERNEL, xen)]) {
            let path = folder.join(name);
            fs::write(&path, content).map_err(Error::file(&path))?;
        }
        let bootstrapper_options =
            format!("{}={}", host_plan::KEY_OPTION, hex::encode(edition.key));
        Ok(Self { xen_options: start.lab_options(), bootstrapper_options })
    }
}
