//! Why a request fails, where that is not about a guest's lifecycle. An error keeps its type until
//! `routes.rs` gives it to the API, and each cause has its message and its kind here.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use xen_abi::{DomId, Errno, sys};
use xoar_api::{ErrorKind, Fault, MAX_REVOCATIONS, MAX_STORED_BYTES, Rate, utc};

pub type Result<T> = std::result::Result<T, Error>;

pub const RENEW: &str = "the authority's holder renews it with `xoar credential renew`";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    // These are about a client's certificate.
    #[error("this certificate has been revoked; ask for a new one")]
    Revoked,
    #[error("this certificate is read-only")]
    ReadOnly,
    #[error("this certificate is an operator's, and that needs an administrator's")]
    NotForOperators,
    #[error("the volume {0} is the host's own, and needs an administrator's certificate")]
    HostsVolume(String),
    #[error("the volume {0} is a private application's, and needs an administrator's certificate")]
    ApplicationsVolume(String),
    #[error("{0} has a private application, and needs an administrator's certificate")]
    HasApplications(String),
    #[error("this certificate may send {} requests a second, or {} at once", .0.per_second, .0.burst)]
    OverRate(Rate),
    #[error(
        "this certificate expired at {}, and the host takes the time to be {}; {RENEW}",
        utc(*end_s), utc(*now_s)
    )]
    Expired { end_s: u64, now_s: u64 },
    #[error(
        "this certificate is from before {}, when the host had lost its list of revocations; \
         {RENEW}",
        utc(*.0)
    )]
    OlderThanList(u64),
    #[error(
        "the host cannot tell which certificates are revoked, so it lets in only `xoar` with the \
         authority's folder, which has ca.key: {0}"
    )]
    NoRevocations(Arc<Error>),
    #[error("the disk has not answered yet")]
    ListPending,
    #[error(
        "the disk has no list; any command with that folder starts one, or `xoar volume init` on \
         a blank disk"
    )]
    NoListOnDisk,
    #[error("this takes the authority's own key, which is ca.key")]
    NotTheAuthority,
    #[error("a key id is 64 hexadecimal digits in lower case")]
    BadKeyId,
    #[error("the authority's own key cannot be revoked; boot an image with a new authority")]
    RevokingAuthority,
    #[error("a certificate cannot revoke itself; rotate it")]
    RevokingItself,
    #[error(
        "{MAX_REVOCATIONS} keys are revoked; revoke it with the authority's folder, or boot an \
         image with a new authority"
    )]
    TooManyRevocations,

    // These are about the host as a whole.
    #[error("only the host's Toolstack may {0}")]
    NotTheHosts(&'static str),
    #[error("the clock takes the years 2000 to 2069")]
    ClockRange,
    #[error("{0} is held, and guests may need it to shut down; release it first")]
    HeldAtPowerOff(String),
    #[error("{0} is held, and this restart would roll it back too; release it first")]
    HeldAtRestart(String),
    #[error("the host is shutting down already")]
    ShuttingDownAlready,
    #[error("this host sends its records to {0}; ask there")]
    AuditIsShipped(SocketAddr),
    #[error("the audit spool's BlkBack does not answer; is it held?")]
    SpoolSilent,
    #[error(
        "audit records would be lost, because they have not reached the database at {database} \
         and {spool}; bring the database back, or add --force"
    )]
    AuditWouldBeLost { database: SocketAddr, spool: String },
    #[error(transparent)]
    Audit(audit_db::shipper::Error),
    #[error(transparent)]
    Update(#[from] crate::updates::error::Error),
    #[error(transparent)]
    Move(#[from] crate::moves::error::Error),
    #[error(transparent)]
    Transaction(#[from] xoar_transactions::Error),
    #[error("{0:?} is not a XenStore path")]
    BadStorePath(String),
    #[error("there is no node {0:?} that this Toolstack may read")]
    NoSuchNode(String),
    #[error(transparent)]
    NodeDenied(xenstore_client::Error),
    #[error("over {0} bytes; name a subtree")]
    DumpTooLarge(usize),
    #[error("cannot write the metrics: {0}")]
    Metrics(#[from] prometheus::Error),
    #[error("this host has serial_admin = 0")]
    SerialLineOff,
    #[error("{0}")]
    BadCommand(&'static str),

    // These are about service VMs.
    #[error("there is no service VM `{name}`; there are: {known}")]
    NoSuchService { name: String, known: String },
    #[error("only the host's Toolstack, or one that has {0} to itself, may do that to it")]
    NotItsManager(String),
    #[error("{0} has no snapshot; give it a restart_policy")]
    NoRestartPolicy(String),
    #[error("{0} has not taken its snapshot yet; try again")]
    NoSnapshotYet(String),
    #[error("{0} is held; `xoar service release {0}` lets it go on")]
    Held(String),
    #[error("{0} is being restarted or upgraded; try again")]
    Restarting(String),
    #[error(
        "this Toolstack's API needs {0}, so nothing could release it; hold it from the serial \
         line, or from a Toolstack on another NetBack"
    )]
    NeededByApi(String),
    #[error("the serial line needs {0}, so it could not release it")]
    NeededBySerialLine(String),
    #[error("{0} has not come back; see `xoar service logs {0}`")]
    NotBack(String),
    #[error("the log of {0} is a guest's console; only an administrator's certificate reads that")]
    LogIsConsole(String),
    #[error("only a NetBack or BlkBack can be upgraded in place; for {0}, boot a new host image")]
    NotUpgradable(String),
    #[error("a version has at most {} bytes", sys::XOAR_TAG_SIZE - 1)]
    VersionTooLong,
    #[error("a driver VM's kernel and ramdisk have at most {0} MiB")]
    UpgradeTooLarge(u64),
    #[error("the new image crashed or did not come up; see `xoar service logs {0}`")]
    UpgradeFailed(String),
    #[error("domain {0} has not opened its channel")]
    ChannelClosed(DomId),
    #[error(transparent)]
    Bridge(#[from] crate::network::error::BridgeError),

    // These are about kernels and the Builder.
    #[error("`{name}` {cause}")]
    NotAKernel { name: String, cause: kernel_unpack::Error },
    #[error("`{0}` is cut short; import it again")]
    KernelCutShort(String),
    #[error("cannot unpack `{name}`: {cause}")]
    KernelDamaged { name: String, cause: io::Error },
    #[error("`{name}` unpacks to more than its limit of {limit} bytes")]
    KernelOverLimit { name: String, limit: u64 },
    #[error("`{name}` unpacks to more than {limit} bytes")]
    KernelTooLarge { name: String, limit: u64 },
    #[error("the Builder asks for too much")]
    BuilderAsksTooMuch,
    #[error("{0}")]
    Builder(builder_protocol::ClientError<Box<Error>>),

    // These are about consoles and screens.
    #[error("this host has no Console; add one to its folder")]
    NoConsole,
    #[error(
        "the Console has no room for another VM; stop a guest, or raise `memory` in the host's \
         console.cfg and boot a new image"
    )]
    ConsoleFull,
    #[error("that run of `{0}` has ended")]
    RunEnded(String),
    #[error("{0} does not read its console")]
    ConsoleUnread(String),
    #[error("{0}")]
    Console(console_protocol::Error<Box<Error>>),
    #[error("the guest offers no screen; set vnc = 1")]
    NoVnc,
    #[error("the guest's QemuVM has corrupted the rings of its screen")]
    ScreenCorrupt,
    #[error("the offset is not where the last read ended")]
    BadScreenOffset,
    #[error("the guest has ended, or another viewer has its screen")]
    ViewerGone,
    #[error("the QemuVM of {0} does not answer")]
    ScreenSilent(String),
    #[error("the QemuVM of {0} takes no input")]
    ScreenUnread(String),

    // These are about volumes and stored guests.
    #[error("there is no volume `{names}` on {backends}; add it with `xoar volume import`")]
    NoSuchVolume { names: String, backends: String },
    #[error("{backends} each hold a volume `{name}`; name a backend")]
    AmbiguousVolume { name: String, backends: String },
    #[error(
        "volume `{name}` {} by the stored guest {}; forget that guest, or delete the volume with \
         --force",
        if *is_attached { "is in use, and is needed" } else { "is needed" },
        guests.join(" and the stored guest ")
    )]
    VolumeNeeded { name: String, is_attached: bool, guests: Vec<String> },
    #[error(
        "`{path}` leads to volume `{name}`, which {owner}; {cure}, or write `{name}` in place of \
         the path if they are the same disk"
    )]
    PathTaken { path: String, name: String, owner: String, cure: String },
    #[error(
        "volume `{0}` has been a private application's file or program, or is a copy of one, so no \
         guest may read it; if it holds no secret, export it and import it again"
    )]
    VolumePrivate(String),
    #[error(transparent)]
    BadUpload(io::Error),
    #[error("ask for extents or for a volume stream, not for both")]
    TwoFormats,
    #[error("extents and volume streams end in their own checksum; leave out sha256")]
    ChecksumWithExtents,
    #[error("the guest {guest} is running with volume `{name}`; stop it first")]
    VolumeRunning { name: String, guest: String },
    #[error("volume `{0}` is no snapshot; `xoar volume snapshot` makes one")]
    NotASnapshot(String),
    #[error("`{0}` is the Toolstack's own, and keeps all of its room; it can be exported")]
    OwnVolume(String),
    #[error("`{base}` is larger than `{name}`, so no difference leads there; export it whole")]
    LargerBase { name: String, base: String },
    #[error(
        "this is a difference, and there is no volume `{0}` to apply it to; first import or clone \
         the snapshot that it was exported since"
    )]
    NoBase(String),
    #[error(
        "volume `{0}` is not this difference's base, and is left as it is; it must have the content \
         of the snapshot that the difference was exported since"
    )]
    WrongBase(String),
    #[error("volume `{0}` was changed while the difference arrived, and is left as it is")]
    ChangedMeanwhile(String),
    #[error(
        "no room is left on {backend}, where this Toolstack may use {} MiB; delete a volume or a \
         snapshot, or add a disk",
        space.used.saturating_add(space.available) >> 20
    )]
    ShareFull { backend: String, space: volumes::protocol::Space },
    #[error("no job {0:?} is running; `xoar volume jobs` lists them")]
    NoSuchJob(String),
    #[error("the job was cancelled")]
    Cancelled,
    #[error("a guest `{0}` is running; stop it and give --replace, or make a copy with --name")]
    RecoverRunning(String),
    #[error("a guest `{0}` is stored; overwrite it with --replace, or make a copy with --name")]
    RecoverStored(String),
    #[error("volume `{0}` exists; overwrite it with --replace, or make a copy with --name")]
    RecoverVolume(String),
    #[error("volume `{name}` exists, and the stored guest {user} needs it; give another --name")]
    RecoverOthersVolume { name: String, user: String },
    #[error("its stream is not the whole volume that the backup describes")]
    NotAsDescribed,
    #[error("the content's SHA-256 is {found}, not {stated}; import it again")]
    WrongChecksum { found: String, stated: String },
    #[error("there is no stored guest `{0}`; `xoar define` stores one")]
    NotStored(String),
    #[error("a stored guest is called `{0}`; forget it first")]
    StoredNameTaken(String),
    #[error("stored guests may take {} KiB; forget some", MAX_STORED_BYTES >> 10)]
    StateFull,
    #[error("volume {0} holds other data; delete it")]
    StateForeign(&'static str),
    #[error("it has format {found} and this Toolstack reads {known}; boot a newer image")]
    StateNewer { found: u32, known: u32 },
    #[error(
        "it is damaged, or holds other data; delete it and import a copy of {0}, or else store \
         the guests and revoke the keys again"
    )]
    StateDamaged(&'static str),
    #[error(transparent)]
    Volume(#[from] volumes::Error),

    // These come from below, and may happen anywhere.
    #[error(transparent)]
    Guests(#[from] xoar_guests::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Linux has refused something, such as mapping a page or setting an address.
    #[error("{0:#}")]
    System(#[from] anyhow::Error),
    /// The failure is also remembered, to explain later refusals.
    #[error(transparent)]
    Shared(Arc<Error>),
    #[error("{subject}: {cause}")]
    About { subject: String, cause: Box<Error> },
}

impl Error {
    /// Says what the failure was about.
    pub fn about(self, subject: impl Display) -> Self {
        Self::About { subject: subject.to_string(), cause: self.into() }
    }
}

impl Fault for Error {
    fn kind(&self) -> ErrorKind {
        use Error::*;
        match self {
            BadKeyId
            | ClockRange
            | BadStorePath(_)
            | BadCommand(_)
            | VersionTooLong
            | NotAKernel { .. }
            | KernelCutShort(_)
            | KernelDamaged { .. }
            | KernelOverLimit { .. }
            | BadScreenOffset
            | BadUpload(_)
            | TwoFormats
            | NotASnapshot(_)
            | LargerBase { .. }
            | NotAsDescribed
            | ChecksumWithExtents
            | WrongChecksum { .. } => ErrorKind::Invalid,
            NotUpgradable(_) | NoConsole | NoVnc | StateNewer { .. } => ErrorKind::Unsupported,
            Revoked
            | ReadOnly
            | NotForOperators
            | HostsVolume(_)
            | NotTheAuthority
            | NotTheHosts(_)
            | NodeDenied(_)
            | SerialLineOff
            | NotItsManager(_)
            | LogIsConsole(_)
            | ApplicationsVolume(_)
            | HasApplications(_) => ErrorKind::Forbidden,
            Expired { .. } | OlderThanList(_) => ErrorKind::Expired,
            NoListOnDisk
            | NoSuchNode(_)
            | NoSuchService { .. }
            | RunEnded(_)
            | ViewerGone
            | Console(console_protocol::Error::Unknown)
            | NoSuchVolume { .. }
            | NoBase(_)
            | NoSuchJob(_)
            | NotStored(_) => ErrorKind::NotFound,
            RevokingAuthority
            | RevokingItself
            | HeldAtPowerOff(_)
            | HeldAtRestart(_)
            | ShuttingDownAlready
            | AuditIsShipped(_)
            | AuditWouldBeLost { .. }
            | NoRestartPolicy(_)
            | NoSnapshotYet(_)
            | Held(_)
            | Restarting(_)
            | NeededByApi(_)
            | NeededBySerialLine(_)
            | AmbiguousVolume { .. }
            | VolumeNeeded { .. }
            | PathTaken { .. }
            | VolumePrivate(_)
            | VolumeRunning { .. }
            | OwnVolume(_)
            | WrongBase(_)
            | ChangedMeanwhile(_)
            | Cancelled
            | RecoverRunning(_)
            | RecoverStored(_)
            | RecoverVolume(_)
            | RecoverOthersVolume { .. }
            | StoredNameTaken(_)
            | StateForeign(_) => ErrorKind::Conflict,
            TooManyRevocations | ConsoleFull | StateFull | ShareFull { .. } => ErrorKind::Exhausted,
            DumpTooLarge(_) | UpgradeTooLarge(_) | KernelTooLarge { .. } => ErrorKind::TooLarge,
            OverRate(_) => ErrorKind::TooMany,
            NoRevocations(_) => ErrorKind::Unavailable,
            ListPending
            | SpoolSilent
            | NotBack(_)
            | UpgradeFailed(_)
            | ChannelClosed(_)
            | ConsoleUnread(_)
            | Console(console_protocol::Error::Silent)
            | ScreenSilent(_)
            | ScreenUnread(_) => ErrorKind::Timeout,
            Audit(_) | Metrics(_) | BuilderAsksTooMuch | Console(_) | ScreenCorrupt
            | StateDamaged(_) | Io(_) | System(_) => ErrorKind::Internal,
            Bridge(error) => error.kind(),
            Builder(error) => builder_kind(error),
            Update(error) => error.kind(),
            Move(error) => error.kind(),
            Transaction(error) => error.kind(),
            Volume(error) => volume_kind(error),
            Guests(error) => error.kind(),
            Shared(error) => error.kind(),
            About { cause, .. } => cause.kind(),
        }
    }

    fn line(&self) -> Option<u32> {
        match self {
            Self::Guests(error) => error.line(),
            Self::Transaction(error) => error.line(),
            Self::About { cause, .. } => cause.line(),
            _ => None,
        }
    }
}

/// Whether the Builder has refused the kernel's file itself.
pub fn is_about_kernel(refusal: builder_protocol::Error) -> bool {
    use builder_protocol::Error::*;
    matches!(
        refusal,
        NotElf | NotX86 | Truncated | BadSegment(_) | TooManySegments | NotPvh | BadEntry
    )
}

fn builder_kind(error: &builder_protocol::ClientError<Box<Error>>) -> ErrorKind {
    use builder_protocol::ClientError::{Refused, Silent};
    use builder_protocol::Error::*;
    match error {
        Refused(refusal) if is_about_kernel(*refusal) => ErrorKind::Invalid,
        Refused(
            TooLittleMemory(_) | TooMuchMemory | ModuleTooLarge | Vcpus | CommandLine | Name,
        ) => ErrorKind::Invalid,
        Refused(HostMemory(_) | OverLimit | AuditFull) => ErrorKind::Exhausted,
        Refused(NameTaken) => ErrorKind::Conflict,
        Refused(Stalled) | Silent => ErrorKind::Timeout,
        _ => ErrorKind::Internal,
    }
}

fn volume_kind(error: &volumes::Error) -> ErrorKind {
    use volumes::Error::*;
    match error {
        BadName(_) | Empty | WouldShrink { .. } => ErrorKind::Invalid,
        NotFound(_) | NoSuchDisk => ErrorKind::NotFound,
        Exists(_) | InUse(_) | Incomplete(_) | Blank | Foreign => ErrorKind::Conflict,
        TwoTables | WhichDisk | OtherDisk => ErrorKind::Conflict,
        NoSpace { .. } | TooMany | TooSmall(_) => ErrorKind::Exhausted,
        Twice(_) | TooLarge | TooManyTogether => ErrorKind::Invalid,
        ReadOnly(_) | Plain(_) | MissingDisk(_) | Cancelled => ErrorKind::Conflict,
        Full { .. } | TooManyDisks(_) => ErrorKind::Exhausted,
        NotManager => ErrorKind::Forbidden,
        Timeout(_) => ErrorKind::Timeout,
        _ => ErrorKind::Internal,
    }
}

/// The lifecycle has the messages and kinds for these, so the whole Toolstack uses the same.
macro_rules! as_in_the_lifecycle {
    ($($cause:ty),+) => {$(
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Self {
                Self::Guests(cause.into())
            }
        }
    )+};
}

as_in_the_lifecycle!(Errno, xenstore_client::Error, xoar_config::Diagnostic, xoar_config::Refusal);

impl From<console_protocol::Error<Box<Error>>> for Error {
    fn from(error: console_protocol::Error<Box<Error>>) -> Self {
        Self::Console(error)
    }
}

/// This is how a part's failure passes through the lifecycle library.
impl From<Error> for xoar_guests::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Guests(error) => error,
            other => Self::Host(Box::new(other)),
        }
    }
}
