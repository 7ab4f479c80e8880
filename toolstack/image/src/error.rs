//! Why an image could not be made.

use std::io;
use std::path::{Path, PathBuf};

use xoar_config::Diagnostic;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Displays as several lines, the first of which starts with `error:`.
    #[error(transparent)]
    Config(#[from] Diagnostic),
    #[error(transparent)]
    Policy(#[from] flask_policy::Error),
    #[error(transparent)]
    Update(#[from] host_update::Error),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error(
        "{} is missing, which is one of the prebuilt parts of a host image; in Xoar's source, run \
         `make install` or `make deb`, or run `make` and set XOAR_PARTS to its out/parts",
        .0.display()
    )]
    MissingPart(PathBuf),
    #[error("{} is missing, which a VM with several vCPUs runs; run `make smp`", .0.display())]
    NoSmp(PathBuf),
    #[error("{} {fault}; use a PVH kernel or a static x86-64 Linux program", path.display())]
    NotAProgram { path: PathBuf, fault: &'static str },
    #[error("Xoar's Linux has no driver named `{0}`")]
    NoDriver(String),
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("{0}")]
    Credentials(String),
    #[error("cannot run grub-mkrescue: {0}; install grub-common, grub-pc-bin, xorriso and mtools")]
    NoGrub(io::Error),
    #[error("grub-mkrescue failed: {0}")]
    Grub(String),
}

impl Error {
    pub(crate) fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::File { path: path.into(), cause }
    }
}
