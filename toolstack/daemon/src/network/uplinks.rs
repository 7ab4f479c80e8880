//! Shows the NetBacks' NICs, and announces their changes as events. A NetBack is trusted with the
//! state of its own links, which is only passed on.

use std::collections::BTreeMap;
use std::time::Duration;

use vm_settings::network::{self, UPLINK};
use xenstore_client::path::home;
use xoar_api::{EventKind, Uplink, UplinkPort};
use xoar_guests::services::ServiceVm;
use xoar_guests::store::{Connection, next_event, read_foreign};

use super::netbacks;
use crate::error::Result;
use crate::events::Events;
use crate::state::volume::RETRY;
use crate::vm::{Trouble, Vm};

/// A VM has no more devices than this.
const MAX_PORTS: usize = 4;

fn path(netback: &ServiceVm) -> String {
    format!("{}/{UPLINK}", home(netback.domain.id))
}

/// There is none for a NetBack that has no NIC, or has yet to describe it.
fn read(store: &mut Connection, netback: &ServiceVm) -> Result<Option<Uplink>> {
    let state = read_foreign::<network::Uplink>(store, &path(netback))?;
    Ok(state.filter(|it| !it.ports.is_empty()).map(
        |network::Uplink { ports, active, failovers }| {
            let describe = |(port, network::Port { mac, driver, link, mtu })| UplinkPort {
                port: port as u32,
                mac,
                driver,
                link,
                active: port == active,
                mtu,
            };
            let ports = ports.into_iter().take(MAX_PORTS).enumerate().map(describe).collect();
            Uplink { backend: netback.name.clone(), ports, failovers }
        },
    ))
}

pub fn list(vm: &Vm) -> Result<Vec<Uplink>> {
    let store = &mut vm.store().connect()?;
    netbacks(vm).filter_map(|netback| read(store, netback).transpose()).collect()
}

/// Returns each event with its port. At first sight only a missing link is news.
fn changes(old: Option<&Uplink>, new: &Uplink) -> Vec<(EventKind, u32)> {
    let had_link = |port: &UplinkPort| {
        old.and_then(|old| old.ports.get(port.port as usize)).is_none_or(|before| before.link)
    };
    let links = new.ports.iter().filter(|port| port.link != had_link(port));
    let kind = |port: &UplinkPort| if port.link { EventKind::LinkUp } else { EventKind::LinkDown };
    let has_moved = old.is_some_and(|old| new.failovers > old.failovers);
    let active = new.ports.iter().filter(|port| port.active && has_moved);
    (links.map(|port| (kind(port), port.port)))
        .chain(active.map(|port| (EventKind::Failover, port.port)))
        .collect()
}

pub fn announce_changes(vm: &Vm, events: &Events) {
    let (mut known, mut trouble) = (BTreeMap::new(), Trouble::default());
    let mut follow = || -> Result<()> {
        let store = &mut vm.store().connect()?;
        netbacks(vm).try_for_each(|netback| store.watch(&path(netback), &netback.name))?;
        loop {
            let Some(event) = next_event(store, Duration::MAX)? else { continue };
            let Some(netback) = netbacks(vm).find(|it| it.name == event.token) else { continue };
            let Some(new) = read(store, netback)? else { continue };
            for (kind, port) in changes(known.get(&netback.name), &new) {
                events.announce(kind, &netback.name, port);
            }
            known.insert(netback.name.clone(), new);
        }
    };
    while let Err(error) = follow() {
        trouble.report(format!("cannot follow the NICs' links: {error}"));
        std::thread::sleep(RETRY);
    }
}
