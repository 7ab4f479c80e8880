//! One MAC on a bridge, and the addresses that it holds.

use std::net::IpAddr;
use std::time::Duration;

use backend::DeviceId;
use vm_settings::Permit;

use super::claim::{Claim, Origin, Rank, SILENCE};
use crate::filter::Identity;
use crate::frame::Mac;
use crate::neighbour;
use crate::violation::Holder;

/// Xen's word on a frontend's domain.
#[derive(Clone, Debug, Default)]
pub struct Client {
    pub is_qemu: bool,
    pub is_paused: bool,
    /// Its name, if it is a Toolstack.
    pub toolstack: Option<String>,
    pub owner: Option<u16>,
    /// Its Toolstack is the host's, or has this NetBack to itself.
    pub is_trusted: bool,
}

pub struct Station {
    pub identity: Identity,
    pub vifs: Vec<DeviceId>,
    /// The Toolstack for which the host's settings reserve this MAC.
    pub toolstack: Option<String>,
    pub owner: Option<u16>,
    pub claims: Vec<Claim>,
    /// Until then it is making sure that an address is free.
    pub probing_until: Duration,
    /// Its vifs' notes are out of date.
    pub changed: bool,
}

impl Station {
    pub fn new(mac: Mac, toolstack: Option<String>) -> Self {
        let identity = Identity { mac, ..Identity::default() };
        let (vifs, owner, claims, probing_until, changed) = Default::default();
        Self { identity, vifs, toolstack, owner, claims, probing_until, changed }
    }

    pub fn join(&mut self, id: DeviceId, client: &Client, identity: Identity) {
        (self.identity, self.owner) = (identity, client.owner);
        self.vifs.push(id);
    }

    pub fn holder(&self) -> Holder {
        if self.toolstack.is_some() { Holder::Toolstack } else { Holder::Guest }
    }

    fn claim(&self, address: IpAddr) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.address == address)
    }

    pub fn claim_mut(&mut self, address: IpAddr) -> Option<&mut Claim> {
        self.claims.iter_mut().find(|claim| claim.address == address)
    }

    /// The IPv6 addresses that are derived from its MAC need no claim.
    pub fn has(&self, address: IpAddr) -> bool {
        neighbour::derived_from(address) == Some(self.identity.mac) || self.claim(address).is_some()
    }

    pub fn rank_of(&self, address: IpAddr, now: Duration) -> Option<Rank> {
        self.has(address).then(|| match self.claim(address) {
            _ if self.toolstack.is_some() => Rank::Toolstack,
            Some(claim) => claim.rank(now),
            None => Rank::Given,
        })
    }

    /// Whether it has begun to use an address that is not its own yet.
    pub fn awaits(&self, address: IpAddr) -> bool {
        self.claim(address).is_some_and(|claim| !claim.is_settled())
    }

    pub fn has_ipv4_besides(&self, address: IpAddr) -> bool {
        self.claims.iter().any(|claim| claim.address.is_ipv4() && claim.address != address)
    }

    /// Whether it gives an address that it took to `other`, which is using it too.
    pub fn yields(&self, address: IpAddr, other: &Self, was_asked: bool, now: Duration) -> bool {
        let Some(claim) = self.claim(address) else { return false };
        // A guest that has had the address in silence says so when it is asked. Any guest could
        // say that, so it counts only for a first address, and not against an older guest's first.
        let is_in_time = claim.is_open(now) && (was_asked || claim.waits_until().is_some());
        let had_it_first = address.is_ipv4()
            && !other.has_ipv4_besides(address)
            && (self.has_ipv4_besides(address) || other.vifs.iter().min() < self.vifs.iter().min());
        is_in_time && had_it_first || claim.is_abandoned(SILENCE, now)
    }

    fn is_one_machine(&self, other: &Self) -> bool {
        self.identity.mac == other.identity.mac
            || self.vifs.iter().any(|vif| other.vifs.iter().any(|it| it.domid == vif.domid))
    }

    pub fn shares_with(&self, other: &Self) -> bool {
        let fails_over = |station: &Self| station.identity.permits(Permit::Failover);
        self.is_one_machine(other) || fails_over(self) && fails_over(other)
    }

    pub fn forget(&mut self, which: impl Fn(&Claim) -> bool) {
        let before = self.claims.len();
        self.claims.retain(|claim| !which(claim));
        self.changed |= self.claims.len() != before;
    }

    pub fn end_lease(&mut self) {
        self.forget(|claim| claim.address.is_ipv4() && matches!(claim.origin, Origin::Leased(_)));
    }
}
