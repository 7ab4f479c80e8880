//! Puts vifs on the switch and takes them off. It trusts a Toolstack with its own vifs, as long
//! as they harm no other tenant's.

use anyhow::{Result, bail, ensure};
use backend::{DeviceId, Memory};
use manifest::Rules;
use vm_settings::network::Standing;
use vm_settings::{Bridge, Rate};

use super::port::Port;
use super::throttle::Throttle;
use super::{Domains, Switch};
use crate::addresses::Client;
use crate::filter::Identity;
use crate::frame::{Mac, is_multicast};
use crate::guard::Guard;
use crate::neighbour::SWITCH;
use crate::vif::Rings;

/// What a Toolstack asks for.
#[derive(Default)]
pub struct Wanted<'a> {
    /// With none it is the first.
    pub bridge: Option<&'a str>,
    pub identity: Identity,
    pub mtu: Option<u16>,
    pub rate: Option<Rate>,
    /// Those of its manifest, if it has one.
    pub rules: Option<Rules>,
    /// It is the Gate of that domain.
    pub gate_for: Option<u16>,
    pub recorder: Option<Mac>,
    /// The addresses that the vif had before a restart.
    pub note: &'a str,
}

impl<M: Memory> Switch<M> {
    /// Refuses a new vif that would take what a neighbour has. One that was served before a
    /// restart skips this, since it must not lose its device to what has happened since.
    pub fn admit(&self, id: DeviceId, wanted: &Wanted, domains: &impl Domains) -> Result<()> {
        let client = domains.describe(id.domid);
        let bridge = self.find(wanted.bridge, id, &client)?;
        let Bridge { name, mtu, standing, .. } = &self.bridges[&bridge];
        ensure!(*standing != Standing::Closing, "the bridge {name} is being removed");
        ensure!(
            wanted.mtu.is_none_or(|wanted| wanted <= *mtu),
            "{name} has an MTU of {mtu}; lower the vif's mtu=, or use a bridge that has a larger one"
        );
        self.addresses[bridge].admit(id, &client, &wanted.identity, self.now)
    }

    /// Gives a vif its place on a bridge.
    pub fn add(&mut self, id: DeviceId, wanted: Wanted, domains: &impl Domains) -> Result<()> {
        let client = domains.describe(id.domid);
        let bridge = self.find(wanted.bridge, id, &client)?;
        let (Wanted { identity, mtu, rate, rules, gate_for, recorder, note, .. }, name) =
            (wanted, &self.bridges[&bridge].name);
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
                client.is_trusted || self.bridges[&bridge].tenant_permits,
                "other Toolstacks share {name}, so permit={permit} takes tenant_permits=yes on \
                 that bridge in host.cfg"
            );
        }
        let (meter, mac) = (self.counters.open(id, client.owner)?, identity.mac);
        self.addresses[bridge].join(id, &client, identity.clone(), note, self.now)?;
        let mut port = Port::new(id, bridge, identity, meter.clone());
        port.throttle = rate.map(|rate| Throttle::new(rate, meter, self.now));
        (port.mtu, port.emulated, port.recorder) = (mtu, client.is_qemu, recorder);
        (port.guard, port.gate_for, port.owner) = (rules.map(Guard::new), gate_for, client.owner);
        self.gates.extend(gate_for.map(|_| (port.pair(), id)));
        self.vifs.insert(port);
        self.supersede(bridge, mac);
        Ok(())
    }

    /// A bridge that was not given to the vif's Toolstack does not exist for it.
    fn find(&self, name: Option<&str>, id: DeviceId, client: &Client) -> Result<usize> {
        // A Toolstack's own vif has no owner.
        let toolstack = client.owner.unwrap_or(id.domid);
        let given = || self.bridges().filter(|(_, bridge)| bridge.is_given_to(toolstack));
        let Some((found, _)) = given().find(|(_, it)| name.is_none_or(|name| name == it.name))
        else {
            let names = Vec::from_iter(given().map(|(_, bridge)| &*bridge.name));
            bail!("there is no bridge {}; there is {}", name.unwrap_or("at all"), names.join(", "));
        };
        Ok(found)
    }

    pub fn set_rings(&mut self, id: DeviceId, rings: Option<Rings<M>>) {
        let Some(vif) = self.vifs.get_mut(id) else { return };
        vif.rings = rings;
        let (bridge, mac) = (vif.bridge, vif.identity.mac);
        self.supersede(bridge, mac);
        // Requests may be waiting already.
        self.vifs.wake_everywhere(id);
    }

    pub fn remove(&mut self, id: DeviceId) {
        let Some(vif) = self.vifs.remove(id) else { return };
        if self.gates.get(&vif.pair()) == Some(&id) {
            self.gates.remove(&vif.pair());
        }
        self.addresses[vif.bridge].leave(id, self.now);
        self.supersede(vif.bridge, vif.identity.mac);
        if !self.vifs.has_domain(id.domid) {
            self.shares.forget(id.domid);
        }
    }

    /// A guest that connects its own vif has unplugged the emulated NIC with the same MAC.
    fn supersede(&mut self, bridge: usize, mac: Mac) {
        let has_own = self.vifs.with_mac(bridge, mac).any(|it| !it.emulated && it.rings.is_some());
        let guest = self.vifs.with_mac(bridge, mac).find(|it| !it.emulated).map(|it| it.id.domid);
        self.vifs.visit(bridge, mac..=mac, |twin| {
            twin.superseded = twin.emulated && has_own;
            twin.guest = guest.unwrap_or(twin.id.domid);
        });
    }
}
