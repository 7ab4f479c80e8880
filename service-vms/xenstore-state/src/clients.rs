//! Keeps the store's clients in step with Xen's domains, and serves their rings.
//! Trusts Xen, and nothing in a ring.

use crate::error::{Error, failed};
use alloc::collections::{BTreeMap, BTreeSet};
use nanos::abi::{Class, Info, sys};
use nanos::event::{self, Port};
use nanos::ring::store::*;
use nanos::ring::{Corrupt, Rings};
use nanos::{DomId, Errno, XEN, grant::Mapping, log};
use xenstore_state::{Domain, RingFault, Role, Store};

const OFFERED: u32 = CAN_RECONNECT | REPORTS_ERRORS;

struct Channel {
    page: Mapping,
    port: Port,
    broken: bool,
    /// The client has sent an event, and its ring has not been found empty since.
    called: bool,
    /// An index has moved, and the client has not been told.
    moved: bool,
}

impl Channel {
    fn open(info: &Info) -> Option<Self> {
        let open = || {
            let page = Mapping::new(info.domid, [sys::GNTTAB_RESERVED_XENSTORE])?;
            page.shared().store(FEATURES, OFFERED);
            let port = Port::bind(info.domid, info.store_port)?;
            Ok(Self { page, port, broken: false, called: true, moved: true })
        };
        let report = |errno: &Errno| log!("{}: cannot open its ring: {errno}", info.name());
        open().inspect_err(report).ok()
    }

    fn exchange(&mut self, id: DomId, store: &mut Store) -> Result<(), RingFault> {
        self.called |= self.port.take();
        // Firmware asks for this before it hands the ring to a kernel.
        if self.called && self.page.shared().load(CONNECTION).is(RECONNECT) {
            store.reset(id);
            self.page.shared().part(INDICES, FEATURES - INDICES).zero();
            self.page.shared().store(CONNECTION, 0);
            self.moved = true;
        }
        let rings = Rings::store(self.page.shared());
        store.send(id, |bytes| {
            let count = rings.to_client.write(bytes).map_err(|Corrupt| RingFault::Indices)?;
            self.moved |= count > 0;
            Ok(count)
        })?;
        let replied = self.moved;
        if self.called {
            store.receive(id, |buffer| {
                let bytes = rings.to_service.read(buffer).map_err(|Corrupt| RingFault::Indices)?;
                self.called = !bytes.is_empty();
                self.moved |= self.called;
                Ok(bytes)
            })?;
        }
        // The event for a reply also says that its request was taken, which saves an exit.
        if self.moved && (replied || !store.has_request(id)) {
            self.port.notify();
        }
        self.moved = false;
        Ok(())
    }
}

struct Client {
    serial: u64,
    shut_down: bool,
    channel: Option<Channel>,
}

#[derive(Default)]
pub struct Clients {
    by_id: BTreeMap<DomId, Client>,
    by_port: BTreeMap<u32, DomId>,
    /// Those that the store has no room for yet.
    waiting: BTreeSet<DomId>,
}

fn describe(info: &Info) -> Domain {
    let role = match (info.owner(), info.class()) {
        (Some(owner), _) => Role::Guest { owner },
        (None, Class::Toolstack) => Role::Toolstack { host: info.is_host() },
        (None, _) => Role::Service,
    };
    Domain { id: info.domid, name: info.name().into(), role, delegates: info.delegates().into() }
}

impl Clients {
    /// Takes on the domains that exist already.
    pub fn start(store: &mut Store) -> Result<Self, Error> {
        let mut clients = Self::default();
        for info in XEN.domains() {
            clients.update(info.map_err(failed("list its clients"))?.domid, store)?;
        }
        Ok(clients)
    }

    /// Looks at the domains that Xen has announced, and at no other.
    pub fn follow_xen(&mut self, store: &mut Store) -> Result<(), Error> {
        for id in XEN.take_changed() {
            self.update(id.map_err(failed("learn which clients have changed"))?, store)?;
        }
        while let Some(&id) = self.waiting.first() {
            self.update(id, store)?;
            if self.waiting.contains(&id) {
                break;
            }
        }
        Ok(())
    }

    fn update(&mut self, id: DomId, store: &mut Store) -> Result<(), Error> {
        let info = match XEN.info(id) {
            Err(Errno::ESRCH) => None,
            info => Some(info.map_err(failed("look at a client"))?),
        };
        let info = info.filter(|info| !info.is(sys::XOAR_STATE_dying) && info.store_port != 0);
        if self.by_id.get(&id).map(|client| client.serial) != info.map(|info| info.serial) {
            if let Some(channel) = self.by_id.remove(&id).and_then(|client| client.channel) {
                self.by_port.remove(&channel.port.number());
            }
            self.waiting.remove(&id);
            store.remove(id);
        }
        info.iter().for_each(|info| self.follow(info, store));
        Ok(())
    }

    fn follow(&mut self, info: &Info, store: &mut Store) {
        let (id, is_new) = (info.domid, !self.by_id.contains_key(&info.domid));
        let new = Client { serial: info.serial, shut_down: false, channel: None };
        let client = self.by_id.entry(id).or_insert(new);
        if is_new || self.waiting.remove(&id) {
            match store.admit(describe(info)) {
                Ok(()) => {
                    client.channel = Channel::open(info);
                    self.by_port.extend(client.channel.iter().map(|it| (it.port.number(), id)));
                }
                Err(full) => {
                    self.waiting.insert(id);
                    if is_new {
                        log!("{} (domain {id}): {full}", info.name());
                    }
                }
            }
        }
        store.rename(id, info.name());
        let shut_down = info.is(sys::XOAR_STATE_shutdown);
        if !core::mem::replace(&mut client.shut_down, shut_down) && shut_down {
            store.shut_down(id);
        }
        if info.is(sys::XOAR_STATE_store_reset) {
            store.reset(id);
            store.unplug(id);
            if info.is(sys::XOAR_STATE_store_clear) {
                store.clear_home(id);
            }
            if let Some(channel) = &mut client.channel {
                channel.page.shared().part(INDICES, ERROR + 4 - INDICES).zero();
                channel.page.shared().store(FEATURES, OFFERED);
                (channel.broken, channel.called) = (false, true);
            }
            if let Err(errno) = XEN.store_ack(id) {
                log!("{}: cannot let it go on after its rollback: {errno}", info.name());
            }
        }
    }

    /// Sends and receives what the rings with news allow, without waiting for any.
    pub fn exchange(&mut self, store: &mut Store) {
        let mut due = store.take_due();
        due.extend(event::pending().filter_map(|port| self.by_port.get(&port)));
        for id in due {
            let Some(Client { channel: Some(channel), .. }) = self.by_id.get_mut(&id) else {
                continue;
            };
            if channel.broken {
                channel.port.take();
            } else if let Err(fault) = channel.exchange(id, store) {
                channel.broken = true;
                channel.page.shared().store(ERROR, fault as u32);
                channel.port.notify();
                store.abandon(id, fault);
            }
        }
    }
}
