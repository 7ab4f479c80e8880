//! Why an operation on a transaction fails.

use xoar_api::{ErrorKind, Fault, TransactionState, word};

use crate::record::MAX_OPEN;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} has no transaction; `xoar tx list` shows those that are known")]
    NoSuchTransaction(String),
    #[error("the transaction of {guest} is {}; see `xoar tx list`", word(state))]
    NotNow { guest: String, state: TransactionState },
    #[error(
        "{0} has a transaction that is not over; end it with `xoar tx commit` or `xoar tx abort`"
    )]
    StillOpen(String),
    #[error("the transaction of {guest} is aborted: {}", reasons.join("; "))]
    Aborted { guest: String, reasons: Vec<String> },
    #[error(
        "volume `{volume}` is in use by the transaction of {guest}; commit or abort that first"
    )]
    Held { volume: String, guest: String },
    #[error("volume `{volume}` is in use by {user}, and a transaction needs it to itself")]
    InUse { volume: String, user: String },
    #[error("{0} and {1} are not on one BlkBack, as all disks of a transaction must be")]
    TwoBackends(String, String),
    #[error(
        "volume `{0}` is a snapshot, which no commit could change; `xoar volume clone` copies it"
    )]
    Snapshot(String),
    #[error("a UEFI guest needs a disk to be a transaction")]
    UefiWithoutDisk,
    #[error("{MAX_OPEN} transactions are open; commit or abort one")]
    TooMany,
    #[error("the rule {0} names no file or folder on a filesystem that the Inspector reads")]
    NothingToGuard(String),
    #[error("the read: rules cannot be enforced: {0}")]
    CannotGuard(String),
    #[error("the Inspector of {vdev} {what}")]
    Inspector { vdev: String, what: &'static str },
    #[error(
        "the changes of {0} were not listed, or their list is gone; a Toolstack keeps the latest until it restarts"
    )]
    NoDiff(String),
    #[error("the recorder of the guest's traffic has not started")]
    NoRecorder,
    #[error("{0} has had no network in its transaction, so there is no capture")]
    NoCapture(String),
    #[error(transparent)]
    Host(#[from] xoar_guests::Error),
}

impl Fault for Error {
    fn kind(&self) -> ErrorKind {
        use Error::*;
        match self {
            NoSuchTransaction(_) | NoDiff(_) | NoCapture(_) => ErrorKind::NotFound,
            NotNow { .. } | StillOpen(_) | Aborted { .. } | Held { .. } | InUse { .. } => {
                ErrorKind::Conflict
            }
            TwoBackends(..) | Snapshot(_) | UefiWithoutDisk | NothingToGuard(_)
            | CannotGuard(_) => ErrorKind::Invalid,
            TooMany => ErrorKind::Exhausted,
            Inspector { .. } | NoRecorder => ErrorKind::Internal,
            Host(cause) => cause.kind(),
        }
    }

    fn line(&self) -> Option<u32> {
        if let Self::Host(cause) = self { cause.line() } else { None }
    }
}
