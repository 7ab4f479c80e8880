//! Why an update cannot be made, taken, confirmed or given up.

use std::io;

use crate::volume::SLOT_BYTES;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is no RSA key of 2048 to 4096 bits")]
    BadKey,
    #[error("the update takes {} MiB, and a host has room for {} MiB", .0.div_ceil(1 << 20), SLOT_BYTES >> 20)]
    TooLarge(u64),
    #[error("this is no update; `xoar host update` makes one from a host's folder")]
    NotAnUpdate,
    #[error(
        "the update is not signed with the key that this host's boot medium trusts; make it with \
         the credentials that made the medium"
    )]
    OtherKey,
    #[error("the update has been changed or damaged since it was signed; make it again")]
    Altered,
    #[error("the update is cut short; send it again")]
    CutShort,
    #[error("the update has format {0}, which this host cannot read; boot a newer medium")]
    Newer(u32),
    #[error("the update is for the host {update}, and this is {host}")]
    OtherHost { update: String, host: String },
    #[error(
        "image {update} is no newer than {running}, which runs; make the update again, on a \
         machine whose clock is right"
    )]
    NotNewer { update: String, running: String },
    #[error("image {image} could not read this host's disk, which may have {format}")]
    CannotRead { image: String, format: String },
    #[error(
        "the update stores {0}, which no earlier image can read, so a fallback may find the disk \
         unusable; back the guests up, and add --convert"
    )]
    Converts(String),
    #[error("image {0} is on trial; `xoar host confirm` or `xoar host revert` ends that")]
    OnTrial(String),
    #[error("image {0} is not on trial")]
    NotOnTrial(String),
    #[error("no update called {0} waits or is kept; `xoar host images` lists them")]
    NoSuchUpdate(String),
    #[error("it holds other data; delete it")]
    ForeignVolume,
    #[error(transparent)]
    Io(#[from] io::Error),
}
