//! What a round of the switch leaves for its caller to do.

use std::time::Duration;

use backend::DeviceId;

use crate::netif::Fault;
use crate::violation::Violation;

#[derive(Debug, Default)]
pub struct Outcome {
    /// Each is a vif and one of its queues.
    pub notify: Vec<(DeviceId, usize)>,
    /// The drops that are to be logged.
    pub violations: Vec<(DeviceId, Violation)>,
    /// These are disconnected.
    pub failed: Vec<(DeviceId, Fault)>,
    /// There is more to do, for which no event may come.
    pub busy: bool,
    /// Some guests wait until the wire has room.
    pub awaits_wire: bool,
    /// Some wait for a neighbour whose download is under way.
    pub awaits_neighbour: bool,
    /// The wire has now been told of every station.
    pub has_announced: bool,
    /// Another round is needed after this long.
    pub again_in: Option<Duration>,
}
