//! The routes under `/v1`. One table gives [`Route`], its request line both ways, the role that
//! it needs, and the OpenAPI document.

use schemars::SchemaGenerator;

use crate::operation::{Bytes, Content, EventStream, Json, Metrics, Nothing, Operation};
use crate::target::{Field, Query, Target};
use crate::*;

/// A row reads `Name(fields) = METHOD "path", least role, request body => response body;`.
/// Fields fill the path's blanks in order, and a last one may be the query.
macro_rules! routes {
    ($(
        $(#[doc = $doc:literal])+
        $name:ident $(($($field:ident: $type:ty),+))? =
            $method:ident $path:literal, $role:ident, $request:ty => $response:ty;
    )+) => {
        /// Success is always status 200. A guest or a service VM is named by its name or its id.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Route {
            $($(#[doc = $doc])+ $name $(($($type),+))?,)+
        }

        impl Route {
            /// The method, and the path with its query.
            pub fn request_line(&self) -> (&'static str, String) {
                let mut target = Target::default();
                match self {
                    $(Self::$name $(($($field),+))? => {
                        $($(Field::write($field, &mut target);)+)?
                        (stringify!($method), target.write($path))
                    })+
                }
            }

            /// The least that a certificate must be.
            pub fn role(&self) -> Role {
                match self {
                    $(Self::$name { .. } => Role::$role,)+
                }
            }

            /// The inverse of [`Route::request_line`].
            pub fn parse(method: &str, target: &str) -> Result<Self, Error> {
                $(if method == stringify!($method)
                    && let Some(rest) = &mut Target::read($path, target)
                    $($(&& let Some($field) = Field::read(rest)?)+)?
                {
                    return std::mem::take(rest).finish().map(|()| Self::$name $(($($field),+))?);
                })+
                let why = format!("this Toolstack has no route {method} {target}; it serves /v1");
                Err(ErrorKind::NotFound.because(why))
            }
        }

        pub(crate) fn operations(generator: &mut SchemaGenerator) -> Vec<Operation> {
            vec![$(Operation {
                name: stringify!($name),
                summary: concat!($($doc),+),
                method: stringify!($method),
                path: $path,
                role: Role::$role,
                fields: vec![$($(<$type as Field<_>>::shape(generator)),+)?],
                request: <$request>::media(generator),
                response: <$response>::media(generator),
            }),+]
        }
    };
}

routes! {
    /// Describe the host
    Host = GET "host", ReadOnly, Nothing => Json<HostInfo>;
    /// Read Xen's log
    Dmesg = GET "host/dmesg", ReadOnly, Nothing => Json<Dmesg>;
    /// Power the host off or reboot it
    Power = POST "host/power", Admin, Json<Power> => Json<()>;
    /// Set the host's clock
    SetClock = PUT "host/clock", Admin, Json<Clock> => Json<()>;
    /// Read the audit records of a host that has no audit database
    AuditRecords(query: AuditQuery) = GET "host/audit", Admin, Nothing => Json<AuditRecords>;
    /// Show who depends on what
    Graph = GET "graph", ReadOnly, Nothing => Json<Graph>;
    /// Dump XenStore
    Store(query: StoreQuery) = GET "store", ReadOnly, Nothing => Json<Vec<StoreNode>>;
    /// Read XenStore's counters
    StoreCounters = GET "store/counters", ReadOnly, Nothing => Json<StoreCounters>;
    /// Read the metrics of the host, its guests and its service VMs
    Metrics = GET "metrics", ReadOnly, Nothing => Metrics;
    /// Follow what happens, as server-sent events whose data is an Event
    Events(query: EventQuery) = GET "events", ReadOnly, Nothing => EventStream;
    /// Read this document
    OpenApi = GET "openapi.json", ReadOnly, Nothing => Json<serde_json::Value>;

    /// Describe the client's own certificate
    Caller = GET "caller", ReadOnly, Nothing => Json<Caller>;
    /// List the key ids that are revoked
    Revocations = GET "revocations", ReadOnly, Nothing => Json<Vec<String>>;
    /// Refuse every certificate with that key from now on
    Revoke(key_id: String) = PUT "revocations/{key_id}", Admin, Nothing => Json<()>;
    /// Read all that certificates are checked against
    RevocationList = GET "revocation-list", ReadOnly, Nothing => Json<RevocationList>;
    /// Add to that list and set its time, or start one; only with the authority's own key
    MergeRevocations = PUT "revocation-list", Admin, Json<RevocationList> => Json<RevocationList>;

    /// List the guests
    Guests = GET "guests", ReadOnly, Nothing => Json<Vec<Guest>>;
    /// Create a guest, wholly or not at all
    CreateGuest = POST "guests", Admin, Json<CreateGuest> => Json<Created>;
    /// Describe a guest
    Guest(guest: String) = GET "guests/{guest}", ReadOnly, Nothing => Json<Guest>;
    /// Destroy a guest, and wait until its domain and XenStore nodes are gone
    DestroyGuest(guest: String) = DELETE "guests/{guest}", Admin, Nothing => Json<()>;
    /// Act on a guest, without waiting for it
    GuestAction(guest: String, action: GuestAction) =
        POST "guests/{guest}/{action}", Admin, Nothing => Json<()>;
    /// Rename a guest, and the stored guest of that name
    RenameGuest(guest: String) = POST "guests/{guest}/rename", Admin, Json<Rename> => Json<()>;
    /// Write a config for a guest as it runs now
    GuestConfig(guest: String) =
        GET "guests/{guest}/config", ReadOnly, Nothing => Json<DefineGuest>;
    /// List a guest's vCPUs
    Vcpus(guest: String) = GET "guests/{guest}/vcpus", ReadOnly, Nothing => Json<Vec<Vcpu>>;
    /// Wait for a guest's end, also one that was lately; null if it still runs
    WaitGuest(guest: String, query: WaitQuery) =
        GET "guests/{guest}/exit", ReadOnly, Nothing => Json<Option<Exit>>;
    /// Read a guest's console, also shortly after its end
    ReadConsole(guest: String, query: ConsoleQuery) =
        GET "guests/{guest}/console", Admin, Nothing => Json<ConsoleChunk>;
    /// Type on a guest's console
    WriteConsole(guest: String, query: InputQuery) =
        POST "guests/{guest}/console", Admin, Bytes => Json<()>;
    /// Connect to an HVM guest's VNC server
    OpenScreen(guest: String) = POST "guests/{guest}/screen", Admin, Nothing => Json<Viewer>;
    /// Read from that connection
    ReadScreen(guest: String, query: ScreenQuery) =
        GET "guests/{guest}/screen", Admin, Nothing => Json<ScreenChunk>;
    /// Write to that connection
    WriteScreen(guest: String, query: Viewer) =
        PUT "guests/{guest}/screen", Admin, Bytes => Json<()>;
    /// List a guest's disks
    Disks(guest: String) = GET "guests/{guest}/disks", ReadOnly, Nothing => Json<Vec<Disk>>;
    /// Attach a disk, and wait until both ends are connected
    AttachDisk(guest: String) = POST "guests/{guest}/disks", Admin, Json<Attach> => Json<Disk>;
    /// Have the guest write a disk out, and detach it, by vdev or device number
    DetachDisk(guest: String, disk: String, query: DetachQuery) =
        DELETE "guests/{guest}/disks/{disk}", Admin, Nothing => Json<()>;
    /// List a guest's vifs
    Vifs(guest: String) = GET "guests/{guest}/vifs", ReadOnly, Nothing => Json<Vec<Vif>>;
    /// Attach a vif, and wait until both ends are connected
    AttachVif(guest: String) = POST "guests/{guest}/vifs", Admin, Json<Attach> => Json<Vif>;
    /// Detach a vif, by device number or MAC
    DetachVif(guest: String, vif: String) =
        DELETE "guests/{guest}/vifs/{vif}", Admin, Nothing => Json<()>;

    /// List the stored guests
    StoredGuests = GET "stored", ReadOnly, Nothing => Json<Vec<StoredGuest>>;
    /// Store a guest's config on the host's disk
    DefineGuest = POST "stored", Admin, Json<DefineGuest> => Json<StoredGuest>;
    /// Describe a stored guest
    StoredGuest(name: String) = GET "stored/{name}", ReadOnly, Nothing => Json<StoredGuest>;
    /// Remove a stored guest; its volumes and a running guest stay
    ForgetGuest(name: String) = DELETE "stored/{name}", Admin, Nothing => Json<()>;
    /// Create a stored guest
    StartGuest(name: String, query: StartQuery) =
        POST "stored/{name}/start", Admin, Nothing => Json<Created>;
    /// Choose whether a stored guest starts with the host
    SetAutostart(name: String) =
        PUT "stored/{name}/autostart", Admin, Json<Autostart> => Json<StoredGuest>;

    /// List the volumes
    Volumes(query: VolumeQuery) = GET "volumes", ReadOnly, Nothing => Json<Vec<Volume>>;
    /// Make a volume of zeros
    CreateVolume = POST "volumes", Admin, Json<CreateVolume> => Json<Volume>;
    /// Make a volume from the body, or leave nothing
    ImportVolume(volume: String, query: ImportQuery) =
        PUT "volumes/{volume}/content", Admin, Bytes => Json<Volume>;
    /// Read a volume
    ExportVolume(volume: String, query: ExportQuery) =
        GET "volumes/{volume}/content", Admin, Nothing => Bytes;
    /// Copy a volume on its disk
    CloneVolume(volume: String, query: VolumeQuery) =
        POST "volumes/{volume}/clone", Admin, Json<CloneVolume> => Json<Volume>;
    /// Grow a volume
    ResizeVolume(volume: String, query: VolumeQuery) =
        POST "volumes/{volume}/resize", Admin, Json<ResizeVolume> => Json<Volume>;
    /// Delete a volume
    DeleteVolume(volume: String, query: DeleteQuery) =
        DELETE "volumes/{volume}", Admin, Nothing => Json<()>;
    /// List the disks of the BlkBacks' controllers
    Drives(query: VolumeQuery) = GET "disk", ReadOnly, Nothing => Json<Vec<Drive>>;
    /// Prepare a disk for volumes
    InitDisk = POST "disk/init", Admin, Json<InitDisk> => Json<()>;

    /// List the service VMs
    Services = GET "services", ReadOnly, Nothing => Json<Vec<Service>>;
    /// Describe a service VM
    Service(service: String) = GET "services/{service}", ReadOnly, Nothing => Json<Service>;
    /// Act on a service VM
    ServiceAction(service: String, action: ServiceAction) =
        POST "services/{service}/{action}", Admin, Nothing => Json<Service>;
    /// Replace a driver VM's image under running guests
    UpgradeService(service: String) =
        POST "services/{service}/upgrade", Admin, Json<Upgrade> => Json<Service>;
    /// Read a service VM's log, and what Xen has refused it
    ServiceLogs(service: String) =
        GET "services/{service}/logs", ReadOnly, Nothing => Json<ServiceLogs>;
    /// Show what service VMs may do beyond any guest
    Privileges = GET "privileges", ReadOnly, Nothing => Json<Vec<Privileges>>;
}

impl Query for AuditQuery {}
impl Query for ConsoleQuery {}
impl Query for DeleteQuery {}
impl Query for DetachQuery {}
impl Query for EventQuery {}
impl Query for ExportQuery {}
impl Query for ImportQuery {}
impl Query for InputQuery {}
impl Query for ScreenQuery {}
impl Query for StartQuery {}
impl Query for StoreQuery {}
impl Query for Viewer {}
impl Query for VolumeQuery {}
impl Query for WaitQuery {}
