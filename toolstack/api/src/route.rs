//! The routes under `/v1`, both ways between a [`Route`] and a request line.

use crate::*;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};

/// Each variant's comment reads *request body* → *response body*, in JSON unless it says bytes.
/// Success is always status 200, and `()` is `null`. The first `String` is a guest's or service
/// VM's name or domain id, or a volume's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// → [`HostInfo`]
    Host,
    /// → [`Dmesg`]
    Dmesg,
    /// [`Power`] → `()`
    Power,
    /// → [`Graph`]
    Graph,
    /// → `Vec<`[`StoreNode`]`>`
    Store(StoreQuery),
    /// → [`StoreCounters`]
    StoreCounters,

    /// → `Vec<`[`Guest`]`>`
    Guests,
    /// [`CreateGuest`] → [`Created`]
    CreateGuest,
    /// → [`Guest`]
    Guest(String),
    /// → `()`, once the domain and its XenStore nodes are gone
    DestroyGuest(String),
    /// → `()`
    GuestAction(String, GuestAction),
    /// → `Option<`[`Exit`]`>`, `null` if it still runs. Also finds a guest that ended lately.
    WaitGuest(String, WaitQuery),
    /// → [`ConsoleChunk`]. Also finds a guest that ended lately.
    ReadConsole(String, ConsoleQuery),
    /// bytes → `()`
    WriteConsole(String, InputQuery),
    /// → [`Viewer`]
    OpenScreen(String),
    /// → [`ScreenChunk`]
    ReadScreen(String, ScreenQuery),
    /// bytes → `()`
    WriteScreen(String, Viewer),
    /// → `Vec<`[`Disk`]`>`
    Disks(String),
    /// [`Attach`] → [`Disk`]
    AttachDisk(String),
    /// By vdev or device number. → `()`
    DetachDisk(String, String),
    /// → `Vec<`[`Vif`]`>`
    Vifs(String),
    /// [`Attach`] → [`Vif`]
    AttachVif(String),
    /// By device number or MAC. → `()`
    DetachVif(String, String),

    /// → `Vec<`[`Volume`]`>`
    Volumes,
    /// [`CreateVolume`] → [`Volume`]
    CreateVolume,
    /// bytes, with a `Content-Length` → [`Volume`]
    ImportVolume(String, ImportQuery),
    /// → bytes
    ExportVolume(String, VolumeQuery),
    /// [`CloneVolume`] → [`Volume`]
    CloneVolume(String, VolumeQuery),
    /// [`ResizeVolume`] → [`Volume`]
    ResizeVolume(String, VolumeQuery),
    /// → `()`
    DeleteVolume(String, VolumeQuery),
    /// [`InitDisk`] → `()`
    InitDisk,

    /// → `Vec<`[`Service`]`>`
    Services,
    /// → [`Service`]
    Service(String),
    /// → [`Service`]
    ServiceAction(String, ServiceAction),
    /// [`Upgrade`] → [`Service`]
    UpgradeService(String),
    /// → [`ServiceLogs`]
    ServiceLogs(String),
    /// → `Vec<`[`Privileges`]`>`
    Privileges,
}

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

impl Route {
    /// The method, and the path with its query.
    pub fn request_line(&self) -> (&'static str, String) {
        let (method, segments): (_, &[&str]) = match self {
            Self::Host => ("GET", &["host"]),
            Self::Dmesg => ("GET", &["host", "dmesg"]),
            Self::Power => ("POST", &["host", "power"]),
            Self::Graph => ("GET", &["graph"]),
            Self::Store(_) => ("GET", &["store"]),
            Self::StoreCounters => ("GET", &["store", "counters"]),
            Self::Guests => ("GET", &["guests"]),
            Self::CreateGuest => ("POST", &["guests"]),
            Self::Guest(guest) => ("GET", &["guests", guest]),
            Self::DestroyGuest(guest) => ("DELETE", &["guests", guest]),
            Self::GuestAction(guest, action) => ("POST", &["guests", guest, action.word()]),
            Self::WaitGuest(guest, _) => ("GET", &["guests", guest, "exit"]),
            Self::ReadConsole(guest, _) => ("GET", &["guests", guest, "console"]),
            Self::WriteConsole(guest, _) => ("POST", &["guests", guest, "console"]),
            Self::OpenScreen(guest) => ("POST", &["guests", guest, "screen"]),
            Self::ReadScreen(guest, _) => ("GET", &["guests", guest, "screen"]),
            Self::WriteScreen(guest, _) => ("PUT", &["guests", guest, "screen"]),
            Self::Disks(guest) => ("GET", &["guests", guest, "disks"]),
            Self::AttachDisk(guest) => ("POST", &["guests", guest, "disks"]),
            Self::DetachDisk(guest, disk) => ("DELETE", &["guests", guest, "disks", disk]),
            Self::Vifs(guest) => ("GET", &["guests", guest, "vifs"]),
            Self::AttachVif(guest) => ("POST", &["guests", guest, "vifs"]),
            Self::DetachVif(guest, vif) => ("DELETE", &["guests", guest, "vifs", vif]),
            Self::Volumes => ("GET", &["volumes"]),
            Self::CreateVolume => ("POST", &["volumes"]),
            Self::ImportVolume(volume, _) => ("PUT", &["volumes", volume, "content"]),
            Self::ExportVolume(volume, _) => ("GET", &["volumes", volume, "content"]),
            Self::CloneVolume(volume, _) => ("POST", &["volumes", volume, "clone"]),
            Self::ResizeVolume(volume, _) => ("POST", &["volumes", volume, "resize"]),
            Self::DeleteVolume(volume, _) => ("DELETE", &["volumes", volume]),
            Self::InitDisk => ("POST", &["disk", "init"]),
            Self::Services => ("GET", &["services"]),
            Self::Service(service) => ("GET", &["services", service]),
            Self::ServiceAction(service, action) => ("POST", &["services", service, action.word()]),
            Self::UpgradeService(service) => ("POST", &["services", service, "upgrade"]),
            Self::ServiceLogs(service) => ("GET", &["services", service, "logs"]),
            Self::Privileges => ("GET", &["privileges"]),
        };
        let mut target = String::from("/v1");
        for segment in segments {
            target.push('/');
            target.extend(utf8_percent_encode(segment, ESCAPED));
        }
        if let Some(query) = self.query().filter(|query| !query.is_empty()) {
            target = format!("{target}?{query}");
        }
        (method, target)
    }

    fn query(&self) -> Option<String> {
        fn encode(query: impl Serialize) -> Option<String> {
            serde_urlencoded::to_string(query).ok()
        }
        match self {
            Self::Store(query) => encode(query),
            Self::WaitGuest(_, query) => encode(query),
            Self::ReadConsole(_, query) => encode(query),
            Self::WriteConsole(_, query) => encode(query),
            Self::ReadScreen(_, query) => encode(query),
            Self::WriteScreen(_, query) => encode(query),
            Self::ImportVolume(_, query) => encode(query),
            Self::ExportVolume(_, query)
            | Self::CloneVolume(_, query)
            | Self::ResizeVolume(_, query)
            | Self::DeleteVolume(_, query) => encode(query),
            _ => None,
        }
    }

    /// The inverse of [`Route::request_line`].
    pub fn parse(method: &str, target: &str) -> Result<Self, Error> {
        let unknown = || {
            ErrorKind::NotFound
                .because(format!("this Toolstack has no route {method} {target}; it serves /v1"))
        };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let segments = path.strip_prefix("/v1/").ok_or_else(unknown)?.split('/');
        let segments: Vec<_> =
            segments.map(|s| percent_decode_str(s).decode_utf8_lossy()).collect();
        let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
        let route = match (method, segments.as_slice()) {
            ("GET", ["host"]) => Self::Host,
            ("GET", ["host", "dmesg"]) => Self::Dmesg,
            ("POST", ["host", "power"]) => Self::Power,
            ("GET", ["graph"]) => Self::Graph,
            ("GET", ["store"]) => Self::Store(decode(query)?),
            ("GET", ["store", "counters"]) => Self::StoreCounters,
            ("GET", ["guests"]) => Self::Guests,
            ("POST", ["guests"]) => Self::CreateGuest,
            (_, &["guests", guest, ref rest @ ..]) => {
                Self::parse_guest(method, guest.into(), rest, query)?.ok_or_else(unknown)?
            }
            ("GET", ["volumes"]) => Self::Volumes,
            ("POST", ["volumes"]) => Self::CreateVolume,
            ("PUT", &["volumes", v, "content"]) => Self::ImportVolume(v.into(), decode(query)?),
            ("GET", &["volumes", v, "content"]) => Self::ExportVolume(v.into(), decode(query)?),
            ("POST", &["volumes", v, "clone"]) => Self::CloneVolume(v.into(), decode(query)?),
            ("POST", &["volumes", v, "resize"]) => Self::ResizeVolume(v.into(), decode(query)?),
            ("DELETE", &["volumes", v]) => Self::DeleteVolume(v.into(), decode(query)?),
            ("POST", ["disk", "init"]) => Self::InitDisk,
            ("GET", ["services"]) => Self::Services,
            ("GET", &["services", service]) => Self::Service(service.into()),
            ("GET", &["services", service, "logs"]) => Self::ServiceLogs(service.into()),
            ("POST", &["services", service, "upgrade"]) => Self::UpgradeService(service.into()),
            ("POST", &["services", service, word]) => {
                let action = ServiceAction::ALL.into_iter().find(|action| action.word() == word);
                Self::ServiceAction(service.into(), action.ok_or_else(unknown)?)
            }
            ("GET", ["privileges"]) => Self::Privileges,
            _ => return Err(unknown()),
        };
        if !query.is_empty() && route.query().is_none() {
            return Err(ErrorKind::Invalid.because(format!("{method} {path} takes no query")));
        }
        Ok(route)
    }

    fn parse_guest(
        method: &str,
        guest: String,
        rest: &[&str],
        query: &str,
    ) -> Result<Option<Self>, Error> {
        Ok(Some(match (method, rest) {
            ("GET", []) => Self::Guest(guest),
            ("DELETE", []) => Self::DestroyGuest(guest),
            ("GET", ["exit"]) => Self::WaitGuest(guest, decode(query)?),
            ("GET", ["console"]) => Self::ReadConsole(guest, decode(query)?),
            ("POST", ["console"]) => Self::WriteConsole(guest, decode(query)?),
            ("POST", ["screen"]) => Self::OpenScreen(guest),
            ("GET", ["screen"]) => Self::ReadScreen(guest, decode(query)?),
            ("PUT", ["screen"]) => Self::WriteScreen(guest, decode(query)?),
            ("GET", ["disks"]) => Self::Disks(guest),
            ("POST", ["disks"]) => Self::AttachDisk(guest),
            ("DELETE", &["disks", disk]) => Self::DetachDisk(guest, disk.into()),
            ("GET", ["vifs"]) => Self::Vifs(guest),
            ("POST", ["vifs"]) => Self::AttachVif(guest),
            ("DELETE", &["vifs", vif]) => Self::DetachVif(guest, vif.into()),
            ("POST", &[word]) => {
                let action = GuestAction::ALL.into_iter().find(|action| action.word() == word);
                return Ok(action.map(|action| Self::GuestAction(guest, action)));
            }
            _ => return Ok(None),
        }))
    }
}

fn decode<T: DeserializeOwned>(query: &str) -> Result<T, Error> {
    serde_urlencoded::from_str(query)
        .map_err(|error| ErrorKind::Invalid.because(format!("bad query: {error}")))
}

impl GuestAction {
    const ALL: [Self; 4] = [Self::Shutdown, Self::Reboot, Self::Pause, Self::Unpause];

    /// The last segment of its route.
    pub fn word(self) -> &'static str {
        match self {
            Self::Shutdown => "shutdown",
            Self::Reboot => "reboot",
            Self::Pause => "pause",
            Self::Unpause => "unpause",
        }
    }
}

impl ServiceAction {
    const ALL: [Self; 3] = [Self::Restart, Self::Hold, Self::Release];

    /// The last segment of its route.
    pub fn word(self) -> &'static str {
        match self {
            Self::Restart => "restart",
            Self::Hold => "hold",
            Self::Release => "release",
        }
    }
}
