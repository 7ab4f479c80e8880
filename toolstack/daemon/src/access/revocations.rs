//! Admits clients, and reads, changes and saves the list of revocations.
//!
//! The list is on the disk, which is trusted to hold what was written to it but may lose it.
//! XenStore has a copy, so that a restarted Toolstack needs no BlkBack to let its clients in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use xoar_api::{Caller, ErrorKind, Fault, MAX_REVOCATIONS, RevocationList, Role, Route, is_key_id};
use xoar_guests::sync::Monitor;

use super::policy::{List, Now, Policy, Terms};
use super::rates::Rates;
use crate::error::{Error, Result};
use crate::state::file::{ListHeader, State};
use crate::state::volume::{RETRY, StateVolume};
use crate::vm::{Trouble, Vm};

/// This node has a child for each revoked key, and the list's terms as its value once none is missing.
const COPY: &str = "toolstack/revoked";
/// How long the first clients of a boot wait for the disk.
const FIRST_READING: Duration = Duration::from_secs(45);
/// How often the list's time is saved.
const SAVE_EVERY: Duration = Duration::from_secs(3600);

pub struct Access {
    vm: Arc<Vm>,
    disk: Arc<StateVolume>,
    /// The id of the authority's own key.
    authority: String,
    policy: Monitor<Policy>,
    rates: Rates,
}

impl Access {
    /// Starts from the image, and from what the Toolstack knew before its last restart.
    pub fn recall(vm: &Arc<Vm>, disk: &Arc<StateVolume>) -> anyhow::Result<Self> {
        let (mut store, settings) = (vm.store().connect()?, vm.settings());
        let mut policy = Policy::default();
        policy.revoked.extend(settings.clients.revoked.iter().cloned());
        if let Some(text) = store.read_text(COPY)? {
            policy.revoked.extend(store.directory(COPY)?);
            if let Some((valid_from, boot)) = text.split_once(' ') {
                let terms = Terms { valid_from_s: valid_from.parse()?, boot_s: boot.parse()? };
                policy.list = List::Known(terms);
            }
        }
        let authority = api_server::authority_key_id(&settings.tls)?;
        let (policy, rates) = (Monitor::new(policy), Rates::default());
        Ok(Self { vm: vm.clone(), disk: disk.clone(), authority, policy, rates })
    }

    /// Refuses a certificate that has expired, is revoked, or may be. It never waits for the disk.
    pub fn admit(&self, caller: &Caller) -> Result<Option<String>> {
        let now = self.clock_and_uptime()?;
        self.policy.lock().admit(caller, now)
    }

    /// Is asked for each request of a client that is admitted.
    pub fn authorize(&self, caller: &Caller, route: &Route) -> Result<()> {
        self.rates.count(caller, route.is_stream(), Instant::now())?;
        match caller.role {
            role if role >= route.role() => Ok(()),
            Role::Operator => Err(Error::NotForOperators),
            _ => Err(Error::ReadOnly),
        }
    }

    /// Spares the clients that come just after a boot a refusal.
    pub fn await_first_reading(&self) {
        let is_read = |policy: &Policy| (!matches!(policy.list, List::Pending)).then_some(());
        self.policy.wait_for(Instant::now() + FIRST_READING, is_read);
    }

    /// Returns the header of this authority's list, if the disk has one.
    fn header<'a>(&self, saved: &'a State) -> Option<&'a ListHeader> {
        let is_own = |it: &&ListHeader| it.authority.iter().all(|id| *id == self.authority);
        saved.list.as_ref().filter(is_own)
    }

    /// Takes effect at once, whatever the disk and XenStore do.
    fn shut_out<'a>(&self, keys: impl IntoIterator<Item = &'a String>) -> Result<()> {
        let mut policy = self.policy.lock();
        let new =
            Vec::from_iter(keys.into_iter().filter(|key| policy.revoked.insert((*key).clone())));
        drop(policy);
        let mut store = self.vm.store().connect()?;
        Ok(new.iter().try_for_each(|key| store.mkdir(&format!("{COPY}/{key}")))?)
    }

    fn set_terms(&self, terms: Terms) -> Result<()> {
        self.policy.update(|policy| policy.list = List::Known(terms));
        Ok(self
            .vm
            .store()
            .connect()?
            .write(COPY, format!("{} {}", terms.valid_from_s, terms.boot_s))?)
    }

    /// Remembers why there is no list, and returns the same failure.
    fn cannot_learn(&self, why: Error) -> Error {
        let why = Arc::new(why);
        self.policy.update(|policy| {
            if !matches!(policy.list, List::Known(_)) {
                policy.list = List::Unknown(why.clone());
            }
        });
        Error::Shared(why)
    }

    fn clock_and_uptime(&self) -> Result<Now> {
        let host = self.vm.xen().host()?;
        let [clock_s, uptime_s] = [host.wallclock_ns, host.uptime_ns].map(|ns| ns / 1_000_000_000);
        Ok(Now { clock_s, uptime_s })
    }

    /// Reads the list, and then keeps the disk up to date with it for good.
    pub fn keep_list_on_disk(&self) -> ! {
        let mut trouble = Trouble::default();
        loop {
            let is_known = self.policy.lock().terms().is_ok();
            let outcome = if is_known {
                self.policy.wait_for(Instant::now() + SAVE_EVERY, |it| it.unsaved.then_some(()));
                self.save_revocations()
            } else {
                self.learn_revocations().map_err(|error| self.cannot_learn(error))
            };
            if let Err(error) = outcome {
                trouble.report(format!("the list of revocations: {error}"));
                std::thread::sleep(RETRY);
            }
        }
    }

    fn learn_revocations(&self) -> Result<()> {
        let found =
            self.disk.read(|saved| Some((self.header(saved)?.clone(), saved.revoked.clone())))?;
        let (header, keys) = found.ok_or(Error::NoListOnDisk)?;
        self.shut_out(&keys)?;
        if self.policy.lock().terms().is_ok() {
            return Ok(());
        }
        self.set_terms(Terms::new(header.valid_from_s, header.time_s, self.clock_and_uptime()?))
    }

    fn save_revocations(&self) -> Result<()> {
        let outcome = self.disk.change(|saved| {
            self.policy.lock().unsaved = false;
            // The disk's own keys may not have been read yet.
            if self.header(saved).is_some() {
                self.shut_out(&saved.revoked)?;
            }
            self.put_list(saved, self.list()?);
            Ok(())
        });
        outcome.inspect_err(|_| self.policy.update(|policy| policy.unsaved = true))
    }

    fn put_list(&self, saved: &mut State, list: RevocationList) {
        let RevocationList { revoked, valid_from_s, time_s } = list;
        let authority = Some(self.authority.clone());
        (saved.revoked, saved.list) =
            (revoked, Some(ListHeader { authority, valid_from_s, time_s }));
    }

    pub fn list(&self) -> Result<RevocationList> {
        let (now, policy) = (self.clock_and_uptime()?, self.policy.lock());
        let terms = policy.terms()?;
        let (valid_from_s, time_s) = (terms.valid_from_s, terms.time_s(now));
        Ok(RevocationList { revoked: policy.revoked.clone(), valid_from_s, time_s })
    }

    /// Takes the authority's revocations and its time. It waits for the disk only to start a list.
    pub fn merge(&self, caller: &Caller, given: RevocationList) -> Result<RevocationList> {
        if !caller.is_authority {
            return Err(Error::NotTheAuthority);
        }
        given.revoked.iter().try_for_each(|key| self.check_revocable(key))?;
        let now = self.clock_and_uptime()?;
        self.shut_out(&given.revoked)?;
        if self.policy.lock().terms().is_err() {
            self.start_list(&given).map_err(|error| self.cannot_learn(error))?;
        }
        let valid_from_s = self.policy.lock().terms()?.valid_from_s;
        self.set_terms(Terms::new(valid_from_s, given.time_s, now))?;
        self.policy.update(|policy| policy.unsaved = true);
        self.list()
    }

    /// A list that is on the disk after all stays.
    fn start_list(&self, given: &RevocationList) -> Result<()> {
        let policy = self.policy.lock();
        let is_silent = match &policy.list {
            List::Unknown(why) => why.kind() == ErrorKind::Timeout,
            list => matches!(list, List::Pending),
        };
        // Each of the authority's commands would wait for a BlkBack that does not answer.
        if is_silent {
            return policy.terms().map(drop);
        }
        let revoked = policy.revoked.clone();
        drop(policy);
        self.disk.change(|saved| {
            if self.header(saved).is_none() {
                self.put_list(saved, RevocationList { revoked, ..*given });
            }
            Ok(())
        })?;
        self.learn_revocations()
    }

    fn check_revocable(&self, key: &str) -> Result<()> {
        if !is_key_id(key) {
            return Err(Error::BadKeyId);
        }
        if key == self.authority {
            return Err(Error::RevokingAuthority);
        }
        Ok(())
    }

    pub fn revoke(&self, caller: &Caller, key: String) -> Result<()> {
        self.check_revocable(&key)?;
        if key == caller.key_id {
            return Err(Error::RevokingItself);
        }
        let policy = self.policy.lock();
        if policy.revoked.len() >= MAX_REVOCATIONS && !policy.revoked.contains(&key) {
            return Err(Error::TooManyRevocations);
        }
        drop(policy);
        self.shut_out([&key])?;
        let saved = self.save_revocations();
        saved.map_err(|error| error.about("the key is shut out, but that is not on the disk yet"))
    }
}
