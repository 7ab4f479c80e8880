//! Where the prebuilt Xen, Linux and service programs are.

use std::path::{Path, PathBuf};

use crate::Error;

const LINUX: &str = "linux";
const LINUX_SMP: &str = "linux-smp";
const MICROCODE: &str = "microcode/microcode.cpio";

#[derive(Clone, Debug)]
pub struct Parts {
    folder: PathBuf,
    /// A VM that names no drivers gets none for server hardware.
    lean: bool,
    /// This is the folder of the kernel and its modules.
    linux: &'static str,
}

impl Parts {
    /// `XOAR_PARTS`, or else where the build or an installation has put them for this program.
    pub fn find() -> Result<Self, Error> {
        if let Some(folder) = std::env::var_os("XOAR_PARTS").filter(|value| !value.is_empty()) {
            return Ok(Self::at(folder));
        }
        let program = std::env::current_exe().map_err(Error::file(Path::new("/proc/self/exe")))?;
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
        // The build also leaves the program among the parts themselves.
        let built = if prefix.ends_with("parts") { prefix.into() } else { prefix.join("parts") };
        Ok(Self::at(if built.is_dir() { built } else { prefix.join("lib/xoar") }))
    }

    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), lean: false, linux: LINUX }
    }

    pub(crate) fn lean(&self) -> Self {
        Self { lean: true, ..self.clone() }
    }

    /// Chooses the Linux for a VM with that many vCPUs.
    pub(crate) fn for_vcpus(&self, vcpus: u32) -> Self {
        Self { linux: if vcpus > 1 { LINUX_SMP } else { LINUX }, ..self.clone() }
    }

    pub(crate) fn kernel(&self) -> Result<Vec<u8>, Error> {
        match self.read(&format!("{}/vmlinux", self.linux)) {
            Err(Error::MissingPart(path)) if self.linux == LINUX_SMP => Err(Error::NoSmp(path)),
            other => other,
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// They are a build step of their own, which the tests do without.
    pub fn has_server_drivers(&self) -> bool {
        self.folder.join(self.linux).join("all-modules").exists()
    }

    /// The folder of modules for a VM that names `drivers`.
    pub(crate) fn modules(&self, drivers: &[&str]) -> String {
        let is_lean = self.lean && drivers.is_empty() || !self.has_server_drivers();
        format!("{}/{}", self.linux, if is_lean { "modules" } else { "all-modules" })
    }

    pub(crate) fn all_modules(&self) -> String {
        Self { lean: false, ..self.clone() }.modules(&[])
    }

    /// A build goes on without it if its mirror has none.
    pub fn has_microcode(&self) -> bool {
        self.folder.join(MICROCODE).exists()
    }

    pub(crate) fn microcode(&self) -> Result<Option<Vec<u8>>, Error> {
        self.has_microcode().then(|| self.read(MICROCODE)).transpose()
    }

    /// The path of a part that exists, such as `guest/vmlinuz`.
    pub fn path(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.folder.join(name);
        if path.exists() { Ok(path) } else { Err(Error::MissingPart(path)) }
    }

    pub(crate) fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        crate::file::read(&self.path(name)?)
    }
}
