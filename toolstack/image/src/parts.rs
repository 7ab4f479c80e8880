//! Where the prebuilt Xen, Linux and service programs are.

use std::path::{Path, PathBuf};

use crate::Error;

#[derive(Clone, Debug)]
pub struct Parts(PathBuf);

impl Parts {
    /// `XOAR_PARTS`, or else `parts` beside the folder that holds this program.
    pub fn find() -> Result<Self, Error> {
        if let Some(folder) = std::env::var_os("XOAR_PARTS").filter(|value| !value.is_empty()) {
            return Ok(Self::at(folder));
        }
        let program = std::env::current_exe().map_err(Error::file(Path::new("/proc/self/exe")))?;
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
        // The build also leaves the program among the parts themselves.
        Ok(Self::at(if prefix.ends_with("parts") { prefix.into() } else { prefix.join("parts") }))
    }

    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// The path of a part that exists, such as `guest/vmlinuz`.
    pub fn path(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.0.join(name);
        if path.exists() { Ok(path) } else { Err(Error::MissingPart(path)) }
    }

    pub(crate) fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        crate::error::read(&self.path(name)?)
    }
}
