//! The thread that talks to XenStore: about vifs, bridges, addresses, counters and links.
//! It trusts each part that it drives to check what that part reads.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use backend::{Bus, Reporter};
use linux_agent::wait;
use vm_settings::network::{UPLINK, Uplink};
use xenstore_client::{Client, Xenbus, persistently, xenbus};

use crate::control::Control;
use crate::counts::COUNT;
use crate::keeper::Keeper;
use crate::manifests::Manifests;
use crate::nics::Nics;
use crate::orders::Orders;

/// The token of the watch on the NIC VM.
const NIC_VM: &str = "nic";

pub struct Manager {
    store: Client<Xenbus>,
    bus: Bus<Control>,
    driver: Control,
    orders: Orders,
    manifests: Manifests,
    /// Until then a NIC without a link may only be recovering from its reset.
    links_settle: Instant,
    are_links_stale: bool,
}

impl Manager {
    pub fn new(
        store: Client<Xenbus>,
        bus: Bus<Control>,
        driver: Control,
        orders: Orders,
        links_settle: Instant,
    ) -> Self {
        let manifests = Manifests::default();
        Self { store, bus, driver, orders, manifests, links_settle, are_links_stale: true }
    }

    /// Finds the bridges and the vifs from before the restart.
    pub fn recover(&mut self) -> Result<()> {
        if self.bus.has_recovered() {
            return Ok(());
        }
        self.orders.watch(&mut self.store)?;
        self.orders.follow(&mut self.store, &mut self.bus, &mut self.driver)?;
        while !self.bus.has_recovered() {
            self.take_events(None)?;
            self.bus.step(&mut self.store, &mut self.driver)?;
        }
        self.driver.0.lock().switch.counters.forget_unopened();
        Keeper::recall(&mut self.store, &self.driver.0)
    }

    fn take_events(&mut self, mut reporter: Option<&mut Reporter>) -> Result<()> {
        while let Some(event) = self.store.poll_event()? {
            self.are_links_stale |= event.token == NIC_VM;
            self.bus.notice(&event);
            self.orders.notice(&event);
            self.manifests.notice(&event);
            reporter.iter_mut().for_each(|reporter| reporter.notice(&event));
        }
        Ok(())
    }

    pub fn run(mut self, restarts: u64) -> Result<Infallible> {
        self.recover()?;
        let (shared, mut keeper) = (self.driver.0.clone(), Keeper::default());
        self.orders.answer(&mut self.store, &shared)?;
        self.store.write(xenbus::READY, restarts.to_string())?;
        let (mut reporter, mut shown) = (Reporter::start(&mut self.store)?, None);
        if let Nics::InNicVm(vm) = &shared.nics {
            persistently(|| self.store.watch(&vm.directory(), NIC_VM))?;
        }
        loop {
            shared.news.clear();
            let rest = keeper.save(&mut self.store, &mut self.bus, &shared)?;
            let next_report = self.manifests.report(&mut self.store, &shared)?;
            let failures = std::mem::take(&mut shared.lock().failures);
            for (id, fault) in failures {
                self.bus.fail(&mut self.driver, id, &fault.into());
            }
            self.take_events(Some(&mut reporter))?;
            self.are_links_stale |= std::mem::take(&mut shared.lock().have_links_changed);
            let settling = if self.are_links_stale { self.show_links(&mut shown)? } else { None };
            self.are_links_stale = settling.is_some();

            if self.orders.is_stale() {
                let Self { store, bus, driver, orders, .. } = &mut self;
                if orders.follow(store, bus, driver)? {
                    self.show_links(&mut shown)?;
                    self.orders.answer(&mut self.store, &shared)?;
                }
            } else if self.bus.is_busy() || reporter.is_busy() || self.manifests.is_busy() {
                self.manifests.answer(&mut self.store, &mut self.bus, &shared)?;
                self.bus.step(&mut self.store, &mut self.driver)?;
                reporter.step(&mut self.store, |toolstack| {
                    let state = shared.lock();
                    let rows = state.switch.counters.of(toolstack);
                    rows.map(|(id, counts)| (id, counts[..COUNT].to_vec())).collect()
                })?;
            } else if !self.store.has_events() {
                // While the keeper rests, the bell would only wake this thread at every round.
                let files = [self.store.as_fd(), shared.news.as_fd()];
                let timeout = rest.or(settling).into_iter().chain(next_report).min();
                wait(&files[..if rest.is_some() { 1 } else { 2 }], timeout)?;
            }
        }
    }

    /// Writes the state of the NICs, unless it is `shown` already. If it is too early to say that
    /// a link is down, it says how long to wait.
    fn show_links(&mut self, shown: &mut Option<Uplink>) -> Result<Option<Duration>> {
        let shared = &self.driver.0;
        let uplink = match &shared.nics {
            Nics::Own(adapter) => Some(adapter.describe()),
            Nics::InNicVm(vm) => {
                let uplink = vm.follow(&mut self.store)?;
                // The workers have new pipes to take up, or a failover to announce.
                shared.changed.ring();
                uplink
            }
        };
        let Some(uplink) = uplink else { return Ok(None) };
        let settling = self.links_settle.checked_duration_since(Instant::now());
        if settling.is_some() && shown.is_none() && uplink.ports.iter().any(|port| !port.link) {
            return Ok(settling);
        }
        if shown.as_ref() != Some(&uplink) {
            persistently(|| self.store.write(UPLINK, uplink.to_string()))?;
            *shown = Some(uplink);
        }
        Ok(None)
    }
}
