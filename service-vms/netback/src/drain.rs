//! Empties the switch before a rollback that resets the NIC, if it can foresee that.
//!
//! Frames in the NIC or in this VM's memory are lost at a rollback, and TCP then waits far longer
//! than the outage before it sends again. So just before Xen's timer expires, NetBack leaves the
//! guests' packets in their rings, which are safe. Their peers run out of acknowledgements and
//! fall silent, and what was under way is delivered. Xen does not wait for any of this.

use std::ops::Range;
use std::time::{Duration, Instant};

/// A round trip on a local network, and the time to deliver a window of data.
const LEAD: Duration = Duration::from_millis(60);
/// After this the rollback is not coming, because the VM was held and its timer started anew.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Drain(Option<Range<Instant>>);

impl Drain {
    pub fn before(rollback: Option<Instant>) -> Self {
        Self(rollback.and_then(|due| Some(due.checked_sub(LEAD)?..due + PATIENCE)))
    }

    /// How long until it ends, while it is on. Nothing else would wake the switch for that.
    pub fn remaining(&self, now: Instant) -> Option<Duration> {
        self.0.as_ref().filter(|span| span.contains(&now)).map(|span| span.end - now)
    }
}
