//! Why a host cannot boot. Each message names its cure, since it stays on the screen.

use alloc::string::String;

use host_plan::ArchiveError;
use nanos::Errno;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Archive(#[from] ArchiveError),
    #[error("cannot build {0}: {1}")]
    Build(String, domain_builder::Error),
    #[error("cannot {0} {1}: {2}")]
    Xen(&'static str, String, Errno),
    #[error(
        "the service VMs and their snapshots need {needed} MiB of memory, and {free} MiB are free; add memory, or lower `memory` in their files"
    )]
    Memory { needed: u64, free: u64 },
    #[error("{0} failed; its own lines above say why")]
    Failed(String),
}

/// For `map_err`: says what could not be done, and to whom.
pub fn cannot(action: &'static str, name: &str) -> impl FnOnce(Errno) -> Error {
    move |errno| Error::Xen(action, name.into(), errno)
}
