//! A disk's limits on requests and on bytes a second. All times count from any fixed start.

use std::num::NonZero;
use std::time::Duration;

/// A disk that has been idle may do this much of its work at once.
const BURST: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Limit {
    /// Each of these has a rate, and the time by which the work so far would be done at that rate.
    rates: [Option<(NonZero<u64>, Duration)>; 2],
}

impl Limit {
    /// A rate of 0 is none. It starts with no burst, so that a frontend gains none by reconnecting.
    pub fn new(requests: u64, bytes: u64, now: Duration) -> Self {
        Self { rates: [requests, bytes].map(|rate| Some((NonZero::new(rate)?, now + BURST))) }
    }

    /// The next request may start at this time.
    pub fn opens(&self) -> Duration {
        let ends = self.rates.iter().flatten().map(|(_, end)| *end);
        ends.max().unwrap_or_default().saturating_sub(BURST)
    }

    pub fn count(&mut self, bytes: usize, now: Duration) {
        for (rate, amount) in self.rates.iter_mut().zip([1, bytes as u64]) {
            if let Some((rate, end)) = rate {
                *end = now.max(*end) + Duration::from_nanos(amount * 1_000_000_000 / *rate);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the requests of that size that start within ten seconds after an idle minute.
    fn admitted(mut limit: Limit, bytes: usize) -> usize {
        let mut now = Duration::from_secs(60);
        let mut next = || {
            now = now.max(limit.opens());
            limit.count(bytes, now);
            now < Duration::from_secs(70)
        };
        (0..100_000).take_while(|_| next()).count()
    }

    #[test]
    fn the_lower_of_the_two_limits_holds_and_idleness_saves_up_little() {
        let limit = |requests, bytes| Limit::new(requests, bytes, Duration::ZERO);
        assert_eq!(admitted(limit(100, 0), 128 << 10), 1010);
        assert_eq!(admitted(limit(100, 40_960), 4096), 101);
        assert_eq!(admitted(limit(100, 1 << 30), 4096), 1010);
        assert_eq!(admitted(limit(0, 0), 4096), 100_000);
    }
}
