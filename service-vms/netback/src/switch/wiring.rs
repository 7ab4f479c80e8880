//! Puts vifs on the switch and takes them off. It trusts a Toolstack with its own vifs, as long
//! as they harm no other tenant's.

use anyhow::{Result, bail, ensure};
use backend::{DeviceId, Memory};
use vm_settings::Bridge;

use super::port::Port;
use super::{Domains, Switch};
use crate::filter::Identity;
use crate::frame::{Mac, is_multicast};
use crate::neighbour::SWITCH;
use crate::vif::Rings;

/// What a Toolstack asks for.
#[derive(Default)]
pub struct Wanted<'a> {
    /// With none it is the first.
    pub bridge: Option<&'a str>,
    pub identity: Identity,
    /// The addresses that the vif had before a restart.
    pub note: &'a str,
}

impl<M: Memory> Switch<M> {
    /// Refuses a new vif that would take what a neighbour has. One that was served before a
    /// restart skips this, since it must not lose its device to what has happened since.
    pub fn admit(&self, id: DeviceId, wanted: &Wanted, domains: &impl Domains) -> Result<()> {
        let addresses = &self.addresses[self.find(wanted.bridge)?];
        addresses.admit(id, &domains.describe(id.domid), &wanted.identity, self.now)
    }

    /// Gives a vif its place on a bridge.
    pub fn add(&mut self, id: DeviceId, wanted: Wanted, domains: &impl Domains) -> Result<()> {
        let (bridge, client) = (self.find(wanted.bridge)?, domains.describe(id.domid));
        let (Wanted { identity, note, .. }, name) = (wanted, &self.bridges[bridge].name);
        ensure!(
            self.vifs.count() < self.max_vifs,
            "this NetBack serves at most {} vifs; give it more memory",
            self.max_vifs
        );
        ensure!(
            !is_multicast(identity.mac) && ![[0; 6], SWITCH].contains(&identity.mac),
            "its MAC address is not that of one station; choose another mac="
        );
        ensure!(
            self.vifs
                .with_mac(bridge, identity.mac)
                .all(|vif| domains.are_one_machine(vif.id.domid, id.domid)),
            "its MAC address is in use on {name}; choose another mac="
        );
        if let Some(permit) = identity.permits.iter().find(|permit| permit.affects_others()) {
            ensure!(
                client.is_trusted || self.bridges[bridge].tenant_permits,
                "other Toolstacks share {name}, so permit={permit} takes tenant_permits=yes on \
                 that bridge in host.cfg"
            );
        }
        self.addresses[bridge].join(id, &client, identity.clone(), note, self.now)?;
        self.vifs.insert(Port::new(id, bridge, identity, client.is_qemu));
        Ok(())
    }

    fn find(&self, bridge: Option<&str>) -> Result<usize> {
        let named = |candidate: &Bridge| bridge.is_none_or(|name| name == candidate.name);
        let Some(found) = self.bridges.iter().position(named) else {
            let names: Vec<_> = self.bridges.iter().map(|bridge| &*bridge.name).collect();
            bail!(
                "there is no bridge {}; there is {}",
                bridge.unwrap_or("at all"),
                names.join(", ")
            );
        };
        Ok(found)
    }

    pub fn set_rings(&mut self, id: DeviceId, rings: Option<Rings<M>>) {
        let Some(vif) = self.vifs.get_mut(id) else { return };
        vif.rings = rings;
        let (bridge, mac) = (vif.bridge, vif.identity.mac);
        self.supersede(bridge, mac);
        // Requests may be waiting already.
        self.vifs.wake(id);
    }

    pub fn remove(&mut self, id: DeviceId) {
        let Some(vif) = self.vifs.remove(id) else { return };
        self.addresses[vif.bridge].leave(id, self.now);
        self.supersede(vif.bridge, vif.identity.mac);
    }

    /// A guest that connects its own vif has unplugged the emulated NIC with the same MAC.
    fn supersede(&mut self, bridge: usize, mac: Mac) {
        let has_own = self.vifs.with_mac(bridge, mac).any(|it| !it.emulated && it.rings.is_some());
        self.vifs.visit(bridge, mac..=mac, |twin| twin.superseded = twin.emulated && has_own);
    }
}
