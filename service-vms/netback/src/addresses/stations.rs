//! The stations of one bridge, with an index, so that no question about one looks at the others.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Index;

use vm_settings::Permit;

use super::claim::Claim;
use super::station::Station;
use crate::frame::Mac;
use crate::neighbour;

/// What a station can be found by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// It has a claim to the address, or has it in its `ip=`.
    Address(IpAddr),
    /// It has a claim to an IPv6 address that is derived from that MAC.
    DerivedFrom(Mac),
    /// One of its vifs is that domain's.
    Domain(u16),
    /// It may take any IPv4 address that is free.
    Unlisted,
    /// It has no claim to an IPv4 address.
    Silent,
    /// It has a permit to act for others.
    Server,
    Toolstack,
    /// Its vifs' notes are out of date.
    Changed,
}

fn keys(station: &Station) -> impl Iterator<Item = Key> {
    let (identity, claimed) = (&station.identity, station.claims.iter().map(|it| it.address));
    let facts = [
        (Key::Unlisted, identity.addresses.is_empty() || identity.permits(Permit::Ipv4)),
        (Key::Silent, !claimed.clone().any(|address| address.is_ipv4())),
        (Key::Server, identity.permits.iter().any(|permit| permit.affects_others())),
        (Key::Toolstack, station.toolstack.is_some()),
        (Key::Changed, station.changed),
    ];
    (facts.into_iter().filter_map(|(key, holds)| holds.then_some(key)))
        .chain(claimed.clone().filter_map(neighbour::derived_from).map(Key::DerivedFrom))
        .chain(claimed.chain(identity.addresses.iter().copied()).map(Key::Address))
        .chain(station.vifs.iter().map(|vif| Key::Domain(vif.domid)))
}

#[derive(Default)]
pub struct Stations {
    by_mac: BTreeMap<Mac, Station>,
    index: BTreeSet<(Key, Mac)>,
}

impl Stations {
    pub fn get(&self, mac: Mac) -> Option<&Station> {
        self.by_mac.get(&mac)
    }

    /// The caller leaves the claim's address as it is.
    pub fn claim_mut(&mut self, mac: Mac, address: IpAddr) -> Option<&mut Claim> {
        self.by_mac.get_mut(&mac)?.claim_mut(address)
    }

    pub fn insert(&mut self, station: Station) {
        let mac = station.identity.mac;
        self.remove(mac);
        self.index.extend(keys(&station).map(|key| (key, mac)));
        self.by_mac.insert(mac, station);
    }

    pub fn remove(&mut self, mac: Mac) -> Option<Station> {
        let station = self.by_mac.remove(&mac)?;
        keys(&station).for_each(|key| _ = self.index.remove(&(key, mac)));
        Some(station)
    }

    /// Changes a station, if it exists, and keeps the index right.
    pub fn edit<R>(&mut self, mac: Mac, change: impl FnOnce(&mut Station) -> R) -> Option<R> {
        let station = self.by_mac.get_mut(&mac)?;
        let before = Vec::from_iter(keys(station));
        let result = change(station);
        if !keys(station).eq(before.iter().copied()) {
            before.into_iter().for_each(|key| _ = self.index.remove(&(key, mac)));
            self.index.extend(keys(station).map(|key| (key, mac)));
        }
        Some(result)
    }

    pub fn edit_all(&mut self, key: Key, mut change: impl FnMut(&mut Station)) {
        self.macs(key).into_iter().for_each(|mac| _ = self.edit(mac, &mut change));
    }

    pub fn with(&self, key: Key) -> impl Iterator<Item = &Station> {
        self.index.range((key, [0; 6])..=(key, [0xff; 6])).filter_map(|(_, mac)| self.get(*mac))
    }

    pub fn macs(&self, key: Key) -> Vec<Mac> {
        self.with(key).map(|station| station.identity.mac).collect()
    }

    /// Those that have an address. One may come twice.
    pub fn having(&self, address: IpAddr) -> impl Iterator<Item = &Station> {
        let derived = neighbour::derived_from(address).and_then(|mac| self.get(mac));
        self.with(Key::Address(address)).filter(move |it| it.has(address)).chain(derived)
    }

    /// The MACs of all stations of the same guest, with this one's.
    pub fn machine_of(&self, station: &Station) -> BTreeSet<Mac> {
        let others = station.vifs.iter().flat_map(|vif| self.with(Key::Domain(vif.domid)));
        others.chain([station]).map(|it| it.identity.mac).collect()
    }
}

impl Index<Mac> for Stations {
    type Output = Station;

    fn index(&self, mac: Mac) -> &Station {
        &self.by_mac[&mac]
    }
}
