//! Which time a timeline shows, and its ticks. Times are in seconds since 1970. The database
//! writes the labels, since it knows the zone.

use serde::Deserialize;

use crate::{Database, Error};

/// The room on either side, as a share of the time that matters.
const MARGIN: f64 = 0.06;
const SHORTEST: f64 = 4.0;
const MOST_TICKS: f64 = 9.0;
const DAY: u32 = 86_400;

/// A unit with its seconds, the multiples of it that make a step, and the unit that steps start
/// from. Then the formats of a label and of what stands above it.
type Scale = (&'static str, u32, &'static [u32], &'static str, [&'static str; 2]);
const SCALES: [Scale; 6] = [
    ("second", 1, &[1, 2, 5, 10, 15, 30], "minute", ["HH24:MI:SS", "YYYY-MM-DD"]),
    ("minute", 60, &[1, 2, 5, 10, 15, 30], "hour", ["HH24:MI", "YYYY-MM-DD"]),
    ("hour", 3600, &[1, 2, 3, 6, 12], "day", ["HH24:MI", "YYYY-MM-DD"]),
    ("day", DAY, &[1, 2, 7, 14], "week", ["Mon FMDD", "YYYY"]),
    ("month", 30 * DAY, &[1, 2, 3, 6], "year", ["Mon", "YYYY"]),
    ("year", 365 * DAY, &[1, 2, 5, 10, 100, 1000], "decade", ["YYYY", ""]),
];

/// The ends of the time that was asked about. A missing one is open.
pub type Window = [Option<f64>; 2];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    pub start: f64,
    pub end: f64,
}

#[derive(Deserialize)]
pub struct Tick {
    pub at: f64,
    pub label: String,
    /// The day or the year.
    pub above: Option<String>,
}

impl Axis {
    /// Shows what of `first..last` is in the window. An end of the window that is outside those
    /// times is shown too, unless it is so far off that it would squeeze them.
    pub fn new((first, last): (f64, f64), [from, to]: Window) -> Self {
        let (mut start, mut end) = (first.max(from.unwrap_or(first)), last.min(to.unwrap_or(last)));
        if from == to {
            (start, end) = (first, last);
        } else if start >= end {
            (start, end) = (from.unwrap_or(first), to.unwrap_or(last));
        }
        let reach = 2.0 * (end - start).max(SHORTEST);
        let near = start - reach..=end + reach;
        for edge in [from, to].into_iter().flatten().filter(|edge| near.contains(edge)) {
            (start, end) = (start.min(edge), end.max(edge));
        }
        let margin = ((end - start) * MARGIN).max((SHORTEST - (end - start)) / 2.0);
        Self { start: start - margin, end: end + margin }
    }

    pub fn has(self, time: f64) -> bool {
        (self.start..=self.end).contains(&time)
    }

    /// How far along the axis a time is, from 0 to 100.
    pub fn percent(self, time: f64) -> f64 {
        ((time - self.start) / (self.end - self.start) * 100.0).clamp(0.0, 100.0)
    }

    pub fn ticks(self, database: &Database) -> Result<Vec<Tick>, Error> {
        let mut steps = SCALES.iter().flat_map(|scale| scale.2.iter().map(move |n| (scale, *n)));
        let fits = |(scale, n): &(&Scale, u32)| {
            f64::from(scale.1) * f64::from(*n) * MOST_TICKS >= self.end - self.start
        };
        let Some(((unit, _, _, origin, [label, above]), n)) = steps.find(fits) else {
            return Ok(Vec::new());
        };
        let (start, end, step) =
            (self.start.to_string(), self.end.to_string(), format!("{n} {unit}"));
        database.rows(
            "select extract(epoch from tick) as at, to_char(tick, $5) as label,
                 nullif(to_char(tick, $6), lag(to_char(tick, $6)) over (order by tick)) as above
             from to_timestamp($1::float8) first, to_timestamp($2::float8) last,
                 generate_series(date_trunc($4, first), last, $3::interval) tick
             where tick between first + (last - first) / 40 and last - (last - first) / 40
             order by tick",
            &[&*start, &end, &step, origin, label, above].map(Some),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(events: (f64, f64), window: Window) -> (f64, f64) {
        let Axis { start, end } = Axis::new(events, window);
        (start.round(), end.round())
    }

    #[test]
    fn neither_a_long_period_nor_a_long_window_squeezes_the_other() {
        assert_eq!(shown((0.0, 1e7), [Some(500.0), Some(600.0)]), (494.0, 606.0));
        assert_eq!(shown((500.0, 600.0), [Some(-1e7), Some(1e7)]), (494.0, 606.0));
        assert_eq!(shown((550.0, 600.0), [Some(500.0), None]), (494.0, 606.0));
        assert_eq!(shown((500.0, 600.0), [Some(510.0); 2]), (494.0, 606.0));
        assert_eq!(shown((0.0, 500.0), [Some(500.0), Some(600.0)]), (494.0, 606.0));
        assert_eq!(shown((500.0, 500.0), [None; 2]), (498.0, 502.0));
    }
}
