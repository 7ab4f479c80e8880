//! Why a request about the host's images fails.

use xoar_api::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no boot medium has started this host, so none could start an update; boot what \
         `xoar image` makes"
    )]
    NoMedium,
    #[error("another update is being sent")]
    Busy,
    #[error(transparent)]
    Update(#[from] host_update::Error),
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        use host_update::Error::*;
        match self {
            Self::NoMedium | Self::Update(Newer(_)) => ErrorKind::Unsupported,
            Self::Update(NotAnUpdate | OtherKey | Altered | CutShort | OtherHost { .. }) => {
                ErrorKind::Invalid
            }
            Self::Busy
            | Self::Update(
                NotNewer { .. }
                | CannotRead { .. }
                | Converts(_)
                | OnTrial(_)
                | NotOnTrial(_)
                | ForeignVolume,
            ) => ErrorKind::Conflict,
            Self::Update(TooLarge(_)) => ErrorKind::TooLarge,
            Self::Update(NoSuchUpdate(_)) => ErrorKind::NotFound,
            Self::Update(BadKey | Io(_)) => ErrorKind::Internal,
        }
    }
}

impl From<host_update::Error> for crate::error::Error {
    fn from(error: host_update::Error) -> Self {
        Self::Update(error.into())
    }
}
