//! Keeps a download's share for it while its data and acknowledgements are under way.
//!
//! A flood always has packets ready, and TCP has none until its guest and its peer have answered.
//! Serving whatever is ready would fill each such gap with the flood, whose work then takes the CPU
//! that the answer needs. So a guest that has just received from the wire counts as if it had
//! packets, and the switch may stand idle for it. It stands idle for no longer than it has worked
//! on such frames, so a quiet neighbour costs a busy guest next to nothing.

use std::collections::BTreeMap;
use std::time::Duration;

/// How long after a frame from the wire a guest is expected to have more.
const EXPECTED: Duration = Duration::from_millis(4);
/// The shortest wait that the poller can time, and the most that can be saved up.
const TICK: Duration = Duration::from_millis(1);
const MOST: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Anticipation {
    /// Until when each guest is expected.
    guests: BTreeMap<u16, Duration>,
    /// How long the switch may still stand idle.
    patience: Duration,
    idle_since: Option<Duration>,
    /// This round's work on frames from the wire, and on guests' packets.
    received: u64,
    sent: u64,
}

impl Anticipation {
    pub fn begin_round(&mut self, now: Duration) {
        let idled = self.idle_since.take().map(|since| now.saturating_sub(since));
        self.patience = self.patience.saturating_sub(idled.unwrap_or_default());
        self.guests.retain(|_, until| *until > now);
        (self.received, self.sent) = (0, 0);
    }

    pub fn note_received(&mut self, guest: u16, work: u64, now: Duration) {
        self.guests.insert(guest, now + EXPECTED);
        self.received += work;
    }

    pub fn note_sent(&mut self, work: u64) {
        self.sent += work;
    }

    /// The guests that are worth waiting for.
    pub fn expected(&self) -> impl Iterator<Item = u16> + Clone {
        self.guests.keys().copied().filter(|_| self.patience >= TICK)
    }

    /// When to look again, if the switch waits.
    pub fn deadline(now: Duration) -> Duration {
        now + TICK
    }

    /// `is_idle` says that the switch has packets which it leaves for later, and nothing else to do.
    pub fn end_round(&mut self, began: Duration, ended: Duration, is_idle: bool) {
        let part = self.received as f64 / (self.received + self.sent).max(1) as f64;
        self.patience = MOST.min(self.patience + ended.saturating_sub(began).mul_f64(part));
        self.idle_since = is_idle.then_some(ended);
    }
}
