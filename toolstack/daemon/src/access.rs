//! Decides what a client may do, once TLS has shown that this Toolstack's authority signed its
//! certificate: by its role, its rate, and the keys that are revoked.
//!
//! Revocations are on the disk. XenStore has a copy, so that a restarted Toolstack needs no BlkBack
//! to let its administrator in.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use xoar_api::{Caller, MAX_REVOCATIONS, Rate, Role, Route, is_key_id};

use crate::Toolstack;
use crate::error::{Result, refusal};
use crate::store::Store;
use crate::sync::Monitor;

/// Has a child for each revoked key, and the value [`WHOLE`] once none is missing.
const COPY: &str = "toolstack/revoked";
const WHOLE: &str = "all";

#[derive(Default)]
enum Revoked {
    /// The disk is being read.
    #[default]
    Pending,
    /// It cannot be read, for this reason.
    Unknown(String),
    Known(BTreeSet<String>),
}

#[derive(Default)]
pub struct Access {
    revoked: Monitor<Revoked>,
    /// By key: when the requests so far would have been sent at a steady rate.
    due: Monitor<BTreeMap<String, Instant>>,
}

impl Access {
    /// Starts from what the Toolstack's last life knew.
    pub fn recall(store: &mut Store) -> Result<Self> {
        let access = Self::default();
        if store.read_text(COPY)?.as_deref() == Some(WHOLE) {
            *access.revoked.lock() = Revoked::Known(store.directory(COPY)?.into_iter().collect());
        }
        Ok(access)
    }

    pub fn knows_revocations(&self) -> bool {
        matches!(*self.revoked.lock(), Revoked::Known(_))
    }

    /// Takes what the disk holds.
    pub fn learn(&self, keys: &BTreeSet<String>) -> Result<()> {
        let mut store = Store::open()?;
        keys.iter().try_for_each(|key| store.mkdir(&format!("{COPY}/{key}")))?;
        store.write(COPY, WHOLE)?;
        // The copy also has those that were revoked while the disk was away.
        let all = store.directory(COPY)?.into_iter().collect();
        self.revoked.update(|revoked| *revoked = Revoked::Known(all));
        Ok(())
    }

    pub fn cannot_learn(&self, why: String) {
        self.revoked.update(|revoked| *revoked = Revoked::Unknown(why));
    }

    /// Also beyond what the disk holds. Keys that are not known yet come with XenStore's copy.
    fn shut_out(&self, key: String) {
        if let Revoked::Known(keys) = &mut *self.revoked.lock() {
            keys.insert(key);
        }
    }

    fn admit(&self, key: &String, image: &vm_settings::Clients) -> Result<()> {
        let revoked = self.revoked.lock_when(|revoked| !matches!(revoked, Revoked::Pending));
        let on_disk = matches!(&*revoked, Revoked::Known(keys) if keys.contains(key));
        match &*revoked {
            _ if on_disk || image.revoked.contains(key) => {
                Err(refusal!(Forbidden, "this certificate has been revoked; ask for a new one"))
            }
            Revoked::Unknown(why) if image.admin.as_ref() != Some(key) => Err(refusal!(
                Unavailable,
                "only the administrator of the host's image is let in, \
                 until the revocations can be read: {why}"
            )),
            _ => Ok(()),
        }
    }

    fn count_request(&self, key: &str, rate: Rate, now: Instant) -> Result<()> {
        let step = Duration::from_secs(1) / rate.per_second;
        let mut all = self.due.lock();
        all.retain(|_, due| *due > now);
        let due = all.entry(key.into()).or_insert(now);
        if *due - now >= step * rate.burst {
            let Rate { per_second, burst } = rate;
            return Err(refusal!(
                TooMany,
                "this certificate may send {per_second} requests a second, or {burst} at once"
            ));
        }
        *due += step;
        Ok(())
    }
}

impl Toolstack {
    /// Refuses a certificate that is revoked, or may be.
    pub fn admit(&self, caller: &Caller) -> Result<()> {
        self.access.admit(&caller.key_id, &self.settings.service.clients)
    }

    /// Asked for each request, so that a revocation also reaches connections that are open.
    pub fn authorize(&self, caller: &Caller, route: &Route) -> Result<()> {
        self.admit(caller)?;
        self.access.count_request(&caller.key_id, caller.role.rate(), Instant::now())?;
        if caller.role == Role::ReadOnly && route.role() == Role::Admin {
            return Err(refusal!(Forbidden, "this certificate is read-only"));
        }
        Ok(())
    }

    pub fn revocations(&self) -> Result<BTreeSet<String>> {
        let mut keys = self.with_kept(|kept| kept.revoked.clone())?;
        keys.extend(self.settings.service.clients.revoked.iter().cloned());
        Ok(keys)
    }

    pub fn revoke(&self, caller: &Caller, key: String) -> Result<()> {
        if !is_key_id(&key) {
            return Err(refusal!(Invalid, "a key id is 64 hexadecimal digits in lower case"));
        }
        if key == caller.key_id {
            return Err(refusal!(Conflict, "a certificate cannot revoke itself; rotate it"));
        }
        let copy = format!("{COPY}/{key}");
        let saved = self.change_kept(|kept| {
            kept.revoked.insert(key.clone());
            if kept.revoked.len() > MAX_REVOCATIONS {
                let fix = "boot an image with a new authority";
                return Err(refusal!(Exhausted, "{MAX_REVOCATIONS} keys are revoked; {fix}"));
            }
            Ok(())
        });
        // A key that has leaked is shut out also while the disk is blank or full.
        self.access.shut_out(key);
        Store::open()?.mkdir(&copy)?;
        saved.map_err(|error| error.about("the key is revoked only until the host boots again"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use xoar_api::ErrorKind;

    #[test]
    fn a_key_gets_its_burst_and_then_its_rate_whatever_others_send() {
        let (access, start) = (Access::default(), Instant::now());
        let rate = Rate { per_second: 10, burst: 30 };
        let served = |key, seconds| {
            let now = start + Duration::from_secs(seconds);
            (0..100).filter(|_| access.count_request(key, rate, now).is_ok()).count()
        };
        assert_eq!(
            [served("a", 0), served("b", 0), served("a", 1), served("a", 99)],
            [30, 30, 10, 30]
        );
    }

    #[test]
    fn a_key_is_shut_out_also_when_the_disk_has_no_room_for_it() {
        let image = vm_settings::Clients { admin: None, revoked: vec![] };
        let access = Access::default();
        let full = (0..MAX_REVOCATIONS).map(|number| number.to_string());
        *access.revoked.lock() = Revoked::Known(full.collect());
        access.shut_out("leaked".into());
        let refusal = access.admit(&"leaked".into(), &image).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Forbidden);
    }

    #[test]
    fn without_the_disk_only_the_administrator_of_the_image_gets_in() {
        let image = vm_settings::Clients { admin: Some("own".into()), revoked: vec!["old".into()] };
        let access = Access::default();
        let verdicts = || {
            ["own", "old", "other"]
                .map(|key| access.admit(&key.into(), &image).err().map(|e| e.kind()))
        };
        access.cannot_learn("no disk".into());
        assert_eq!(verdicts(), [None, Some(ErrorKind::Forbidden), Some(ErrorKind::Unavailable)]);
        *access.revoked.lock() = Revoked::Known(["own".into()].into());
        assert_eq!(verdicts(), [Some(ErrorKind::Forbidden), Some(ErrorKind::Forbidden), None]);
    }
}
