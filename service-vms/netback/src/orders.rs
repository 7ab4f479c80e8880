//! Follows the host's Toolstack's [`Order`], which says what bridges there are beside those of
//! `host.cfg`. Only that Toolstack can write the node, so no tenant can give itself a VLAN.
//!
//! A copy in the recovery box lets a restarted NetBack serve those bridges at once. It is not
//! trusted: it gets the same checks, and XenStore's order replaces it before any vif is checked.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use backend::Bus;
use linux_agent::{Loaded, PAGE_SIZE, Record, log, recovery_box};
use vm_settings::Bridge;
use vm_settings::network::{Bridges, Order, RECEIPT, Receipt, Standing};
use xenstore_client::{Client, Errno, Error, Event, Transport, persistently, xenbus};

use crate::control::Control;
use crate::keeper::Keeper;
use crate::shared::Shared;
use crate::switch::bridges::Rebuilt;

const TOKEN: &str = "order";

pub struct Orders {
    path: String,
    copy: Record,
    /// The order from XenStore that is in force. There is none until the Toolstack has read its disk.
    current: Option<Order>,
    /// Why its last bridge could not be added.
    refusal: Option<String>,
    is_stale: bool,
}

impl Orders {
    /// Call it before the snapshot.
    pub fn new(host_toolstack: u16, netback: u16) -> Result<Self> {
        let pages = Arc::new(recovery_box(Record::size(PAGE_SIZE).div_ceil(PAGE_SIZE))?);
        let (path, copy) = (Order::path(host_toolstack, netback), Record::new(pages, 0, PAGE_SIZE));
        Ok(Self { path, copy, current: None, refusal: None, is_stale: true })
    }

    /// Adds the bridges that the recovery box has.
    pub fn recall(&self, shared: &Shared) {
        let Loaded::Valid(bytes) = self.copy.load() else { return };
        let parse = |bytes| String::from_utf8(bytes).ok()?.parse::<Bridges>().ok();
        if let Ok(Bridges(bridges)) = bytes.validate(|bytes| parse(bytes).ok_or(())) {
            rebuild(shared, &bridges);
        }
    }

    pub fn watch(&self, store: &mut Client<impl Transport>) -> Result<(), Error> {
        persistently(|| store.watch(&self.path, TOKEN))
    }

    pub fn notice(&mut self, event: &Event) {
        self.is_stale |= event.token == TOKEN;
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Carries out the order in XenStore. True if that is a new one.
    pub fn follow(
        &mut self,
        store: &mut Client<impl Transport>,
        bus: &mut Bus<Control>,
        driver: &mut Control,
    ) -> Result<bool> {
        self.is_stale = false;
        let order = match persistently(|| store.read_as::<Order>(&self.path)) {
            // A node that is absent from another's home reads as one that is not ours.
            Err(Error::BadValue(_) | Error::Refused { errno: Errno::Denied, .. }) => None,
            order => order?,
        };
        if order.is_some() && order == self.current {
            return Ok(false);
        }
        let bridges = order.as_ref().map(|order| order.bridges.clone()).unwrap_or_default();
        let Rebuilt { removed, evicted, refused } = rebuild(&driver.0, &bridges.0);
        self.copy.store(bridges.to_string().as_bytes())?;
        for id in evicted {
            bus.fail(driver, id, &anyhow!("its bridge has been removed"));
        }
        for name in removed {
            Keeper::forget(store, &name)?;
        }
        refused.iter().for_each(|(name, error)| log!("cannot add the bridge {name}: {error:#}"));
        let last = bridges.0.last().filter(|last| last.standing == Standing::Added);
        let about_last = refused.iter().find(|(name, _)| last.is_some_and(|it| it.name == *name));
        self.refusal = about_last.map(|(_, error)| error.to_string());
        Ok(std::mem::replace(&mut self.current, order) != self.current)
    }

    /// Shows the bridges, and answers the order. Call it once every vif is on the switch.
    pub fn answer(&self, store: &mut Client<impl Transport>, shared: &Shared) -> Result<()> {
        let bridges = Bridges(shared.lock().switch.bridges().map(|(_, it)| it.clone()).collect());
        persistently(|| store.write(xenbus::BRIDGES, bridges.to_string()))?;
        let Some(Order { serial, .. }) = self.current else { return Ok(()) };
        let closing = bridges.0.iter().find(|bridge| bridge.standing == Standing::Closing);
        let refusal = match closing.map_or(0, |it| shared.lock().switch.vifs_on(&it.name)) {
            0 => self.refusal.clone().unwrap_or_default(),
            1 => "a vif is on it".into(),
            vifs => format!("{vifs} vifs are on it"),
        };
        let receipt = Receipt { serial, refusal }.to_string();
        Ok(persistently(|| store.write(RECEIPT, &receipt))?)
    }
}

/// Gives the switch those of the bridges that the NICs can serve.
fn rebuild(shared: &Shared, bridges: &[Bridge]) -> Rebuilt {
    let (mut fit, mut unfit) = (Vec::new(), Vec::new());
    for bridge in bridges {
        match if bridge.uplink { shared.nics.raise_mtu(bridge.mtu) } else { Ok(()) } {
            Ok(()) => fit.push(bridge.clone()),
            Err(error) => unfit.push((bridge.name.clone(), error)),
        }
    }
    let mut rebuilt = shared.lock().switch.rebuild(&fit);
    rebuilt.refused.extend(unfit);
    rebuilt
}
