//! Reads, changes and saves the list of revocations.
//!
//! The list is on the disk, which is trusted to hold what was written to it but may lose it.
//! XenStore has a copy, so that a restarted Toolstack needs no BlkBack to let its clients in.

use std::time::{Duration, Instant};

use linux_agent::log;
use serde::{Deserialize, Serialize};
use xoar_api::{Caller, ErrorKind, MAX_REVOCATIONS, RevocationList, is_key_id};

use super::{Access, List, State, Terms};
use crate::Toolstack;
use crate::error::{Result, refusal};
use crate::kept::{Kept, RETRY};
use crate::store::Store;
use crate::sync::Monitor;

/// Has a child for each revoked key, and the list's terms as its value once none is missing.
const COPY: &str = "toolstack/revoked";
/// How long the first clients of a boot wait for the disk.
const FIRST_READING: Duration = Duration::from_secs(45);
/// How often the list's time is saved.
const SAVE_EVERY: Duration = Duration::from_secs(3600);

/// What the disk holds of a list beside its keys. [`RevocationList`] explains the times.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ListHeader {
    /// The id of the authority's key. Format 1 does not name it.
    authority: Option<String>,
    valid_from_s: u64,
    time_s: u64,
}

impl Access {
    /// Starts from the image, and from what the Toolstack knew before its last restart.
    pub fn recall(store: &mut Store, settings: &vm_settings::Toolstack) -> anyhow::Result<Self> {
        let mut state = State::default();
        state.revoked.extend(settings.clients.revoked.iter().cloned());
        if let Some(text) = store.read_text(COPY)? {
            state.revoked.extend(store.directory(COPY)?);
            if let Some((valid_from, boot)) = text.split_once(' ') {
                let terms = Terms { valid_from_s: valid_from.parse()?, boot_s: boot.parse()? };
                state.list = List::Known(terms);
            }
        }
        let authority = crate::https::authority_key_id(&settings.tls)?;
        Ok(Self { authority, state: Monitor::new(state), rates: Default::default() })
    }

    /// Spares the clients that come just after a boot a refusal.
    pub fn await_first_reading(&self) {
        let is_read = |state: &State| (!matches!(state.list, List::Pending)).then_some(());
        self.state.wait_for(Instant::now() + FIRST_READING, is_read);
    }

    /// The header of this authority's list, if the disk has one.
    fn header<'a>(&self, kept: &'a Kept) -> Option<&'a ListHeader> {
        let is_own = |it: &&ListHeader| it.authority.iter().all(|id| *id == self.authority);
        kept.list.as_ref().filter(is_own)
    }

    /// Takes effect at once, whatever the disk and XenStore do.
    fn shut_out<'a>(&self, keys: impl IntoIterator<Item = &'a String>) -> Result<()> {
        let mut state = self.state.lock();
        let new =
            Vec::from_iter(keys.into_iter().filter(|key| state.revoked.insert((*key).clone())));
        drop(state);
        let mut store = Store::open()?;
        Ok(new.iter().try_for_each(|key| store.mkdir(&format!("{COPY}/{key}")))?)
    }

    fn set_terms(&self, terms: Terms) -> Result<()> {
        self.state.update(|state| state.list = List::Known(terms));
        Ok(Store::open()?.write(COPY, format!("{} {}", terms.valid_from_s, terms.boot_s))?)
    }

    fn cannot_learn(&self, why: &crate::error::Error) {
        self.state.update(|state| {
            if !matches!(state.list, List::Known(_)) {
                state.list = List::Unknown(why.clone());
            }
        });
    }
}

impl Toolstack {
    /// Reads the list, and then keeps the disk up to date with it for good.
    pub fn keep_revocations(&self) -> ! {
        let (state, mut trouble) = (&self.access.state, String::new());
        loop {
            let is_known = state.lock().terms().is_ok();
            let outcome = if is_known {
                state.wait_for(Instant::now() + SAVE_EVERY, |state| state.unsaved.then_some(()));
                self.save_revocations()
            } else {
                self.learn_revocations().inspect_err(|error| self.access.cannot_learn(error))
            };
            if let Err(error) = outcome {
                if std::mem::replace(&mut trouble, error.to_string()) != trouble {
                    log!("the list of revocations: {error}");
                }
                std::thread::sleep(RETRY);
            }
        }
    }

    fn learn_revocations(&self) -> Result<()> {
        let found =
            self.with_kept(|kept| Some((self.access.header(kept)?.clone(), kept.revoked.clone())))?;
        let (header, keys) = found.ok_or_else(|| {
            let fix =
                "any command with that folder starts one, or `xoar volume init` on a blank disk";
            refusal!(NotFound, "the disk has no list; {fix}")
        })?;
        self.access.shut_out(&keys)?;
        if self.access.state.lock().terms().is_ok() {
            return Ok(());
        }
        self.access.set_terms(Terms::new(
            header.valid_from_s,
            header.time_s,
            self.clock_and_uptime()?,
        ))
    }

    fn save_revocations(&self) -> Result<()> {
        let saved = self.change_kept(|kept| {
            self.access.state.lock().unsaved = false;
            // The disk's own keys may not have been read yet.
            if self.access.header(kept).is_some() {
                self.access.shut_out(&kept.revoked)?;
            }
            self.put_list(kept, self.revocation_list()?);
            Ok(())
        });
        saved.inspect_err(|_| self.access.state.update(|state| state.unsaved = true))
    }

    fn put_list(&self, kept: &mut Kept, list: RevocationList) {
        let RevocationList { revoked, valid_from_s, time_s } = list;
        let authority = Some(self.access.authority.clone());
        (kept.revoked, kept.list) = (revoked, Some(ListHeader { authority, valid_from_s, time_s }));
    }

    pub fn revocation_list(&self) -> Result<RevocationList> {
        let (now, state) = (self.clock_and_uptime()?, self.access.state.lock());
        let terms = state.terms()?;
        let (valid_from_s, time_s) = (terms.valid_from_s, terms.time_s(now));
        Ok(RevocationList { revoked: state.revoked.clone(), valid_from_s, time_s })
    }

    /// Takes the authority's revocations and its time. It waits for the disk only to start a list.
    pub fn merge_revocations(
        &self,
        caller: &Caller,
        given: RevocationList,
    ) -> Result<RevocationList> {
        if !caller.is_authority {
            return Err(refusal!(Forbidden, "this takes the authority's own key, which is ca.key"));
        }
        given.revoked.iter().try_for_each(|key| self.check_revocable(key))?;
        let now = self.clock_and_uptime()?;
        self.access.shut_out(&given.revoked)?;
        if self.access.state.lock().terms().is_err() {
            self.start_list(&given).inspect_err(|error| self.access.cannot_learn(error))?;
        }
        let valid_from_s = self.access.state.lock().terms()?.valid_from_s;
        self.access.set_terms(Terms::new(valid_from_s, given.time_s, now))?;
        self.access.state.update(|state| state.unsaved = true);
        self.revocation_list()
    }

    /// A list that is on the disk after all stays.
    fn start_list(&self, given: &RevocationList) -> Result<()> {
        let state = self.access.state.lock();
        let is_silent = match &state.list {
            List::Unknown(why) => why.kind() == ErrorKind::Timeout,
            list => matches!(list, List::Pending),
        };
        // Each of the authority's commands would wait for a BlkBack that does not answer.
        if is_silent {
            return state.terms().map(drop);
        }
        let revoked = state.revoked.clone();
        drop(state);
        self.change_kept(|kept| {
            if self.access.header(kept).is_none() {
                self.put_list(kept, RevocationList { revoked, ..*given });
            }
            Ok(())
        })?;
        self.learn_revocations()
    }

    fn check_revocable(&self, key: &str) -> Result<()> {
        if !is_key_id(key) {
            return Err(refusal!(Invalid, "a key id is 64 hexadecimal digits in lower case"));
        }
        if key == self.access.authority {
            let fix = "boot an image with a new authority";
            return Err(refusal!(Conflict, "the authority's own key cannot be revoked; {fix}"));
        }
        Ok(())
    }

    pub fn revoke(&self, caller: &Caller, key: String) -> Result<()> {
        self.check_revocable(&key)?;
        if key == caller.key_id {
            return Err(refusal!(Conflict, "a certificate cannot revoke itself; rotate it"));
        }
        let state = self.access.state.lock();
        if state.revoked.len() >= MAX_REVOCATIONS && !state.revoked.contains(&key) {
            let fix =
                "revoke it with the authority's folder, or boot an image with a new authority";
            return Err(refusal!(Exhausted, "{MAX_REVOCATIONS} keys are revoked; {fix}"));
        }
        drop(state);
        self.access.shut_out([&key])?;
        let saved = self.save_revocations();
        saved.map_err(|error| error.about("the key is shut out, but that is not on the disk yet"))
    }
}
