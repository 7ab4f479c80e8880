//! The addresses of guests that have just gone. Anybody may take them, but a guest that was only
//! rebooting gets its own back, so a neighbour gains nothing by waiting for that moment.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use super::claim::Origin;
use super::station::Station;
use crate::frame::Mac;

const PATIENCE: Duration = Duration::from_secs(600);
/// The bridge's note has room for no more.
const MAX_ENTRIES: usize = 20;

/// Each has the time at which it is forgotten.
#[derive(Default)]
pub struct Departed(pub VecDeque<(Mac, IpAddr, Duration)>);

impl Departed {
    /// Remembers the station's first address of each version. True if it had any.
    pub fn remember(&mut self, station: &Station, now: Duration) -> bool {
        let own = station.claims.iter().filter(|it| it.is_settled() && it.origin != Origin::Listed);
        let first = |is_ipv4| own.clone().find(|claim| claim.address.is_ipv4() == is_ipv4);
        for claim in [true, false].into_iter().filter_map(first) {
            self.insert(station.identity.mac, claim.address, now + PATIENCE);
        }
        own.count() > 0
    }

    pub fn insert(&mut self, mac: Mac, address: IpAddr, until: Duration) {
        self.remove(mac, address);
        if self.0.len() == MAX_ENTRIES {
            self.0.pop_front();
        }
        self.0.push_back((mac, address, until));
    }

    pub fn has(&self, mac: Mac, address: IpAddr, now: Duration) -> bool {
        self.0.iter().any(|entry| (entry.0, entry.1) == (mac, address) && now < entry.2)
    }

    /// True if it was there.
    pub fn remove(&mut self, mac: Mac, address: IpAddr) -> bool {
        let at = self.0.iter().position(|entry| (entry.0, entry.1) == (mac, address));
        at.and_then(|at| self.0.remove(at)).is_some()
    }
}
