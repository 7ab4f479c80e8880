//! Follows Xen's list of changed domains, and keeps the names of the guests that need a look.
//!
//! All domains are listed once, at the start. From then on the work is in proportion to the
//! changes, and not to the number of guests. Xen is trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use xen_abi::{Class, DomId, Errno, Info, sys};
use xoar_config::{GATE_PREFIX, QEMU_PREFIX, split_private_name};

use crate::domain::Domain;
use crate::error::Result;
use crate::host::Hypervisor;

pub struct Changes {
    toolstack: DomId,
    /// The Toolstack's sealed domains, whether or not they have a record.
    owned: BTreeMap<DomId, Owned>,
    by_guest: BTreeMap<String, BTreeSet<DomId>>,
    /// Xen has reported these as changed, and has not yet been asked about them.
    unread: BTreeSet<DomId>,
    /// The guests that need a look.
    due: BTreeSet<String>,
    /// The guests that need one at a certain time, by time and by name.
    timers: BTreeSet<(Instant, String)>,
    timer_of: BTreeMap<String, Instant>,
}

struct Owned {
    domain: Domain,
    /// The name of the guest that the domain is, or that it serves alone.
    guest: String,
    is_qemu: bool,
}

impl Changes {
    /// At first, every guest that has a domain needs a look.
    pub fn start(xen: &dyn Hypervisor, toolstack: DomId) -> Result<Self> {
        let (owned, by_guest, unread, due, timers, timer_of) = Default::default();
        let mut changes = Self { toolstack, owned, by_guest, unread, due, timers, timer_of };
        xen.take_changed()?;
        xen.list()?.iter().for_each(|info| changes.update(info.domid, Some(info)));
        Ok(changes)
    }

    pub fn refresh(&mut self, xen: &dyn Hypervisor) -> Result<()> {
        self.unread.extend(xen.take_changed()?);
        while let Some(&id) = self.unread.first() {
            match xen.info(id) {
                Ok(info) => self.update(id, Some(&info)),
                Err(Errno::ESRCH) => self.update(id, None),
                Err(errno) => return Err(errno.into()),
            }
            self.unread.remove(&id);
        }
        Ok(())
    }

    fn update(&mut self, id: DomId, info: Option<&Info>) {
        if let Some(Owned { guest, .. }) = self.owned.remove(&id) {
            let ids = self.by_guest.entry(guest.clone()).or_default();
            if ids.remove(&id) && ids.is_empty() {
                self.by_guest.remove(&guest);
            }
            self.due.insert(guest);
        }
        // Until a domain is sealed or handed over, it is the Builder's to destroy.
        let is_built = |it: &Info| it.is(sys::XOAR_STATE_sealed | sys::XOAR_STATE_handed_over);
        let is_ours = |it: &&Info| it.owner() == Some(self.toolstack) && is_built(it);
        if let Some(info) = info.filter(is_ours) {
            let helped =
                [QEMU_PREFIX, GATE_PREFIX].iter().find_map(|it| info.name().strip_prefix(it));
            let helped = helped.or(split_private_name(info.name()).map(|(guest, _)| guest));
            let guest = helped.unwrap_or(info.name()).to_owned();
            self.by_guest.entry(guest.clone()).or_default().insert(id);
            self.due.insert(guest.clone());
            let is_qemu = info.class() == Class::Qemu;
            self.owned.insert(id, Owned { domain: info.into(), guest, is_qemu });
        }
    }

    /// Returns the domains that Xen knows by a guest's name, with any QemuVM.
    pub fn domains_of(&self, guest: &str) -> Vec<Domain> {
        self.owned_by(guest).map(|owned| owned.domain).collect()
    }

    /// Names the guest that a domain is, or serves.
    pub fn guest_of(&self, id: DomId) -> Option<String> {
        self.owned.get(&id).map(|owned| owned.guest.clone())
    }

    /// Finds a QemuVM by its own name or domain id.
    pub fn find_qemu(&self, name_or_id: &str) -> Option<Domain> {
        let found = match name_or_id.strip_prefix(QEMU_PREFIX) {
            Some(guest) => self.owned_by(guest).filter(|it| it.is_qemu).max_by_key(|it| it.domain),
            None => self.owned.get(&name_or_id.parse().ok()?).filter(|it| it.is_qemu),
        };
        found.map(|owned| owned.domain)
    }

    fn owned_by(&self, guest: &str) -> impl Iterator<Item = &Owned> {
        self.by_guest.get(guest).into_iter().flatten().filter_map(|id| self.owned.get(id))
    }

    pub fn look_now(&mut self, guest: &str) {
        self.due.insert(guest.into());
    }

    /// Sets the guest's one timer, or clears it.
    pub fn look_at(&mut self, guest: &str, time: Option<Instant>) {
        if let Some(old) = self.timer_of.remove(guest) {
            self.timers.remove(&(old, guest.into()));
        }
        if let Some(time) = time {
            self.timer_of.insert(guest.into(), time);
            self.timers.insert((time, guest.into()));
        }
    }

    /// Takes the first guest that is due and that `lock` succeeds on.
    pub fn take_due<G>(
        &mut self,
        now: Instant,
        lock: impl Fn(&str) -> Option<G>,
    ) -> Option<(String, G)> {
        while let Some((_, guest)) = self.timers.first().filter(|(time, _)| *time <= now).cloned() {
            self.look_at(&guest, None);
            self.due.insert(guest);
        }
        let taken = self.due.iter().find_map(|guest| lock(guest).map(|it| (guest.clone(), it)))?;
        self.due.remove(&taken.0);
        Some(taken)
    }

    pub fn is_any_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|(time, _)| *time)
    }
}
