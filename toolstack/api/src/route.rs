//! The routes of version 1, in one table.
//!
//! The table yields [`Route`] for clients, the trait [`Handlers`] for the server, and the OpenAPI
//! description. So the compiler refuses a server that lacks a route or answers with another type
//! than the description states, and a row whose path does not have exactly its fields.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use crate::access::*;
use crate::backup::*;
use crate::body::*;
use crate::console::*;
use crate::device::*;
use crate::error::*;
use crate::event::*;
use crate::guest::*;
use crate::host::*;
use crate::job::*;
use crate::manifest::*;
use crate::moves::*;
use crate::network::*;
use crate::service::*;
use crate::shares::*;
use crate::spares::*;
use crate::stored::*;
use crate::target::{Router, Segment, Target, with_query};
use crate::transaction::*;
use crate::update::*;
use crate::volume::*;

/// What the table says of a route beyond the description that utoipa derives.
pub(crate) struct Row {
    pub name: &'static str,
    pub role: Role,
    /// The name of each field of the path, and the words that it can be if it is a choice.
    pub segments: Vec<(&'static str, Vec<&'static str>)>,
}

#[rustfmt::skip]
macro_rules! method {
    (get) => { "GET" };
    (post) => { "POST" };
    (put) => { "PUT" };
    (delete) => { "DELETE" };
}

/// A row reads `Name(fields, ?query) = method "path", least role, handler(body) -> answer;`.
/// A body or an answer is JSON, unless `as` gives another media type.
macro_rules! routes {
    ($(
        $(#[doc = $doc:tt])+
        $name:ident $((
            $($field:ident: $field_type:ident $(,)?)*
            $(? $query:ident: $query_type:ident)?
        ))? = $method:ident $path:tt, $role:ident,
        $handler:ident($($body:ty $(as $body_media:tt)?)?) -> $answer:ty $(as $media:tt)?;
    )+) => {
        /// Success is always status 200. A guest or a service VM is named by its name or its id.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Route {
            $($(#[doc = $doc])+ $name $(($($field_type,)* $($query_type)?))?,)+
        }

        /// What a server does for each route.
        pub trait Handlers {
            type Error: Into<Error>;

            $(
                $(#[doc = $doc])+
                fn $handler(
                    &self,
                    call: &mut Call,
                    $($($field: $field_type,)* $($query: $query_type,)?)?
                    $(body: $body)?
                ) -> Result<$answer, Self::Error>;
            )+
        }

        $(
            $(#[doc = $doc])+
            #[utoipa::path(
                $method,
                path = $path,
                operation_id = stringify!($name),
                $($(params($query_type),)?)?
                $(request_body(content = $body $(, content_type = $body_media)?),)?
                responses(
                    (status = 200, description = "Done", body = $answer $(, content_type = $media)?),
                    (status = "default", description = "Refused", body = Error),
                ),
            )]
            fn $handler(
                handlers: &impl Handlers,
                call: &mut Call,
                $($($field: $field_type,)* $($query: $query_type,)?)?
                _body: Body,
            ) -> Result<Reply, Error> {
                let answer = handlers.$handler(
                    call,
                    $($($field,)* $($query,)?)?
                    $(<$body as FromBody>::from_body(_body)?)?
                );
                answer.map(IntoReply::into_reply).map_err(Into::into)
            }
        )+

        #[derive(utoipa::OpenApi)]
        #[openapi(paths($($handler),+), components(schemas(ConsoleType, Event, GuestBackup)))]
        pub(crate) struct Description;

        pub(crate) fn rows() -> Vec<Row> {
            vec![$(Row {
                name: stringify!($name),
                role: Role::$role,
                segments: vec![$($((stringify!($field), $field_type::words())),*)?],
            }),+]
        }

        static ROUTER: LazyLock<Router<Route>> = LazyLock::new(|| {
            let mut router = Router::default();
            $(router.add(method!($method), $path, |_target: &mut Target| {
                Ok(Route::$name $((
                    $(_target.segment(stringify!($field))?,)*
                    $(_target.query::<$query_type>()?)?
                ))?)
            });)+
            router
        });

        impl Route {
            /// Returns the method, and the path with its query.
            pub fn request_line(&self) -> (&'static str, String) {
                match self {
                    $(Self::$name $(($($field,)* $($query)?))? => {
                        let target = format!($path $($(, $field = $field.encode())*)?);
                        $($(let target = with_query(target, $query);)?)?
                        (method!($method), target)
                    })+
                }
            }

            /// This is the inverse of [`Route::request_line`].
            pub fn parse(method: &str, target: &str) -> Result<Self, Error> {
                ROUTER.parse(method, target)
            }

            /// Returns the least that a certificate must be.
            pub fn role(&self) -> Role {
                match self {
                    $(Self::$name { .. } => Role::$role,)+
                }
            }

            /// Decodes the body, calls the route's handler, and encodes its answer.
            pub fn serve(
                self,
                handlers: &impl Handlers,
                call: &mut Call,
                body: Body,
            ) -> Result<Reply, Error> {
                match self {
                    $(Self::$name $(($($field,)* $($query)?))? => {
                        self::$handler(handlers, call, $($($field,)* $($query,)?)? body)
                    })+
                }
            }
        }
    };
}

impl Route {
    /// Whether the request waits for something to happen, for as long as its client likes.
    pub fn is_stream(&self) -> bool {
        match self {
            Self::Events(query) => query.follow != Some(false),
            Self::WaitGuest(_, query) => query.wait_ms > 0,
            Self::Transaction(_, query) => query.wait_ms > 0,
            Self::ReadConsole(_, query) => query.wait_ms > 0,
            Self::ReadScreen(_, query) => query.wait_ms > 0,
            _ => false,
        }
    }
}

routes! {
    /// Describe the host
    Host = get "/v1/host", ReadOnly, host() -> HostInfo;
    /// Read Xen's log
    Dmesg = get "/v1/host/dmesg", ReadOnly, dmesg() -> Dmesg;
    /// Power the host off or reboot it
    Power = post "/v1/host/power", Admin, power(Power) -> ();
    /// Set the host's clock
    SetClock = put "/v1/host/clock", Admin, set_clock(Clock) -> ();
    /// Read the audit records of a host that has no audit database
    AuditRecords(?query: AuditQuery) = get "/v1/host/audit", Admin, audit_records() -> AuditRecords;
    /// List the host's images
    Images = get "/v1/host/images", ReadOnly, images() -> Vec<HostImage>;
    /// Store a signed update, which the next boot tries once
    SendUpdate(?query: UpdateQuery) = post "/v1/host/images", Admin,
        send_update(Upload as "application/octet-stream") -> Update;
    /// Keep the update that is on trial
    ConfirmImage(image: String) = post "/v1/host/images/{image}/confirm", Admin,
        confirm_image() -> ();
    /// Keep an update from booting again
    WithdrawImage(image: String) = delete "/v1/host/images/{image}", Admin, withdraw_image() -> ();
    /// Show who depends on what
    Graph = get "/v1/graph", ReadOnly, graph() -> Graph;
    /// Dump XenStore
    Store(?query: StoreQuery) = get "/v1/store", ReadOnly, store() -> Vec<StoreNode>;
    /// Read XenStore's counters
    StoreCounters = get "/v1/store/counters", ReadOnly, store_counters() -> BTreeMap<String, u64>;
    /// Read the metrics of the host, its guests and its service VMs
    Metrics = get "/v1/metrics", ReadOnly, metrics() -> Metrics as "text/plain";
    /// Follow what happens, as server-sent events whose data is an Event
    Events(?query: EventQuery) = get "/v1/events", ReadOnly,
        events() -> EventStream as "text/event-stream";
    /// Read this document
    OpenApi = get "/v1/openapi.json", ReadOnly, openapi() -> serde_json::Value;

    /// Describe the client's own certificate
    Caller = get "/v1/caller", ReadOnly, caller() -> Caller;
    /// List the key ids that are revoked
    Revocations = get "/v1/revocations", ReadOnly, revocations() -> Vec<String>;
    /// Refuse every certificate with that key from now on
    Revoke(key_id: String) = put "/v1/revocations/{key_id}", Admin, revoke() -> ();
    /// Read all that certificates are checked against
    RevocationList = get "/v1/revocation-list", ReadOnly, revocation_list() -> RevocationList;
    /// Add to that list and set its time, or start one; only with the authority's own key
    MergeRevocations = put "/v1/revocation-list", Admin,
        merge_revocations(RevocationList) -> RevocationList;

    /// List the guests
    Guests = get "/v1/guests", ReadOnly, guests() -> Vec<Guest>;
    /// Create a guest, wholly or not at all
    CreateGuest = post "/v1/guests", Operator, create_guest(CreateGuest) -> Created;
    /// Describe a guest
    Guest(guest: String) = get "/v1/guests/{guest}", ReadOnly, guest() -> Guest;
    /// Destroy a guest, and wait until its domain and XenStore nodes are gone
    DestroyGuest(guest: String) = delete "/v1/guests/{guest}", Operator, destroy_guest() -> ();
    /// Act on a guest, without waiting for it
    GuestAction(guest: String, action: GuestAction) = post "/v1/guests/{guest}/{action}", Operator,
        guest_action() -> ();
    /// Rename a guest, and the stored guest of that name
    RenameGuest(guest: String) = post "/v1/guests/{guest}/rename", Admin,
        rename_guest(Rename) -> ();
    /// Write a config for a guest as it runs now
    GuestConfig(guest: String) = get "/v1/guests/{guest}/config", ReadOnly,
        guest_config() -> DefineGuest;
    /// List a guest's vCPUs
    Vcpus(guest: String) = get "/v1/guests/{guest}/vcpus", ReadOnly, vcpus() -> Vec<Vcpu>;
    /// Set the CPUs that a guest's vCPUs run on
    PinVcpus(guest: String) = put "/v1/guests/{guest}/affinity", Admin, pin_vcpus(Pin) -> ();
    /// Read a guest's memory and its number of vCPUs
    Size(guest: String) = get "/v1/guests/{guest}/size", ReadOnly, size() -> Size;
    /// Change them, without waiting for the guest
    SetSize(guest: String) = put "/v1/guests/{guest}/size", Admin, set_size(SetSize) -> Size;
    /// Read a guest's weight and cap
    Schedule(guest: String) = get "/v1/guests/{guest}/schedule", ReadOnly, schedule() -> Schedule;
    /// Change them
    SetSchedule(guest: String) = put "/v1/guests/{guest}/schedule", Admin,
        set_schedule(SetSchedule) -> Schedule;
    /// Wait for a guest's end, also one that was lately; null if it still runs
    WaitGuest(guest: String, ?query: WaitQuery) = get "/v1/guests/{guest}/exit", ReadOnly,
        wait_guest() -> Option<Exit>;
    /// Read a guest's console, also shortly after its end
    ReadConsole(guest: String, ?query: ConsoleQuery) = get "/v1/guests/{guest}/console", Admin,
        read_console() -> ConsoleChunk;
    /// Type on a guest's console
    WriteConsole(guest: String, ?query: InputQuery) = post "/v1/guests/{guest}/console", Admin,
        write_console(Input as "application/octet-stream") -> ();
    /// Connect to an HVM guest's VNC server
    OpenScreen(guest: String) = post "/v1/guests/{guest}/screen", Admin, open_screen() -> Viewer;
    /// Read from that connection
    ReadScreen(guest: String, ?query: ScreenQuery) = get "/v1/guests/{guest}/screen", Admin,
        read_screen() -> ScreenChunk;
    /// Write to that connection
    WriteScreen(guest: String, ?query: Viewer) = put "/v1/guests/{guest}/screen", Admin,
        write_screen(Input as "application/octet-stream") -> ();
    /// List a guest's disks
    Disks(guest: String) = get "/v1/guests/{guest}/disks", ReadOnly, disks() -> Vec<Disk>;
    /// Attach a disk, and wait until both ends are connected
    AttachDisk(guest: String) = post "/v1/guests/{guest}/disks", Admin, attach_disk(Attach) -> Disk;
    /// Have the guest write a disk out, and detach it, by vdev or device number
    DetachDisk(guest: String, disk: String, ?query: DetachQuery) =
        delete "/v1/guests/{guest}/disks/{disk}", Admin, detach_disk() -> ();
    /// Put a volume into an HVM guest's CD drive, in place of any CD that it has
    InsertCd(guest: String, disk: String) = put "/v1/guests/{guest}/disks/{disk}/cd", Admin,
        insert_cd(InsertCd) -> ();
    /// Empty an HVM guest's CD drive
    EjectCd(guest: String, disk: String) = delete "/v1/guests/{guest}/disks/{disk}/cd", Admin,
        eject_cd() -> ();
    /// List a guest's vifs
    Vifs(guest: String) = get "/v1/guests/{guest}/vifs", ReadOnly, vifs() -> Vec<Vif>;
    /// Attach a vif, and wait until both ends are connected
    AttachVif(guest: String) = post "/v1/guests/{guest}/vifs", Admin, attach_vif(Attach) -> Vif;
    /// Detach a vif, by device number or MAC
    DetachVif(guest: String, vif: String) = delete "/v1/guests/{guest}/vifs/{vif}", Admin,
        detach_vif() -> ();
    /// List a guest's manifests
    Manifests(guest: String) = get "/v1/guests/{guest}/manifests", ReadOnly,
        manifests() -> Vec<Manifest>;
    /// Change a manifest's rules, also in the stored guest, and wait until they are enforced
    ChangeRules(guest: String) = post "/v1/guests/{guest}/manifests", Admin,
        change_rules(ChangeRules) -> Manifest;
    /// Show what a guest's manifests have allowed and refused, also shortly after its end
    NetworkLog(guest: String) = get "/v1/guests/{guest}/network-log", Admin,
        network_log() -> Vec<Traffic>;

    /// Capture a guest's memory as an ELF core, which is encrypted to the analysts
    DumpCore(guest: String) = post "/v1/guests/{guest}/core", Admin,
        dump_core() -> Download as "application/octet-stream";
    /// Read the capture that was kept when a guest of that name crashed
    KeptCore(name: String) = get "/v1/cores/{name}", Admin,
        kept_core() -> Download as "application/octet-stream";
    /// Delete that capture, so that the next crash is captured
    DeleteCore(name: String) = delete "/v1/cores/{name}", Admin, delete_core() -> ();
    /// Suspend a guest, and begin to save it
    Save(guest: String) = post "/v1/guests/{guest}/save", Admin, save() -> Move;
    /// Make a guest from a saved one, wholly or not at all
    Restore(?query: RestoreQuery) = post "/v1/restore", Admin,
        restore(Upload as "application/octet-stream") -> Created;
    /// Describe a guest for the host that is to take it
    Migrant(guest: String) = get "/v1/guests/{guest}/migration", Operator, migrant() -> Migrant;
    /// Check that such a guest can run here, and set aside what it needs
    Invite = post "/v1/moves", Operator, invite(Migrant) -> Invitation;
    /// Begin to send a guest to the host that has invited it
    Migrate(guest: String) = post "/v1/guests/{guest}/migration", Operator, migrate(Migrate) -> Move;
    /// Read a saved guest, or a migration's next round
    SendRound(id: String, ?query: RoundQuery) = post "/v1/moves/{id}/round", Operator,
        send_round() -> Download as "application/octet-stream";
    /// Write a migration's next round
    ReceiveRound(id: String) = put "/v1/moves/{id}/round", Operator,
        receive_round(Upload as "application/octet-stream") -> ();
    /// Take a step toward the end of a save or a migration
    MoveStep(id: String, step: MoveStep) = post "/v1/moves/{id}/{step}", Operator, move_step() -> MoveState;
    /// List the saves and migrations that are not over
    Moves = get "/v1/moves", ReadOnly, moves() -> Vec<Move>;

    /// List the transactions that are open, and the latest that are over
    Transactions = get "/v1/transactions", ReadOnly, transactions() -> Vec<Transaction>;
    /// Describe a guest's latest transaction
    Transaction(guest: String, ?query: TransactionQuery) = get "/v1/transactions/{guest}", ReadOnly,
        transaction() -> Transaction;
    /// List the files that a transaction's run has changed
    TransactionDiff(guest: String) = get "/v1/transactions/{guest}/diff", Admin,
        transaction_diff() -> Diff;
    /// Read the frames that a transaction's run has sent and received, as a pcap file
    TransactionCapture(guest: String) = get "/v1/transactions/{guest}/pcap", Admin,
        transaction_capture() -> Download as "application/octet-stream";
    /// Commit a transaction that waits, or abort any that is open
    EndTransaction(guest: String, verdict: Verdict, ?query: TransactionQuery) =
        post "/v1/transactions/{guest}/{verdict}", Admin, end_transaction() -> Transaction;

    /// List the stored guests
    StoredGuests = get "/v1/stored", ReadOnly, stored_guests() -> Vec<StoredGuest>;
    /// Store a guest's config on the host's disk
    DefineGuest = post "/v1/stored", Admin, define_guest(DefineGuest) -> StoredGuest;
    /// Describe a stored guest
    StoredGuest(name: String) = get "/v1/stored/{name}", ReadOnly, stored_guest() -> StoredGuest;
    /// Change a guest's stored config, which it takes at its next start or reboot
    UpdateGuest(name: String) = put "/v1/stored/{name}", Admin, update_guest(UpdateGuest) -> Updated;
    /// Remove a stored guest; its volumes and a running guest stay
    ForgetGuest(name: String) = delete "/v1/stored/{name}", Admin, forget_guest() -> ();
    /// Create a stored guest
    StartGuest(name: String, ?query: StartQuery) = post "/v1/stored/{name}/start", Admin,
        start_guest() -> Created;
    /// Hand out a spare of a stored guest, or a new copy of it if none is ready
    TakeSpare(name: String) = post "/v1/stored/{name}/take", Admin, take_spare(Take) -> Created;
    /// List the stored guests that have spares
    Spares = get "/v1/spares", ReadOnly, spares() -> Vec<SparePool>;
    /// Choose whether a stored guest starts with the host
    SetAutostart(name: String) = put "/v1/stored/{name}/autostart", Admin,
        set_autostart(Autostart) -> StoredGuest;

    /// List the volumes
    Volumes(?query: VolumeQuery) = get "/v1/volumes", ReadOnly, volumes() -> Vec<Volume>;
    /// Make a volume of zeros
    CreateVolume = post "/v1/volumes", Operator, create_volume(CreateVolume) -> Volume;
    /// Describe a volume
    Volume(volume: String, ?query: VolumeQuery) = get "/v1/volumes/{volume}", ReadOnly,
        volume() -> Volume;
    /// Make a volume from the body, or apply a difference to it, wholly or not at all
    ImportVolume(volume: String, ?query: ImportQuery) = put "/v1/volumes/{volume}/content", Operator,
        import_volume(Upload as "application/octet-stream") -> Volume;
    /// Read a volume as it is at one instant
    ExportVolume(volume: String, ?query: ExportQuery) = get "/v1/volumes/{volume}/content", Operator,
        export_volume() -> Download as "application/octet-stream";
    /// Make a writable copy of a volume, which shares its blocks
    CloneVolume(volume: String, ?query: VolumeQuery) = post "/v1/volumes/{volume}/clone", Operator,
        clone_volume(CloneVolume) -> Volume;
    /// Make a read-only copy of a volume, which shares its blocks
    SnapshotVolume(volume: String, ?query: VolumeQuery) = post "/v1/volumes/{volume}/snapshot",
        Admin, snapshot_volume(CloneVolume) -> Volume;
    /// Give a volume a snapshot's content
    RevertVolume(volume: String, ?query: VolumeQuery) = post "/v1/volumes/{volume}/revert", Admin,
        revert_volume(RevertVolume) -> Volume;
    /// Rename a volume, also in the stored guests that need it
    RenameVolume(volume: String, ?query: VolumeQuery) = post "/v1/volumes/{volume}/rename", Admin,
        rename_volume(RenameVolume) -> Volume;
    /// Give up a volume's reserved room, so that its guest's discards free blocks
    ThinVolume(volume: String, ?query: VolumeQuery) = post "/v1/volumes/{volume}/thin", Admin,
        thin_volume() -> Volume;
    /// Grow a volume, also one in use
    ResizeVolume(volume: String, ?query: VolumeQuery) = post "/v1/volumes/{volume}/resize", Operator,
        resize_volume(ResizeVolume) -> Volume;
    /// Delete a volume
    DeleteVolume(volume: String, ?query: DeleteQuery) = delete "/v1/volumes/{volume}", Operator,
        delete_volume() -> ();
    /// Show the room in the BlkBacks' pools
    Pools(?query: VolumeQuery) = get "/v1/pools", ReadOnly, pools() -> Vec<Pool>;
    /// List the long work on volumes, and its latest failures
    Jobs = get "/v1/jobs", ReadOnly, jobs() -> Vec<Job>;
    /// Cancel a job
    CancelJob(job: String) = delete "/v1/jobs/{job}", Admin, cancel_job() -> ();
    /// Read a running or stored guest's config and volumes from one instant
    BackUp(guest: String) = post "/v1/guests/{guest}/backup", Admin,
        back_up(BackUp) -> Download as "application/octet-stream";
    /// Make a stored guest and its volumes from a backup, wholly or not at all
    Recover(?query: RecoverQuery) = post "/v1/recover", Admin,
        recover(Upload as "application/octet-stream") -> Recovered;
    /// List the disks of the BlkBacks' controllers
    Drives(?query: VolumeQuery) = get "/v1/disk", ReadOnly, drives() -> Vec<Drive>;
    /// Prepare a disk for volumes
    InitDisk = post "/v1/disk/init", Admin, init_disk(InitDisk) -> ();

    /// List the bridges
    Bridges = get "/v1/bridges", ReadOnly, bridges() -> Vec<Bridge>;
    /// Add a bridge or a VLAN, which outlasts a reboot; only in the host's Toolstack
    AddBridge = post "/v1/bridges", Admin, add_bridge(AddBridge) -> Bridge;
    /// Remove a bridge that was added, and has no vifs
    RemoveBridge(bridge: String, ?query: BridgeQuery) = delete "/v1/bridges/{bridge}", Admin,
        remove_bridge() -> ();
    /// Show the NetBacks' NICs, their links, and which carries the traffic
    Uplinks = get "/v1/uplinks", ReadOnly, uplinks() -> Vec<Uplink>;
    /// Read what each guest's vifs and disks have carried
    GuestCounters = get "/v1/counters", ReadOnly, guest_counters() -> Vec<GuestCounters>;

    /// List the service VMs
    Services = get "/v1/services", ReadOnly, services() -> Vec<Service>;
    /// Describe a service VM
    Service(service: String) = get "/v1/services/{service}", ReadOnly, service() -> Service;
    /// Act on a service VM
    ServiceAction(service: String, action: ServiceAction) =
        post "/v1/services/{service}/{action}", Admin, service_action() -> Service;
    /// Replace a driver VM's image under running guests
    UpgradeService(service: String) = post "/v1/services/{service}/upgrade", Admin,
        upgrade_service(Upgrade) -> Service;
    /// Capture a service VM's memory as an ELF core, which is encrypted to the analysts
    DumpServiceCore(service: String) = post "/v1/services/{service}/core", Admin,
        dump_service_core() -> Download as "application/octet-stream";
    /// Read a service VM's log, and what Xen has refused it
    ServiceLogs(service: String) = get "/v1/services/{service}/logs", ReadOnly,
        service_logs() -> ServiceLogs;
    /// Show what service VMs may do beyond any guest
    Privileges = get "/v1/privileges", ReadOnly, privileges() -> Vec<Privileges>;
}
