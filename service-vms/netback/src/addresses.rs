//! Who has which IP address on one bridge.
//!
//! A station is a MAC: one vif, or a guest's and its QemuVM's. It holds the addresses of its
//! `ip=`, its DHCP lease, and those that it was the first to use. The host's settings and a vif's
//! `ip=` are trusted. DHCP servers and ARP on the wire are believed as far as any neighbour
//! believes them. Guests are not trusted. Times count from the host's boot.

mod audience;
mod claim;
mod departed;
mod gateways;
mod notes;
mod overhear;
mod station;
mod stations;
mod taking;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use backend::DeviceId;
use vm_settings::{Permit, Reservation};

use crate::filter::Identity;
use crate::frame::{Mac, parse_mac};
use crate::neighbour;
use crate::violation::{Holder, Violation};
use claim::{Claim, Origin, Rank};
pub use claim::{HOLD, Verdict};
use departed::Departed;
use gateways::Gateways;
pub use station::Client;
use station::Station;
use stations::{Key, Stations};

/// The addresses of each family that one guest can take on a bridge.
pub const MAX_TAKEN: usize = 16;

/// A question about an address, for the switch to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// To the wire, from the station that wants the address.
    Wire(Mac, IpAddr),
    /// To a station that has or may have the address. See [`Addresses::asked`].
    Station(Mac, IpAddr),
}

#[derive(Default)]
pub struct Addresses {
    stations: Stations,
    /// The stations that may have an address which is not settled yet.
    waiting: BTreeSet<Mac>,
    /// The addresses that were waiting when NetBack was rolled back.
    interrupted: Vec<(Mac, IpAddr)>,
    gateways: Gateways,
    departed: Departed,
    pub probes: Vec<Probe>,
    /// When the next new address has waited long enough.
    due: Option<Duration>,
    /// The bridge's own note is out of date.
    changed: bool,
}

impl Addresses {
    /// A Toolstack has its station for good, so its addresses outlast its restarts.
    pub fn new<'a>(reservations: impl Iterator<Item = &'a Reservation>) -> Self {
        let mut this = Self::default();
        for Reservation { toolstack, mac, address, .. } in reservations {
            let Some(mac) = parse_mac(mac) else { continue };
            let mut station = Station::new(mac, Some(toolstack.clone()));
            if let Some(address) = address {
                station.claims.push(Claim::settled(address.ip.into(), Origin::Listed));
                address.gateway.into_iter().for_each(|it| this.gateways.configure(it.into()));
            }
            this.stations.insert(station);
        }
        this
    }

    /// Refuses a new vif whose settings name what somebody else has.
    pub fn admit(
        &self,
        id: DeviceId,
        client: &Client,
        vif: &Identity,
        now: Duration,
    ) -> Result<()> {
        let is_router = vif.permits(Permit::Router);
        ensure!(
            is_router || !self.gateways.has_mac(vif.mac, now),
            "its MAC address is a gateway's; choose another mac="
        );
        let mut new = Station::new(vif.mac, None);
        new.join(id, client, vif.clone());
        for &address in &vif.addresses {
            vif.may_have(address)?;
            // On a NetBack that tenants share, one's `ip=` takes nothing from another's guest.
            let may_lose = |other: &Station| client.is_trusted || other.owner == client.owner;
            let stays = |other: &&Station| {
                other.rank_of(address, now) > Some(Rank::Taken) || !may_lose(other)
            };
            let holder = match self.rivals(&new, address).find(stays) {
                Some(other) => other.holder(),
                None if !is_router && self.gateways.has(address, now) => Holder::Gateway,
                None => continue,
            };
            bail!("{}; choose another ip=", Violation::Held(address, holder));
        }
        Ok(())
    }

    /// `note` is what [`Self::take_notes`] gave for this vif before a restart.
    pub fn join(
        &mut self,
        id: DeviceId,
        client: &Client,
        vif: Identity,
        note: &str,
        now: Duration,
    ) -> Result<()> {
        let (mac, listed) = (vif.mac, vif.addresses.clone());
        let mut station = self.stations.remove(mac).unwrap_or_else(|| Station::new(mac, None));
        let is_its_own = station.toolstack.is_none() || station.toolstack == client.toolstack;
        if is_its_own {
            // A Toolstack that has restarted has a new vif, with no note yet.
            station.changed |= !station.note().is_empty() && note.is_empty();
            station.join(id, client, vif);
        }
        self.stations.insert(station);
        ensure!(is_its_own, "its MAC address is a Toolstack's; choose another mac=");
        self.stations.edit_all(Key::DerivedFrom(mac), |other| {
            other.forget(|claim| neighbour::derived_from(claim.address) == Some(mac));
        });
        for address in listed {
            self.restore(mac, address, Origin::Listed, now);
        }
        self.restore_note(mac, note, now);
        Ok(())
    }

    pub fn leave(&mut self, id: DeviceId, now: Duration) {
        for mac in self.stations.macs(Key::Domain(id.domid)) {
            let Some(mut station) = self.stations.remove(mac) else { continue };
            station.vifs.retain(|vif| *vif != id);
            if !station.vifs.is_empty() || station.toolstack.is_some() {
                self.stations.insert(station);
            } else {
                self.changed |= self.departed.remember(&station, now);
            }
        }
    }

    /// The addresses that may be announced in a station's name. One that fails over may not be
    /// using its own, and an advertisement for a router would tell IPv6 hosts that it is none.
    pub fn to_announce(&self, mac: Mac) -> impl Iterator<Item = IpAddr> {
        let speaks_for_itself = |station: &Station| {
            station.identity.permits(Permit::Failover) || station.identity.permits(Permit::Router)
        };
        let station = self.stations.get(mac).filter(|station| !speaks_for_itself(station));
        let claims = station.into_iter().flat_map(|station| &station.claims);
        claims.filter(|claim| claim.is_settled()).map(|claim| claim.address)
    }

    /// Gives a station an address that is its by `ip=`, a lease or a note, unless another has
    /// as good a right. True if it has it then.
    fn restore(&mut self, mac: Mac, address: IpAddr, origin: Origin, now: Duration) -> bool {
        let Some(station) = self.stations.get(mac) else { return false };
        let claim = Claim::settled(address, origin);
        let rank = match claim.rank(now) {
            Rank::Given if station.toolstack.is_some() => Rank::Toolstack,
            rank => rank,
        };
        let stays =
            |rival: &Station| rival.rank_of(address, now) >= Some(rank) && !rival.awaits(address);
        let is_barred =
            self.gateways.is_configured(address) && !station.identity.permits(Permit::Router);
        let granted = !is_barred
            && station.identity.may_have(address).is_ok()
            && !self.rivals(station, address).any(stays);
        let is_listed =
            station.claims.iter().any(|it| it.address == address && it.origin == Origin::Listed);
        if granted && !is_listed {
            self.assign(mac, claim);
        }
        granted
    }

    fn assign(&mut self, mac: Mac, claim: Claim) {
        let losers = self.rivals(&self.stations[mac], claim.address).map(|it| it.identity.mac);
        for loser in Vec::from_iter(losers) {
            self.stations.edit(loser, |it| it.forget(|old| old.address == claim.address));
        }
        self.stations.edit(mac, |station| {
            station.claims.retain(|old| old.address != claim.address);
            station.claims.push(claim);
        });
    }

    /// The stations that have an address, and would not share it with this one.
    fn rivals<'a>(&'a self, of: &'a Station, address: IpAddr) -> impl Iterator<Item = &'a Station> {
        self.stations.having(address).filter(move |other| !other.shares_with(of))
    }
}
