//! Holds each key to the rate of its role.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use xoar_api::{Caller, Rate};
use xoar_guests::sync::Monitor;

use crate::error::{Error, Result};

/// When the requests so far would have been sent at a steady rate. A key's streams are counted
/// apart, so that they leave its other commands their share.
#[derive(Default)]
pub struct Rates(Monitor<BTreeMap<(String, bool), Instant>>);

impl Rates {
    pub fn count(&self, caller: &Caller, is_stream: bool, now: Instant) -> Result<()> {
        let rate @ Rate { per_second, burst } = caller.role.rate();
        let step = Duration::from_secs(1) / per_second;
        let mut all = self.0.lock();
        all.retain(|_, due| *due > now);
        let due = all.entry((caller.key_id.clone(), is_stream)).or_insert(now);
        if *due - now >= step * burst {
            return Err(Error::OverRate(rate));
        }
        *due += step;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::policy::tests::caller;

    #[test]
    fn a_key_gets_its_burst_and_then_its_rate_whatever_others_send() {
        let (rates, start) = (Rates::default(), Instant::now());
        let served = |key, is_stream, seconds| {
            let (caller, now) = (caller(key), start + Duration::from_secs(seconds));
            (0..3000).filter(|_| rates.count(&caller, is_stream, now).is_ok()).count()
        };
        assert_eq!([served("a", true, 0), served("a", false, 0), served("b", false, 0)], [2000; 3]);
        assert_eq!([served("a", false, 1), served("a", false, 99)], [200, 2000]);
    }
}
