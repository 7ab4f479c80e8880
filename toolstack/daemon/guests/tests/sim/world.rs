//! A simulated host: Xen's domains, two NetBacks, a BlkBack, and guests that do as they are asked.
//! Its XenStore is the real one, with its rights and quotas.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use vm_settings::qemu::{ANSWER, Answer, Numbered, REQUEST, Request};
use xen_abi::{Class, DOMID_INVALID, DomId, Errno, Info, Schedule, sys, text};
use xenstore_client::path::home;
use xenstore_harness::{Host, domain};
use xenstore_state::Role;
use xoar_guests::device::Slot;
use xoar_guests::domain::{is_live, is_paused};
use xoar_guests::handover::Entry;

pub const TOOLSTACK: DomId = 1;
/// It has the bridges `xenbr0` and `common`.
pub const NETBACK: DomId = 2;
/// It has the bridges `spare` and `common`.
pub const SPARE: DomId = 3;
pub const BLKBACK: DomId = 4;
/// The backends refuse a vif with this address.
pub const TAKEN_MAC: &str = "00:16:3e:ff:ff:ff";
/// A guest of this name does not suspend.
pub const DEAF: &str = "deaf";

const HOST_PAGES: u64 = 16 << 18;
/// All ids and serial numbers have four digits, so that every guest's paths are equally long.
const FIRST_ID: DomId = 1000;

pub struct World {
    pub store: Host,
    pub domains: BTreeMap<DomId, Info>,
    pub changed: BTreeSet<DomId>,
    pub uptime: Duration,
    pub free_pages: u64,
    /// These backends answer nothing, and unmap nothing.
    pub held: BTreeSet<DomId>,
    /// Xen refuses links to these, as if another Toolstack had just taken them.
    pub taken: BTreeSet<DomId>,
    /// How often each volume has been changed.
    pub changes: BTreeMap<String, u64>,
    /// The devices of each stored guest.
    pub stored: BTreeMap<String, BTreeSet<Slot>>,
    /// The configs of the stored guests that have been edited.
    pub edited: BTreeMap<String, String>,
    /// The volumes that launches have made, with their content.
    pub provided: BTreeMap<String, Vec<u8>>,
    pub ledger: BTreeMap<String, Entry>,
    pub is_ledger_damaged: bool,
    /// The requests of moves that QemuVMs have carried out.
    pub pc_steps: Vec<(u64, Request)>,
    /// Whether a seed may have been left, which the daemon would sweep up.
    pub has_leftovers: bool,
    /// The drives in which a QemuVM has been told to put a CD, or to have none.
    pub cds: BTreeMap<String, bool>,
    pub events: Vec<String>,
    /// What the Toolstack has had Xen record, each with its guest and its hash.
    pub notes: Vec<(DomId, String, String)>,
    /// What has been set for each domain's vCPUs. The host has the CPUs 0 to 3.
    pub schedules: BTreeMap<(DomId, u16), Schedule>,
    dying: BTreeSet<DomId>,
    built: u16,
}

impl World {
    pub fn new(store_heap: usize) -> Self {
        let (store, mut domains) = (Host::new(store_heap), BTreeMap::new());
        store.admit(TOOLSTACK, Role::Toolstack { host: true }, &[]);
        domains.insert(TOOLSTACK, new_info(TOOLSTACK, "toolstack", Class::Toolstack));
        for (id, name, class, bridges) in [
            (NETBACK, "netback", Class::NetBack, "xenbr0 common"),
            (SPARE, "spare", Class::NetBack, "spare common"),
            (BLKBACK, "blkback", Class::BlkBack, ""),
        ] {
            let mut peer = store.admit(id, Role::Service, &[TOOLSTACK]);
            peer.write("status/bridges", bridges).unwrap();
            ["backend/vif", "backend/vbd"].iter().for_each(|path| peer.mkdir(path).unwrap());
            let info = new_info(id, name, class);
            domains.insert(id, Info { nr_delegates: 1, delegates: [TOOLSTACK; _], ..info });
        }
        let (changed, uptime, held, taken, stored, events, dying, built) = Default::default();
        let (edited, provided, ledger, has_leftovers, cds) = Default::default();
        let free_pages = HOST_PAGES;
        Self {
            store,
            domains,
            changed,
            uptime,
            free_pages,
            held,
            taken,
            changes: BTreeMap::new(),
            stored,
            edited,
            provided,
            ledger,
            is_ledger_damaged: false,
            pc_steps: Vec::new(),
            has_leftovers,
            cds,
            events,
            schedules: BTreeMap::new(),
            notes: Vec::new(),
            dying,
            built,
        }
    }

    pub fn guests(&self) -> impl Iterator<Item = &Info> {
        self.domains.range(FIRST_ID..).map(|(_, info)| info)
    }

    pub fn named(&self, name: &str) -> Option<DomId> {
        let is_it = |info: &&Info| info.name() == name && !info.is(sys::XOAR_STATE_dying);
        self.guests().find(is_it).map(|info| info.domid)
    }

    /// Returns a domain that is about to change.
    pub fn change(&mut self, id: DomId) -> Result<&mut Info, Errno> {
        self.changed.insert(id);
        self.domains.get_mut(&id).ok_or(Errno::ESRCH)
    }

    pub fn build(&mut self, name: &str, class: Class, memory_mib: u32) -> Result<DomId, Errno> {
        if self.named(name).is_some() {
            return Err(Errno::EEXIST);
        }
        let id = FIRST_ID + self.built;
        self.built += 1;
        let mut info = new_info(id, name, class);
        info.state |= sys::XOAR_STATE_paused;
        (info.identity.owner, info.identity.memory_pages) = (TOOLSTACK, memory_mib << 8);
        self.free_pages -= u64::from(info.identity.memory_pages);
        self.domains.insert(id, info);
        self.changed.insert(id);
        // A store that is full says so when the Toolstack introduces the domain.
        let _ = self.store.store().admit(domain(id, Role::Guest { owner: TOOLSTACK }, &[]));
        Ok(id)
    }

    pub fn link(&mut self, client: DomId, service: DomId, group: &str) -> Result<(), Errno> {
        let backend = self.domains[&service];
        if self.taken.contains(&service)
            || backend.linked_guests > 0 && backend.group() != Some(group)
        {
            return Err(Errno::EXDEV);
        }
        let info = self.change(client)?;
        if !info.links().contains(&service) {
            info.links[usize::from(info.nr_links)] = service;
            info.nr_links += 1;
            let backend = self.domains.get_mut(&service).unwrap();
            (backend.group, backend.linked_guests) =
                (text::field(group)?, backend.linked_guests + 1);
            backend.state |= sys::XOAR_STATE_grouped;
        }
        Ok(())
    }

    pub fn unlink(&mut self, client: DomId, service: DomId) -> Result<(), Errno> {
        let info = self.change(client)?;
        let index = info.links().iter().position(|id| *id == service).ok_or(Errno::ENOENT)?;
        info.nr_links -= 1;
        info.links[index] = info.links[usize::from(info.nr_links)];
        self.domains.entry(service).and_modify(|backend| backend.linked_guests -= 1);
        Ok(())
    }

    pub fn resize(&mut self, id: DomId, pages: u32) -> Result<(), Errno> {
        let has = &mut self.domains.get_mut(&id).ok_or(Errno::ESRCH)?.identity.memory_pages;
        let free = (self.free_pages + u64::from(*has)).checked_sub(pages.into());
        (self.free_pages, *has) = (free.ok_or(Errno::ENOMEM)?, pages);
        Ok(())
    }

    pub fn schedule(&self, domid: DomId, vcpu: u16) -> Schedule {
        let (hard, soft) = ([u64::MAX; _], [u64::MAX; _]);
        let default = Schedule { domid, vcpu, weight: 256, cap: 0, hard, soft };
        self.schedules.get(&(domid, vcpu)).copied().unwrap_or(default)
    }

    pub fn shut_down(&mut self, id: DomId, reason: u32) {
        let info = self.change(id).unwrap();
        (info.state, info.shutdown_reason) = (info.state | sys::XOAR_STATE_shutdown, reason);
    }

    pub fn destroy(&mut self, id: DomId) -> Result<(), Errno> {
        self.domains.get_mut(&id).ok_or(Errno::ESRCH)?.state |= sys::XOAR_STATE_dying;
        if self.dying.insert(id) {
            self.changed.insert(id);
        }
        Ok(())
    }

    /// Lets time pass, in which each destroyed domain goes unless a held backend maps it.
    pub fn pass(&mut self, time: Duration) {
        self.uptime += time;
        for id in std::mem::take(&mut self.dying) {
            let info = self.domains[&id];
            if info.links().iter().any(|service| self.held.contains(service)) {
                self.dying.insert(id);
                continue;
            }
            info.links().iter().for_each(|service| self.unlink(id, *service).unwrap());
            self.store.store().remove(id);
            self.domains.remove(&id);
            self.changed.insert(id);
            self.free_pages += u64::from(info.identity.memory_pages);
        }
    }

    /// Lets a domain and its backends react to what is in XenStore.
    pub fn run(&mut self, id: DomId) {
        let Some(info) = self.domains.get(&id).copied() else { return };
        let runs = is_live(&info) && !is_paused(&info);
        for (backend, bus) in [(NETBACK, "vif"), (SPARE, "vif"), (BLKBACK, "vbd")] {
            // A backend reaches only the domains that are linked to it.
            if info.links().contains(&backend) && !self.held.contains(&backend) {
                let directory = format!("backend/{bus}/{id}");
                for devid in self.store.peer(backend).directory(&directory).unwrap() {
                    let front = format!("device/{bus}/{devid}");
                    self.run_device((backend, &format!("{directory}/{devid}")), (id, &front), runs);
                }
            }
        }
        if !runs {
            return;
        }
        let mut own = self.store.peer(id);
        if let Some(machine) = own.read_text("machine").unwrap() {
            let guest = &serde_json::from_str::<serde_json::Value>(&machine).unwrap()["guest"];
            own.write(&format!("device-model/{guest}/state"), "running").unwrap();
        }
        if let Some(request) = own.read_text(REQUEST).unwrap() {
            let Numbered(number, request) = serde_json::from_str(&request).unwrap();
            if let Request::Insert(drive) | Request::Eject(drive) = request {
                self.cds.insert(drive.vdev(), request == Request::Insert(drive));
            } else if !self.pc_steps.contains(&(number, request)) {
                self.pc_steps.push((number, request));
            }
            own.write(ANSWER, serde_json::to_vec(&Numbered(number, Answer::Ok(()))).unwrap())
                .unwrap();
        }
        if own.exists("control/sysrq").unwrap() {
            own.write("control/sysrq", "").unwrap();
        }
        match own.read_text("control/shutdown").unwrap().as_deref() {
            Some("poweroff") => self.shut_down(id, sys::SHUTDOWN_poweroff),
            Some("reboot") => self.shut_down(id, sys::SHUTDOWN_reboot),
            Some("suspend") if info.name() != DEAF => {
                own.write("control/shutdown", "").unwrap();
                self.shut_down(id, sys::SHUTDOWN_suspend);
            }
            _ => {}
        }
    }

    fn run_device(
        &self,
        (server, back): (DomId, &str),
        (client, front): (DomId, &str),
        runs: bool,
    ) {
        let (mut backend, mut guest) = (self.store.peer(server), self.store.peer(client));
        let (back_state, front_state) = (format!("{back}/state"), format!("{front}/state"));
        let mut state: u8 = backend.read_as(&back_state).unwrap().unwrap();
        if backend.read_text(&format!("{back}/mac")).unwrap().as_deref() == Some(TAKEN_MAC) {
            return backend.write(&format!("{back}/error"), "the address is taken").unwrap();
        }
        if backend.exists(&format!("{back}/answered")).unwrap() {
            backend.write(&format!("{back}/answered"), "7").unwrap();
        }
        for rules in ["manifest", "gate"] {
            let asked = backend.read_text(&format!("{back}/{rules}/asked")).unwrap();
            if let Some(asked) = asked.filter(|asked| !asked.is_empty()) {
                backend.write(&format!("{back}/{rules}/answered"), asked + " 0").unwrap();
            }
        }
        state = match state {
            1 | 2 if runs => 4,
            1 => 2,
            5 => 6,
            other => other,
        };
        backend.write(&back_state, state.to_string()).unwrap();
        if runs && state >= 4 {
            // Linux closes a device whose directory it may not read.
            let is_withdrawn = guest.read(front).is_err();
            guest.write(&front_state, if is_withdrawn { 6 } else { state }.to_string()).unwrap();
        }
    }

    /// Returns every node in XenStore that is in a domain's home, with its value.
    pub fn nodes(&self) -> BTreeMap<String, String> {
        let mut nodes = BTreeMap::new();
        for &id in self.domains.keys() {
            let mut peer = self.store.peer(if id < FIRST_ID { id } else { TOOLSTACK });
            let mut todo = vec![home(id)];
            while let Some(path) = todo.pop() {
                todo.extend(peer.directory(&path).unwrap().iter().map(|it| format!("{path}/{it}")));
                let value = peer.read_text(&path).unwrap().unwrap_or_default();
                nodes.insert(path, value);
            }
        }
        nodes
    }
}

fn new_info(domid: DomId, name: &str, class: Class) -> Info {
    let (name, vm_class) = (text::field(name).unwrap(), class as u8);
    let identity = xen_abi::Identity { name, vm_class, owner: DOMID_INVALID, ..Default::default() };
    let state = sys::XOAR_STATE_sealed;
    Info { domid, serial: u64::from(domid) + 3000, state, identity, ..Info::default() }
}
