//! This VM's NICs as one way to the wire, through rollbacks and failovers.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use linux_agent::{log, network, recovery_box};
use vm_settings::Bridge;
use vm_settings::network::Uplink;

use crate::bond::Bond;
use crate::nics::Nics;
use crate::socket::Socket;

/// How long guests' packets wait in their rings for the NIC's link, after a start.
pub const LINK_TIMEOUT: Duration = Duration::from_secs(5);
/// How much longer they wait for a bond's active port once another has its link.
const BOND_PATIENCE: Duration = Duration::from_millis(500);

pub struct Adapter {
    nics: Nics,
    pub bond: Bond,
    bridges: Vec<Bridge>,
    workers: usize,
    /// A single NIC's sockets are in the snapshot, so they catch its first frames after a reset.
    early: Mutex<Vec<Socket>>,
}

impl Adapter {
    /// Waits for `count` NICs and their links. Call it before the snapshot.
    pub fn find(count: usize, bridges: &[Bridge], workers: usize) -> Result<Self> {
        let (nics, bond) = (Nics::find(count)?, Bond::new(count, recovery_box(1)?));
        let mut this =
            Self { nics, bond, bridges: bridges.into(), workers, early: Mutex::default() };
        this.set_mtu();
        if !network::poll(LINK_TIMEOUT, || !this.nics.links().contains(&false)) {
            log!("a NIC has no link; check its cable");
        }
        if count > 1 {
            this.nics.unbind_virtio()?;
        } else {
            let sockets = (0..workers).filter_map(|_| this.socket().transpose());
            this.early = Mutex::new(sockets.collect::<Result<_>>()?);
        }
        Ok(this)
    }

    /// Call it after the snapshot.
    pub fn resume(&mut self) -> Result<()> {
        if self.count() > 1 {
            self.nics.bind_virtio()?;
            self.set_mtu();
        }
        Ok(())
    }

    /// Gives the NICs the MTU of each bridge in `host.cfg`. One that they refuse must not keep the
    /// host off the network.
    fn set_mtu(&self) {
        for bridge in self.bridges.iter().filter(|bridge| bridge.uplink) {
            if let Err(error) = self.raise_mtu(bridge.mtu) {
                log!("{} loses its longer frames: {error:#}", bridge.name);
            }
        }
    }

    /// A NIC that was reset drops what it is given until it has a link again.
    pub fn await_link(&self, restarts: u64) {
        if self.count() > 0 && (restarts > 0 || self.count() > 1) {
            network::poll(LINK_TIMEOUT, || self.nics.links().contains(&true));
            network::poll(BOND_PATIENCE, || self.nics.links()[self.bond.active()]);
        }
    }

    pub fn count(&self) -> usize {
        self.nics.count()
    }

    /// One worker's socket, which is good until the bond's path changes.
    pub fn socket(&self) -> Result<Option<Socket>> {
        if let Some(socket) = self.early.lock().unwrap_or_else(PoisonError::into_inner).pop() {
            return Ok(Some(socket));
        }
        let interface = self.nics.interface(self.bond.active());
        interface.map(|interface| Socket::open(interface, self.workers)).transpose()
    }

    /// Fails over if it must, and says whether it did.
    pub fn follow_links(&self) -> bool {
        let former = self.bond.active();
        let has_moved = self.bond.follow(&self.nics.links());
        if has_moved {
            log!("port {former} has no link, so the bond uses port {}", self.bond.active());
        }
        has_moved
    }

    pub fn raise_mtu(&self, mtu: u16) -> Result<()> {
        self.nics.raise_mtu(mtu)
    }

    pub fn describe(&self) -> Uplink {
        let (active, failovers) = (self.bond.active(), self.bond.failovers().into());
        Uplink { ports: self.nics.describe(), active, failovers }
    }
}
