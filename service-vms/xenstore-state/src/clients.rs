//! Keeps the store's clients in step with Xen's domains, and serves their rings.
//! Trusts Xen, and nothing in a ring.

use crate::{Error, failed};
use alloc::collections::BTreeMap;
use nanos::abi::{Class, Info, sys};
use nanos::ring::{Corrupt, Rings};
use nanos::{DomId, XEN, event::Port, grant::Mapping, log};
use roster::Roster;
use xenstore_state::{Domain, RingFault, Role, Store};

/// The words of `struct xenstore_domain_interface` that follow the data.
const INDICES: usize = 2048;
const FEATURES: usize = 2064;
const CONNECTION: usize = 2068;
const ERROR: usize = 2072;
/// Reconnection, and the `error` word.
const OFFERED: u32 = 1 | 2;
const RECONNECT: u32 = 1;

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
        let report = |errno: &nanos::Errno| log!("{}: cannot open its ring: {errno}", info.name());
        open().inspect_err(report).ok()
    }

    fn exchange(&mut self, id: DomId, store: &mut Store) -> Result<(), RingFault> {
        self.called |= self.port.take();
        // Firmware asks for this before it hands the ring to a kernel.
        if self.called && self.page.shared().load(CONNECTION).opaque() == RECONNECT {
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
    /// False while the store has no room for it.
    admitted: bool,
    shut_down: bool,
    channel: Option<Channel>,
}

#[derive(Default)]
pub struct Clients(BTreeMap<DomId, Client>);

fn describe(info: &Info) -> Domain {
    let role = match (info.owner(), info.class()) {
        (Some(owner), _) => Role::Guest { owner },
        (None, Class::Toolstack) => Role::Toolstack { host: info.is_host() },
        (None, _) => Role::Service,
    };
    Domain { id: info.domid, name: info.name().into(), role, delegates: info.delegates().into() }
}

impl Clients {
    pub fn follow_xen(&mut self, roster: &mut Roster, store: &mut Store) -> Result<(), Error> {
        let domains = roster.refresh(&XEN).map_err(failed("list its clients"))?;
        let is_live = |info: &&Info| !info.is(sys::XOAR_STATE_dying);
        self.0.retain(|&id, client| {
            let lives =
                domains.get(&id).filter(is_live).is_some_and(|it| it.serial == client.serial);
            if !lives {
                store.remove(id);
            }
            lives
        });
        for info in domains.values().filter(is_live).filter(|info| info.store_port != 0) {
            self.follow(info, store);
        }
        Ok(())
    }

    fn follow(&mut self, info: &Info, store: &mut Store) {
        let (id, is_new) = (info.domid, !self.0.contains_key(&info.domid));
        let new = Client { serial: info.serial, admitted: false, shut_down: false, channel: None };
        let client = self.0.entry(id).or_insert(new);
        if !client.admitted {
            match store.admit(describe(info)) {
                Ok(()) => (client.admitted, client.channel) = (true, Channel::open(info)),
                Err(full) if is_new => log!("{} (domain {id}): {full}", info.name()),
                Err(_) => {}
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

    /// Sends and receives what each ring allows, without waiting for any.
    pub fn exchange(&mut self, store: &mut Store) {
        for (&id, client) in &mut self.0 {
            let Some(channel) = &mut client.channel else { continue };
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
