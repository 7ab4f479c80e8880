//! Why a move fails.

use xoar_api::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "it is meant for another host or another Toolstack; restore it there, or decrypt it with an \
         analyst's key and restore the result"
    )]
    OtherHost,
    #[error(transparent)]
    Refused(mover_protocol::Error),
    #[error("the Mover has failed")]
    MoverFailed,
    #[error("another move is reading that VM; try again when it has ended")]
    Busy,
    #[error("a QemuVM cannot be captured; capture its guest")]
    QemuVm,
    #[error("no capture of `{0}` is kept; on_crash = \"coredump-destroy\" keeps one")]
    NoCore(String),
    #[error("its config is not in a format that this release reads")]
    UnknownConfig,
    #[error(
        "its disk {vdev} has changed since the save, and its memory would corrupt that; --revert \
         gives the disk its content from then back"
    )]
    DiskChanged { vdev: String },
    #[error("its disk {vdev} has changed since the save, and the snapshot {snapshot} is gone")]
    SnapshotGone { vdev: String, snapshot: String },
    #[error("{0} or its volumes have changed during the migration; try again")]
    Changed(String),
    #[error("the stored config of {0} names other volumes than it runs with; reboot it first")]
    StoredDiffers(String),
    #[error("this host has a stored guest called {0}; forget or rename that one")]
    NameStored(String),
    #[error("this host has another volume called {0}; delete or rename that one")]
    VolumeTaken(String),
    #[error("its volumes need {} MiB on {backend}, which has room for {}", needed >> 20, room >> 20)]
    NoRoom { backend: String, needed: u64, room: u64 },
    #[error("its description lacks the volume of its {0}")]
    Undescribed(String),
    #[error("the volume {0} has been deleted or replaced during the migration; try again")]
    Replaced(String),
    #[error("the body is no round of this migration")]
    BadRound,
    #[error("the ticket is damaged")]
    BadTicket,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        use Error::*;
        use mover_protocol::Error::{CpuLacks, NoPeer, OutOfOrder, TooMuchMemory, Xen};
        match self {
            OtherHost | Refused(NoPeer) => ErrorKind::Forbidden,
            Refused(CpuLacks(_)) | QemuVm => ErrorKind::Unsupported,
            Refused(TooMuchMemory) | NoRoom { .. } => ErrorKind::Exhausted,
            Refused(Xen(_)) | MoverFailed => ErrorKind::Internal,
            NoCore(_) => ErrorKind::NotFound,
            Refused(OutOfOrder)
            | Busy
            | Replaced(_)
            | DiskChanged { .. }
            | SnapshotGone { .. }
            | Changed(_)
            | StoredDiffers(_)
            | NameStored(_)
            | VolumeTaken(_) => ErrorKind::Conflict,
            Refused(_) | UnknownConfig | Undescribed(_) | BadRound | BadTicket => {
                ErrorKind::Invalid
            }
        }
    }
}

impl From<mover_protocol::Error> for Error {
    fn from(error: mover_protocol::Error) -> Self {
        match error {
            mover_protocol::Error::Encryption(age_stream::Error::OtherKey) => Self::OtherHost,
            _ => Self::Refused(error),
        }
    }
}
