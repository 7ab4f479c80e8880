//! A vif's `rate=`, as `xl` reads it. The text is not trusted.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const DEFAULT_INTERVAL: Duration = Duration::from_millis(50);
const PREFIXES: [(&str, u64); 4] = [("G", 1_000_000_000), ("M", 1_000_000), ("K", 1000), ("", 1)];

/// How fast a guest may send. It is text in JSON and in XenStore.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rate {
    pub bytes_per_second: NonZeroU64,
    /// The guest can save up its credit for this long.
    pub interval: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRate {
    #[error("it is no whole number with G, M or K, then B for bytes or b for bits, then /s")]
    Speed,
    #[error("it is below one byte a second")]
    Zero,
    #[error("its interval is no whole number of s, ms or us, from 1 us to 4,294 s")]
    Interval,
}

/// Splits off a number. `xl` takes one with a leading 0 for octal, which nobody means here.
fn number(text: &str) -> Option<(u64, &str)> {
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let is_octal = digits.len() > 1 && digits.starts_with('0');
    Some((digits.parse().ok().filter(|_| !is_octal)?, unit))
}

fn bytes_per_second(text: &str) -> Option<u64> {
    let (count, unit) = number(text.strip_suffix("/s")?)?;
    let scaled = |(prefix, scale)| Some((count.checked_mul(scale), unit.strip_prefix(prefix)?));
    match PREFIXES.into_iter().find_map(scaled)? {
        (count, "B") => count,
        (count, "b") => Some(count? / 8),
        _ => None,
    }
}

fn interval(text: &str) -> Option<Duration> {
    let (count, unit) = number(text)?;
    let scale = match unit {
        "" | "s" => 1_000_000,
        "m" | "ms" => 1000,
        "u" | "us" => 1,
        _ => return None,
    };
    let is_in_range = |micros: &u64| (1..=u32::MAX.into()).contains(micros);
    count.checked_mul(scale).filter(is_in_range).map(Duration::from_micros)
}

impl FromStr for Rate {
    type Err = BadRate;

    fn from_str(text: &str) -> Result<Self, BadRate> {
        let (speed, interval) = match text.split_once('@') {
            Some((speed, period)) => (speed, interval(period).ok_or(BadRate::Interval)?),
            None => (text, DEFAULT_INTERVAL),
        };
        let speed = bytes_per_second(speed).ok_or(BadRate::Speed)?;
        Ok(Self { bytes_per_second: NonZeroU64::new(speed).ok_or(BadRate::Zero)?, interval })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let speed = self.bytes_per_second.get();
        let whole = PREFIXES.into_iter().find(|(_, scale)| speed.is_multiple_of(*scale));
        let (prefix, scale) = whole.unwrap_or(("", 1));
        write!(f, "{}{prefix}B/s", speed / scale)?;
        match self.interval.as_micros() {
            _ if self.interval == DEFAULT_INTERVAL => Ok(()),
            micros if micros.is_multiple_of(1000) => write!(f, "@{}ms", micros / 1000),
            micros => write!(f, "@{micros}us"),
        }
    }
}

impl TryFrom<String> for Rate {
    type Error = BadRate;

    fn try_from(text: String) -> Result<Self, BadRate> {
        text.parse()
    }
}

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        rate.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_means_what_it_means_to_xl_and_reads_back() {
        for (text, speed, micros) in [
            ("10Mb/s", 1_250_000, 50_000),
            ("250KB/s", 250_000, 50_000),
            ("1MB/s@20ms", 1_000_000, 20_000),
            ("25GB/s@7us", 25_000_000_000, 7),
            ("1Gb/s@2", 125_000_000, 2_000_000),
            ("9b/s@3m", 1, 3000),
        ] {
            let rate: Rate = text.parse().unwrap();
            assert_eq!((rate.bytes_per_second.get(), rate.interval.as_micros()), (speed, micros));
            assert_eq!(rate.to_string().parse(), Ok(rate));
        }
    }

    #[test]
    fn a_mistyped_rate_is_refused() {
        for text in ["", "10", "10Mb", "1.5Mb/s", "10mb/s", "010Mb/s", "99999999999999GB/s"] {
            assert_eq!(text.parse::<Rate>(), Err(BadRate::Speed), "{text}");
        }
        assert_eq!("7b/s".parse::<Rate>(), Err(BadRate::Zero));
        for text in ["1MB/s@", "1MB/s@0ms", "1MB/s@1h", "1MB/s@5000s"] {
            assert_eq!(text.parse::<Rate>(), Err(BadRate::Interval), "{text}");
        }
    }
}
