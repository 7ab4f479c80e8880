//! How long commands wait: the times that users type, and the deadlines that follow from them.

use std::time::{Duration, Instant};

use crate::output::Failure;

/// How long one request waits for an event. A restarted Toolstack is noticed soon after.
pub const POLL_MS: u64 = 10_000;

/// Reads a time such as `90`, `0.5s`, `5m` or `1h`. A bare number is in seconds.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    let time = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.filter(|time| *time <= YEAR)
        .ok_or("write a time of at most a year, such as 90, 0.5s, 5m or 1h")
}

/// When to give up a wait, if ever.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.map(|timeout| Instant::now() + timeout))
    }

    pub fn next_wait_ms(self) -> u64 {
        let left = |end: Instant| end.saturating_duration_since(Instant::now()).as_millis() as u64;
        self.0.map_or(POLL_MS, left).min(POLL_MS)
    }

    pub fn check(self) -> Result<(), Failure> {
        match self.0 {
            Some(end) if Instant::now() >= end => {
                Err(Failure { status: 124, message: Some("the time ran out".into()) })
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_with_or_without_a_unit() {
        assert_eq!(seconds("90"), Ok(Duration::from_secs(90)));
        assert_eq!(seconds("0.5s"), Ok(Duration::from_millis(500)));
        assert_eq!(seconds(" 5 m"), Ok(Duration::from_secs(300)));
        assert_eq!(seconds("1.5h"), seconds("1h 30m"));
        for bad in ["", "-1", "nan", "inf", "1e30", "2y", "soon"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }
}
