//! Slows down the restarts of a guest that keeps ending soon after its start.
//!
//! Reboots count as crashes do, since Linux reports a panic in a PVH guest as one.

use std::time::Duration;

use super::ledger::Record;

/// A run that lasts this long is in no loop.
const LONG_RUN: Duration = Duration::from_secs(60);
const FIRST_DELAY: Duration = Duration::from_secs(5);
const LONGEST_DELAY: Duration = Duration::from_secs(300);

/// How many short runs in a row there have been, if this one has ended at that uptime.
pub fn short_runs(record: &Record, now_ns: u64) -> u32 {
    let lasted = Duration::from_nanos(now_ns.saturating_sub(record.started_ns));
    let is_short = lasted < LONG_RUN && record.reboot_asked_at.is_none();
    if is_short { record.short_runs.saturating_add(1) } else { 0 }
}

/// How long the next run waits. One short run may be an installer's or an update's.
pub fn delay(short_runs: u32) -> Duration {
    let doubled = |times| FIRST_DELAY.saturating_mul(2u32.saturating_pow(times));
    short_runs.checked_sub(2).map_or(Duration::ZERO, doubled).min(LONGEST_DELAY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_five_minutes() {
        let seconds = [0, 1, 2, 3, 4, 7, 8, u32::MAX].map(|runs| delay(runs).as_secs());
        assert_eq!(seconds, [0, 0, 5, 10, 20, 160, 300, 300]);
    }

    #[test]
    fn a_long_run_or_a_requested_reboot_ends_the_streak() {
        const SECOND: u64 = 1_000_000_000;
        let record = Record { started_ns: 100 * SECOND, short_runs: 4, ..Default::default() };
        assert_eq!(short_runs(&record, 159 * SECOND), 5);
        assert_eq!(short_runs(&record, 160 * SECOND), 0);
        assert_eq!(short_runs(&Record { reboot_asked_at: Some(0), ..record }, 101 * SECOND), 0);
    }
}
