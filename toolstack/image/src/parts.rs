//! Where the prebuilt Xen, Linux and service programs are.

use std::path::{Path, PathBuf};

use crate::Error;

const ALL_MODULES: &str = "linux/all-modules";
const LAB_MODULES: &str = "linux/modules";
const MICROCODE: &str = "microcode/microcode.cpio";

#[derive(Clone, Debug)]
pub struct Parts {
    folder: PathBuf,
    /// A VM that names no drivers gets none for server hardware.
    lean: bool,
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
        Self { folder: folder.into(), lean: false }
    }

    pub(crate) fn lean(&self) -> Self {
        Self { lean: true, ..self.clone() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// They are a build step of their own, which the tests do without.
    pub fn has_server_drivers(&self) -> bool {
        self.folder.join(ALL_MODULES).exists()
    }

    /// The folder of modules for a VM that names `drivers`.
    pub(crate) fn modules(&self, drivers: &[&str]) -> &'static str {
        if self.lean && drivers.is_empty() { LAB_MODULES } else { self.all_modules() }
    }

    pub(crate) fn all_modules(&self) -> &'static str {
        if self.has_server_drivers() { ALL_MODULES } else { LAB_MODULES }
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
