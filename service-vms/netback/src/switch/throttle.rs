//! Holds a vif to its `rate=`. Packets beyond it stay in the guest's ring, so none is lost.
//!
//! The whole state is the time up to which the vif has used its rate. Each packet moves that time
//! on by what its bytes take, and the next may go once the clock has caught up. It is kept in the
//! vif's meter and counts from the host's boot, so a rollback neither gives credit nor takes any.

use std::time::Duration;

use vm_settings::Rate;

use crate::counts::{Meter, PAID_UNTIL};
use crate::frame::MAX_FRAME;

/// With a shorter interval, a timer that fires late would lose the guest some of its rate.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
/// A vif that has used its credit sleeps until it has this much, to send several packets at once.
const BATCH: Duration = Duration::from_millis(5);
/// A vif that was sending this shortly before a restart may make up for the outage, for as long.
const OUTAGE: Duration = Duration::from_secs(3);

pub struct Throttle {
    rate: Rate,
    meter: Meter,
    /// The credit that it may save beyond its interval, and until when.
    arrears: (Duration, Duration),
}

impl Throttle {
    pub fn new(rate: Rate, meter: Meter, now: Duration) -> Self {
        let mut throttle = Self { rate, meter, arrears: Default::default() };
        let paid_until = throttle.paid_until().min(now + throttle.time_for(MAX_FRAME));
        throttle.set_paid_until(paid_until);
        let unused = now.checked_sub(paid_until).filter(|unused| *unused <= OUTAGE);
        throttle.arrears = (unused.unwrap_or_default(), now + OUTAGE);
        throttle
    }

    /// When the vif should be looked at again, unless it may send now.
    pub fn holds_until(&self, now: Duration) -> Option<Duration> {
        Some(self.paid_until()).filter(|until| *until > now).map(|until| until + BATCH)
    }

    pub fn pay(&self, bytes: usize, now: Duration) {
        let arrears = if now < self.arrears.1 { self.arrears.0 } else { Duration::ZERO };
        let oldest = now.saturating_sub(self.rate.interval.max(SHORTEST_INTERVAL) + arrears);
        self.set_paid_until(self.paid_until().max(oldest) + self.time_for(bytes));
    }

    fn time_for(&self, bytes: usize) -> Duration {
        let speed = self.rate.bytes_per_second.get();
        Duration::from_nanos((bytes as u64 * 1_000_000_000).div_ceil(speed))
    }

    fn paid_until(&self) -> Duration {
        Duration::from_nanos(self.meter.get(PAID_UNTIL))
    }

    fn set_paid_until(&self, time: Duration) {
        self.meter.set(PAID_UNTIL, time.as_nanos() as u64);
    }
}
