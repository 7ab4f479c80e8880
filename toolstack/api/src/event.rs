//! What the event stream says.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// How many events a Toolstack keeps for a client that comes back.
pub const MAX_EVENTS: usize = 1024;
/// The [`EventQuery::after`] that means the oldest event that is kept.
pub const EVENTS_START: &str = "start";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// What to pass as `after` to go on from here.
    pub id: String,
    /// By the host's clock, since 1970.
    pub wallclock_ns: u64,
    pub kind: EventKind,
    pub subject: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    /// The subject is a guest, and the detail its domain id.
    GuestStarted,
    /// The subject is a guest, and the detail the reason.
    GuestEnded,
    /// The subject is a guest's new name, and the detail its former one.
    GuestRenamed,
    /// The subject is a stored guest, and the detail the error.
    AutostartFailed,
    /// The subject is a service VM, and the detail how often it has crashed or hung in all.
    ServiceCrashed,
    /// The subject is a BlkBack or the volume `toolstack-state`, and the detail the part that was
    /// damaged and has been written anew from its copy.
    DiskRepaired,
    /// The subject is a BlkBack, in whose pool this Toolstack has used 80, 90 or 95% of its room.
    PoolFilling,
    /// The subject is a BlkBack, in whose pool this Toolstack has no room left.
    PoolFull,
    /// The subject is a BlkBack, whose pool is no longer full, or is well below the first warning.
    PoolHasRoom,
    /// The subject is a guest, and the detail its disks whose writes wait for room in their pool.
    GuestWaitsForSpace,
    /// The subject is a guest whose writes go on again.
    GuestHasSpace,
    /// The subject is a NetBack, and the detail the port whose link is gone.
    LinkDown,
    /// The subject is a NetBack, and the detail the port whose link is back.
    LinkUp,
    /// The subject is a NetBack, and the detail the port that its bond has moved to.
    Failover,
    /// The subject is a guest, and the detail is `waiting`, `committed` or `aborted`.
    Transaction,
    /// A change was made. The subject is the method and path, and the detail the client's key id.
    Request,
    /// Events are missing here: the client fell behind, or the Toolstack has restarted.
    Lost,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct EventQuery {
    /// The id of the last event seen, or `start`. The default is now. `Last-Event-ID` overrides it.
    pub after: Option<String>,
    /// With `false` the stream ends at the newest event.
    pub follow: Option<bool>,
}
