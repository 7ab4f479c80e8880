//! Decides whether a client is let in, once TLS has shown that this Toolstack's authority signed
//! its certificate. That depends on its expiry, and on the keys that are revoked.
//!
//! A disk that has no list of revocations may have lost one, so only the authority starts a list,
//! and nobody else is let in without one. Any administrator can set the host's clock, so the clock
//! can end a certificate but cannot bring one back.

use std::collections::BTreeSet;
use std::sync::Arc;

use xoar_api::{Caller, utc};

use crate::error::{Error, RENEW, Result};

/// How long before its end a certificate's client is warned.
const WARNING_SECONDS: u64 = 30 * 86_400;

#[derive(Default)]
pub struct Policy {
    /// The keys in the image, on the disk, and revoked in this boot.
    pub revoked: BTreeSet<String>,
    pub list: List,
    /// The disk lacks something that is here.
    pub unsaved: bool,
}

#[derive(Default)]
pub enum List {
    /// The disk is being read.
    #[default]
    Pending,
    /// There is none, or it cannot be read, for this reason.
    Unknown(Arc<Error>),
    Known(Terms),
}

#[derive(Clone, Copy)]
pub struct Terms {
    pub valid_from_s: u64,
    /// The authority's time, less the host's uptime.
    pub boot_s: i64,
}

impl Terms {
    pub fn new(valid_from_s: u64, time_s: u64, now: Now) -> Self {
        let time_s = i64::try_from(time_s).unwrap_or(i64::MAX);
        Self { valid_from_s, boot_s: time_s.saturating_sub_unsigned(now.uptime_s) }
    }

    /// Returns the least that the time can be.
    pub fn time_s(self, now: Now) -> u64 {
        now.uptime_s.saturating_add_signed(self.boot_s)
    }
}

/// Xen's clock, which can be set, and its uptime, which cannot.
#[derive(Clone, Copy)]
pub struct Now {
    pub clock_s: u64,
    pub uptime_s: u64,
}

impl Policy {
    pub fn terms(&self) -> Result<Terms> {
        let why = match &self.list {
            List::Known(terms) => return Ok(*terms),
            List::Pending => Error::ListPending.into(),
            List::Unknown(why) => why.clone(),
        };
        Err(Error::NoRevocations(why))
    }

    /// Returns the warning for a certificate that is near its end.
    pub fn admit(&self, caller: &Caller, now: Now) -> Result<Option<String>> {
        if caller.is_authority {
            return Ok(None);
        }
        if self.revoked.contains(&caller.key_id) {
            return Err(Error::Revoked);
        }
        let terms = self.terms()?;
        if caller.issued_s < terms.valid_from_s {
            return Err(Error::OlderThanList(terms.valid_from_s));
        }
        let time = now.clock_s.max(terms.time_s(now));
        match caller.expires_s {
            Some(end) if time > end => Err(Error::Expired { end_s: end, now_s: time }),
            Some(end) if end - time < WARNING_SECONDS => {
                Ok(Some(format!("this certificate expires at {}; {RENEW}", utc(end))))
            }
            _ => Ok(None),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use xoar_api::ErrorKind::{self, Expired, Forbidden, Unavailable};
    use xoar_api::{Fault, Role};

    const YEAR: u64 = 365 * 86_400;
    const TODAY: u64 = 56 * YEAR;
    const BOOT: Now = Now { clock_s: TODAY, uptime_s: 10 };

    pub fn caller(key: &str) -> Caller {
        let (issued_s, expires_s) = (TODAY, Some(TODAY + YEAR));
        let is_authority = key == "authority";
        Caller { key_id: key.into(), role: Role::Admin, is_authority, issued_s, expires_s }
    }

    fn state(list: List) -> Policy {
        Policy { revoked: ["old".into()].into(), list, unsaved: false }
    }

    fn verdict(state: &Policy, caller: &Caller, now: Now) -> Option<ErrorKind> {
        state.admit(caller, now).err().map(|error| error.kind())
    }

    #[test]
    fn without_a_list_only_the_authority_gets_in() {
        let verdicts = |list| {
            let state = state(list);
            ["authority", "old", "admin"].map(|key| verdict(&state, &caller(key), BOOT))
        };
        for list in [List::Pending, List::Unknown(Error::NoListOnDisk.into())] {
            assert_eq!(verdicts(list), [None, Some(Forbidden), Some(Unavailable)]);
        }
        assert_eq!(verdicts(List::Known(Terms::new(0, 0, BOOT))), [None, Some(Forbidden), None]);
        let restarted = List::Known(Terms::new(TODAY + 1, TODAY, BOOT));
        assert_eq!(verdicts(restarted), [None, Some(Forbidden), Some(Expired)]);
    }

    #[test]
    fn the_clock_ends_a_certificate_but_brings_none_back_and_never_stops_the_authority() {
        let (state, admin) = (state(List::Known(Terms::new(0, TODAY, BOOT))), caller("admin"));
        let ahead = Now { clock_s: TODAY + 2 * YEAR, ..BOOT };
        let set_back = Now { clock_s: 0, uptime_s: YEAR + 11 };
        for now in [ahead, set_back] {
            assert_eq!(verdict(&state, &admin, now), Some(Expired));
            assert_eq!(verdict(&state, &caller("authority"), now), None);
            assert_eq!(verdict(&state, &Caller { expires_s: None, ..caller("admin") }, now), None);
        }
        // A clock that is behind stops nobody, and one that was ahead leaves no trace.
        for clock_s in [0, TODAY] {
            assert_eq!(state.admit(&admin, Now { clock_s, ..BOOT }).unwrap(), None);
        }
        let late = Now { clock_s: TODAY + YEAR - 29 * 86_400, ..BOOT };
        assert!(state.admit(&admin, late).unwrap().unwrap().contains("expires at 2026-12-18"));
    }
}
