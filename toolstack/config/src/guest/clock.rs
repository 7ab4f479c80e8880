//! How far a guest's clock is from UTC. A host has no time zone, so the config brings its own.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::reader::Reader;
use crate::unsupported::Verdict;
use crate::{Diagnostic, quoted};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Clock {
    /// The zone whose local time the clock shows, as a POSIX `TZ` rule.
    pub zone: Option<String>,
    /// `rtc_timeoffset`, in seconds. It comes on top of the zone's offset.
    pub offset: i32,
}

impl Clock {
    /// Whether the text is such a rule.
    pub(crate) fn is_rule(text: &str) -> bool {
        TimeZone::posix(text).is_ok()
    }

    /// Returns how many seconds the clock is ahead of UTC at that Unix time.
    pub fn offset_at(&self, unix_seconds: i64) -> i32 {
        let zone = self.zone.as_deref().and_then(|rule| TimeZone::posix(rule).ok());
        let now = Timestamp::from_second(unix_seconds).unwrap_or_default();
        self.offset.saturating_add(zone.map_or(0, |zone| zone.to_offset(now).seconds()))
    }

    /// Returns the keys and values that read as this clock.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let zone = |rule: &String| [("localtime", "1".into()), ("timezone", quoted(rule))];
        let offset = (self.offset != 0).then(|| ("rtc_timeoffset", self.offset.to_string()));
        self.zone.iter().flat_map(zone).chain(offset).collect()
    }
}

impl Reader {
    pub(super) fn clock(&mut self) -> Result<(), Diagnostic> {
        if let Some(text) = self.settings.text("rtc_timeoffset")? {
            let help = "write whole seconds, such as 3600 or -18000";
            let refuse = |_| text.span.error("`rtc_timeoffset` is not a number", help);
            self.guest.clock.offset = text.trim().parse().map_err(refuse)?;
        }
        let zone = self.settings.text("timezone")?;
        match (self.flag("localtime")?.filter(|on| on.value), zone) {
            (Some(_), Some(zone)) if Clock::is_rule(&zone) => {
                self.guest.clock.zone = Some(zone.value)
            }
            (Some(_), Some(zone)) => {
                let help =
                    "the host knows no zone by name; write a rule such as EST5EDT,M3.2.0,M11.1.0";
                return Err(zone.span.error("`timezone` is no POSIX rule", help));
            }
            (Some(on), None) => {
                self.note(Verdict::passed_over("localtime", "add `timezone`"), &on.span)
            }
            (None, Some(zone)) => {
                self.note(Verdict::passed_over("timezone", "add localtime = 1"), &zone.span)
            }
            (None, None) => {}
        }
        Ok(())
    }
}
