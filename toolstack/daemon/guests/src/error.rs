//! Why an operation on a guest fails. Each cause has its message and its kind in the API.

use std::fmt::Display;
use std::time::Duration;

use xen_abi::sys::XOAR_MAX_LINKS;
use xen_abi::{Class, DomId, Errno};
use xoar_api::{ErrorKind, Fault};
use xoar_config::{Diagnostic, MAX_DEVICES, Refusal};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    // The request is at fault.
    #[error("{}; {}", .0.message, .0.help)]
    Config(#[from] Diagnostic),
    #[error(transparent)]
    Unsupported(#[from] Refusal),
    #[error(transparent)]
    BadArgument(Refusal),
    #[error("{}", builder_protocol::Error::TooLittleMemory(*.needed_mib))]
    TooLittleMemory { needed_mib: u32 },
    #[error("this host runs no HVM guests; add a file with class = \"qemu\" to its folder")]
    NoHvm,
    #[error("only an HVM guest has a screen; use `xoar console`")]
    NoScreen,
    #[error(
        "{guest}'s page tables are too large for {asked_mib} MiB; give it more, or create it anew"
    )]
    CannotShrink { guest: String, asked_mib: u32 },
    #[error("guests run on none of the CPUs {0}; `xoar vcpu-list` and `xoar info` show the host's")]
    NoSuchCpu(String),
    #[error(
        "{0} is no HVM guest, so it has no CD drive; use `xoar block-attach` and `block-detach`"
    )]
    NoCdDrives(String),
    #[error(
        "volume `{0}` is no store of UEFI variables, which has {kib} KiB; name another in `nvram`",
        kib = vm_settings::qemu::NVRAM_BYTES >> 10
    )]
    NotNvram(String),
    #[error(
        "with volume `{0}` its private files have more than {kib} KiB; leave large files to the guest",
        kib = private_protocol::MAX_FILE_BYTES >> 10
    )]
    PrivateFilesTooLarge(String),

    // The request names something that does not exist.
    #[error("there is no guest `{0}`; `xoar list` shows those that exist")]
    NoSuchGuest(String),
    #[error("no earlier run of `{0}` is known")]
    NoPreviousRun(String),
    #[error("the guest has no serial port; use the type pv")]
    NoSerialPort,
    #[error("{guest} has no {device}")]
    NoSuchDevice { guest: String, device: String },
    #[error("{0} has no manifest; add manifest=NAME to each of its vifs")]
    NoManifest(String),
    #[error("there is no bridge `{bridge}`; there are: {known}")]
    NoSuchBridge { bridge: String, known: String },
    #[error("no {class} called `{name}` is delegated to {toolstack}, which has: {known}")]
    NoSuchBackend { class: Class, name: String, toolstack: String, known: String },
    #[error("no {class} is delegated to {toolstack}; add allow_delegation(\"{toolstack}\") to one")]
    NoBackends { class: Class, toolstack: String },
    #[error("the move is over; its guest has ended, or it has been cancelled")]
    MoveOver,
    #[error("the guest has ended")]
    GuestEnded,

    // Something is in use, or in the wrong state.
    #[error("the host is shutting down")]
    HostShuttingDown,
    #[error("a guest called `{0}` exists; choose another name")]
    NameTaken(String),
    #[error("{0} is being saved or migrated; see `xoar move list`")]
    Moving(String),
    #[error("{0} is a spare, which stays as it is until `xoar take` hands it out")]
    IsSpare(String),
    #[error("{0} has a disk that goes when it ends; take a snapshot of that volume instead")]
    HasScratch(String),
    #[error(
        "{0} has been given to another host, which may run it; finish that with `xoar migrate`, or \
         see `xoar move --help`"
    )]
    GivenAway(String),
    #[error(
        "{0} has yet to give memory back, so no host would have room for it; wait, or use mem-set"
    )]
    StillShrinking(String),
    #[error("{0} is in a transaction, so it keeps its name, its devices and its host")]
    InTransaction(String),
    #[error("{0} has transaction = 1, so only `xoar create` and `xoar start` can start it")]
    OutsideTransaction(String),
    #[error("the move is not at that step")]
    OutOfStep,
    #[error("{0} has shut down")]
    ShutDown(String),
    #[error("{0} is paused; unpause it, or destroy it")]
    Paused(String),
    #[error("{0} is paused, so it cannot connect a device; unpause it, or use --no-wait")]
    PausedAtAttach(String),
    #[error("the guest is paused, so it cannot sync")]
    PausedAtSync,
    #[error(
        "{0} has no PV drivers that could hear this; reboot it from inside, or shut it down and \
         start it"
    )]
    NoPvDrivers(String),
    #[error("volume `{volume}` is in use by {guest}; only read-only disks can share one")]
    VolumeInUse { volume: String, guest: String },
    #[error("volume `{volume}` is a private file of {guest}, which no guest may read")]
    VolumeIsPrivate { volume: String, guest: String },
    #[error("volume `{volume}` is a disk of {guest}, so it cannot be a private application's")]
    VolumeIsDisk { volume: String, guest: String },
    #[error("{guest} has a {device} already")]
    DeviceExists { guest: String, device: String },
    #[error("{device} is part of the emulated PC; take it out of the config and restart {guest}")]
    DeviceEmulated { guest: String, device: String },
    #[error("{0} is the seed for cloud-init, which the guest needs at each boot")]
    SeedStays(String),
    #[error(
        "{device} stays attached: {cause}; --force takes it, and loses what {guest} has not \
         written out"
    )]
    StaysAttached { guest: String, device: String, cause: Box<Error> },
    #[error("its backend refuses it: {0}")]
    BackendRefuses(String),
    #[error(
        "{device} has no backend: {obstacles}; it needs {needed} that serves {group} or no guest"
    )]
    Constraint { device: String, obstacles: String, needed: String, group: String },
    #[error(
        "{guest} started with a maxmem of {seen_mib} MiB, and cannot grow beyond that; raise it \
         with mem-max, and reboot the guest"
    )]
    CannotGrow { guest: String, seen_mib: u32 },

    // Something has run out.
    #[error("{toolstack} has reached its limit of {limit} guests; stop one, or raise max_guests")]
    GuestLimit { toolstack: String, limit: u32 },
    #[error(
        "{guest} asks for {asked_mib} MiB, and {toolstack}'s guests have {used_mib} of its limit \
         of {limit_mib} MiB; stop one, or raise max_guest_memory"
    )]
    MemoryLimit { guest: String, toolstack: String, asked_mib: u64, used_mib: u64, limit_mib: u64 },
    #[error(
        "not enough memory: {guest} asks for {asked_mib} MiB and Xen needs {overhead_mib} more \
         for it, but {free_mib} MiB are free; service VMs hold {service_mib} MiB"
    )]
    HostMemory { guest: String, asked_mib: u64, overhead_mib: u64, free_mib: u64, service_mib: u64 },
    #[error(
        "{guest} cannot have {asked_mib} MiB within {toolstack}'s limit of {limit_mib} MiB, toward \
         which each guest counts as `xoar list` shows; shrink another, or raise max_guest_memory"
    )]
    GrowthLimit { guest: String, asked_mib: u32, toolstack: String, limit_mib: u64 },
    #[error("not enough memory: the host has too little free for {guest} to have {asked_mib} MiB")]
    NoMemoryToGrow { guest: String, asked_mib: u32 },
    #[error(
        "XenStore-State has no memory for another guest; stop one, or raise `memory` in the \
         host's xenstore-state.cfg by 1 MiB for every 10 more guests and boot a new image"
    )]
    StoreFull,
    #[error(
        "this Toolstack's quota in XenStore has no room for the guest's record; stop a guest, or \
         use another Toolstack"
    )]
    RecordsFull,
    #[error("too many migrations are unfinished here; see `xoar move list`")]
    LedgerFull,
    #[error("a guest has at most {MAX_DEVICES} of each device")]
    TooManyDevices,
    #[error(
        "a guest uses at most {XOAR_MAX_LINKS} service VMs, with XenStore and the Console; put \
         its devices on fewer backends"
    )]
    TooManyLinks,

    // Another domain has not done its part in time.
    #[error("{0} has not come up; see `xoar service logs {0}`")]
    BackendSilent(String),
    #[error(
        "{0} must be rolled back before it changes group, and was not; see `xoar service status`"
    )]
    NotRegrouped(String),
    #[error(
        "it did not {verb} in {} s: its frontend is {frontend} and its backend is {backend}",
        patience.as_secs_f64()
    )]
    Stuck { verb: &'static str, patience: Duration, frontend: &'static str, backend: &'static str },
    #[error("the guest does not answer a request to sync")]
    SyncUnanswered,
    #[error(
        "{0} does not answer for the guest's rules, so older ones may be in force; see `xoar service status`"
    )]
    RulesUnanswered(&'static str),
    #[error("{0} does not suspend; that takes a kernel with Xen's PV drivers, which has booted")]
    NoSuspend(String),
    #[error("the guest keeps using it; unmount it there")]
    DiskBusy,
    #[error("domain {0} still maps the guest; restart it")]
    StillMapped(DomId),
    #[error(
        "domain {0} has stopped, but a service VM still maps its memory; see whether one is held \
         in `xoar list --services`"
    )]
    Zombie(DomId),

    // The host is at fault.
    #[error("the guest's QemuVM {what}, and said: {said}")]
    Qemu { what: &'static str, said: String },
    #[error("the guests' records have format {found}, not {known}")]
    RecordFormat { found: u32, known: u32 },
    #[error("{path} is damaged: {cause}")]
    RecordDamaged { path: String, cause: serde_json::Error },
    #[error("no randomness")]
    NoRandomness,
    #[error("the seed is damaged: {0}")]
    Seed(std::io::Error),
    #[error(transparent)]
    Store(#[from] xenstore_client::Error),

    // These take their kind from what they hold.
    #[error("{}", explain(*.0))]
    Xen(#[from] Errno),
    /// An implementation of one of the traits in [`crate::host`] has failed.
    #[error("{0}")]
    Host(Box<dyn Fault>),
    #[error("{subject}: {cause}")]
    About { subject: String, cause: Box<Error> },
}

impl Error {
    /// Says what the failure was about, such as one of several devices.
    pub fn about(self, subject: impl Display) -> Self {
        Self::About { subject: subject.to_string(), cause: self.into() }
    }
}

fn explain(errno: Errno) -> String {
    match errno {
        Errno::EPERM | Errno::EACCES => format!("Xen does not allow this Toolstack that: {errno}"),
        Errno::ESRCH => "the domain is gone, or is not this Toolstack's".into(),
        Errno::ENOBUFS => "this Toolstack's share of the audit ring is full, so Xen makes no new \
            dependency for it; wait until its records are shipped, or bring the audit database back"
            .into(),
        _ => format!("Xen refused: {errno}"),
    }
}

impl Fault for Error {
    fn kind(&self) -> ErrorKind {
        use Error::*;
        match self {
            Config(_)
            | BadArgument(_)
            | TooLittleMemory { .. }
            | NotNvram(_)
            | PrivateFilesTooLarge(_) => ErrorKind::Invalid,
            CannotShrink { .. } | NoSuchCpu(_) => ErrorKind::Invalid,
            Unsupported(_) | NoHvm | NoScreen | NoCdDrives(_) => ErrorKind::Unsupported,
            Xen(Errno::EPERM | Errno::EACCES) => ErrorKind::Forbidden,
            NoSuchGuest(_)
            | NoPreviousRun(_)
            | NoSerialPort
            | NoSuchDevice { .. }
            | NoManifest(_)
            | NoSuchBridge { .. }
            | NoSuchBackend { .. }
            | NoBackends { .. }
            | GuestEnded
            | MoveOver
            | Xen(Errno::ESRCH) => ErrorKind::NotFound,
            HostShuttingDown
            | NameTaken(_)
            | Moving(_)
            | IsSpare(_)
            | HasScratch(_)
            | GivenAway(_)
            | InTransaction(_)
            | OutsideTransaction(_)
            | OutOfStep
            | StillShrinking(_)
            | ShutDown(_)
            | Paused(_)
            | PausedAtAttach(_)
            | PausedAtSync
            | NoPvDrivers(_)
            | VolumeInUse { .. }
            | VolumeIsPrivate { .. }
            | VolumeIsDisk { .. }
            | DeviceExists { .. }
            | DeviceEmulated { .. }
            | SeedStays(_)
            | StaysAttached { .. }
            | CannotGrow { .. }
            | BackendRefuses(_) => ErrorKind::Conflict,
            Constraint { .. } => ErrorKind::Constraint,
            GuestLimit { .. }
            | MemoryLimit { .. }
            | HostMemory { .. }
            | GrowthLimit { .. }
            | NoMemoryToGrow { .. }
            | StoreFull
            | RecordsFull
            | LedgerFull
            | TooManyDevices
            | TooManyLinks
            | Xen(Errno::ENOBUFS) => ErrorKind::Exhausted,
            BackendSilent(_)
            | NotRegrouped(_)
            | Stuck { .. }
            | SyncUnanswered
            | RulesUnanswered(_)
            | NoSuspend(_)
            | DiskBusy
            | StillMapped(_)
            | Zombie(_) => ErrorKind::Timeout,
            Qemu { .. }
            | RecordFormat { .. }
            | RecordDamaged { .. }
            | NoRandomness
            | Seed(_)
            | Store(_)
            | Xen(_) => ErrorKind::Internal,
            Host(cause) => cause.kind(),
            About { cause, .. } => cause.kind(),
        }
    }

    fn line(&self) -> Option<u32> {
        match self {
            Self::Config(diagnostic) => diagnostic.line()?.try_into().ok(),
            Self::Host(cause) => cause.line(),
            Self::About { cause, .. } => cause.line(),
            _ => None,
        }
    }
}
