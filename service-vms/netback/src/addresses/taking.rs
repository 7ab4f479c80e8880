//! Judges each use of an address by a guest, which is not trusted, and lets it take a free one.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use vm_settings::Permit;

use super::claim::{Claim, HOLD, Origin, Rank, SILENCE};
use super::station::Station;
use super::stations::Key;
use super::{Addresses, MAX_TAKEN, Probe, Verdict};
use crate::filter::Use;
use crate::frame::Mac;
use crate::neighbour::{self, SWITCH};
use crate::violation::{Holder, Violation};

/// The probes that a guest at that limit must ignore to be rid of an old address.
const OWN_SILENCE: u8 = 2;
/// How long a guest takes to make sure that an address is free.
const DETECTION: Duration = Duration::from_secs(3);

impl Addresses {
    /// Judges one use of an address by the station `mac`.
    pub fn judge(&mut self, mac: Mac, used: Use, now: Duration) -> Result<Verdict, Violation> {
        let Some(station) = self.stations.get(mac) else { return Ok(Verdict::Discard) };
        let address = match used {
            Use::Source(address) | Use::Claim(address) | Use::Answer(address, _) => address,
            Use::Probe(address) => return Ok(self.judge_probe(mac, address, now)),
            Use::Release => {
                self.stations.edit(mac, Station::end_lease);
                return Ok(Verdict::Pass);
            }
        };
        if neighbour::derived_from(address) == Some(mac) {
            return Ok(Verdict::Pass);
        }
        let shares = station.identity.permits(Permit::Failover);
        if let Some(claim) = self.stations.claim_mut(mac, address) {
            let (verdict, asks) = claim.used(matches!(used, Use::Claim(_)) && !shares, now);
            self.probes.extend(asks.then_some(Probe::Wire(mac, address)));
            if verdict == Ok(Verdict::Wait) {
                self.wait_for(mac, now);
            }
            return verdict;
        }
        // Linux answers on every interface for the addresses of all. Were that a claim, a guest
        // with a second way to the wire would lose each new address to itself.
        if matches!(used, Use::Answer(_, to) if self.stations.get(to).is_none() && to != SWITCH) {
            return Ok(Verdict::Discard);
        }
        self.take(mac, address, used == Use::Answer(address, SWITCH), now).map(|()| Verdict::Wait)
    }

    /// A probe passes, so that the holder can answer it, except while the holder is probing too:
    /// it would then give its own address up.
    fn judge_probe(&mut self, mac: Mac, address: IpAddr, now: Duration) -> Verdict {
        self.stations.edit(mac, |station| station.probing_until = now + DETECTION);
        let Some(station) = self.stations.get(mac) else { return Verdict::Discard };
        let rival = self.rivals(station, address).next();
        let is_back = self.departed.has(mac, address, now);
        if !is_back && rival.is_some_and(|rival| now < rival.probing_until) {
            return Verdict::Discard;
        }
        // IPv6 probes only for an address that it is about to use.
        let wants_it = is_back || address.is_ipv6() && rival.is_none();
        if wants_it && !station.has(address) && station.identity.may_have(address).is_ok() {
            // A refusal is logged when the address is used.
            let _ = self.take(mac, address, false, now);
        }
        Verdict::Pass
    }

    /// Gives a station an address that it has begun to use. `was_asked` if it has answered us.
    fn take(
        &mut self,
        mac: Mac,
        address: IpAddr,
        was_asked: bool,
        now: Duration,
    ) -> Result<(), Violation> {
        let station = &self.stations[mac];
        if !station.identity.permits(Permit::Router) && self.gateways.has(address, now) {
            return Err(Violation::Held(address, Holder::Gateway));
        }
        let is_listed = station.identity.addresses.contains(&address);
        let is_its_own = is_listed || self.departed.has(mac, address, now);
        let stays = |rival: &&Station| match rival.rank_of(address, now) {
            Some(Rank::Taken) => !is_its_own && !rival.yields(address, station, was_asked, now),
            _ => true,
        };
        let keeper = self.rivals(station, address).find(stays);
        if let Some((keeper, holder)) = keeper.map(|it| (it.identity.mac, it.holder())) {
            self.challenge(keeper, |claim| claim.address == address, now);
            return Err(Violation::Held(address, holder));
        }
        if !is_listed {
            self.make_room(mac, address, now)?;
        }

        let station = &self.stations[mac];
        if !is_listed && !station.identity.permits(Permit::Failover) {
            // IPv6 announces each address, but a guest can have one of IPv4 and never have spoken.
            if address.is_ipv4() && !is_its_own {
                let silent = self.stations.with(Key::Silent).chain(self.stations.having(address));
                let silent =
                    silent.filter(|it| !it.has_ipv4_besides(address) && !it.shares_with(station));
                self.probes.extend(silent.map(|other| Probe::Station(other.identity.mac, address)));
            }
            self.probes.push(Probe::Wire(mac, address));
        }
        let origin = if is_listed { Origin::Listed } else { Origin::Taken };
        let claim = Claim::new(address, origin, now);
        self.assign(mac, if is_its_own { claim.undisputed() } else { claim });
        self.stations.edit(mac, |station| station.changed = true);
        self.changed |= self.departed.remove(mac, address);
        self.wait_for(mac, now);
        Ok(())
    }

    /// Begins each wait anew that a rollback has cut short, and is for when every vif is back. A
    /// guest that repeats its ARP in step with the rollbacks would otherwise never get its address.
    pub fn resume(&mut self, now: Duration) {
        for (mac, address) in std::mem::take(&mut self.interrupted) {
            if self.stations.get(mac).is_some_and(|it| it.identity.may_have(address).is_ok()) {
                // A refusal is logged when the address is used.
                let _ = self.judge(mac, Use::Source(address), now);
                self.stations.edit(mac, |station| station.changed = true);
            }
        }
    }

    /// Sees to it that a station's new address is settled in time.
    fn wait_for(&mut self, mac: Mac, now: Duration) {
        self.waiting.insert(mac);
        self.due = self.due.or(Some(now + HOLD));
    }

    /// A guest at its limit loses the addresses for which it has stopped answering.
    fn make_room(&mut self, mac: Mac, address: IpAddr, now: Duration) -> Result<(), Violation> {
        let is_alike = |claim: &Claim| {
            claim.address.is_ipv4() == address.is_ipv4() && claim.origin != Origin::Listed
        };
        let own = self.stations.machine_of(&self.stations[mac]);
        let claims = own.iter().flat_map(|it| &self.stations[*it].claims).filter(|it| is_alike(it));
        let others = claims.map(|claim| claim.address).filter(|other| *other != address);
        if BTreeSet::from_iter(others).len() < MAX_TAKEN {
            return Ok(());
        }
        for mac in own {
            self.stations.edit(mac, |station| {
                station.forget(|claim| is_alike(claim) && claim.is_abandoned(OWN_SILENCE, now));
            });
            self.challenge(mac, is_alike, now);
        }
        Err(Violation::TooMany(address))
    }

    /// Asks a guest whether it still has the addresses that it took.
    fn challenge(&mut self, mac: Mac, which: impl Fn(&Claim) -> bool, now: Duration) {
        self.stations.edit(mac, |station| {
            let is_askable = station.toolstack.is_none() && now >= station.probing_until;
            for claim in station.claims.iter_mut().filter(|claim| is_askable && which(claim)) {
                self.probes
                    .extend(claim.challenge(now).then_some(Probe::Station(mac, claim.address)));
            }
        });
    }

    /// Counts a probe that has reached a guest which runs, and so can answer.
    pub fn asked(&mut self, mac: Mac, address: IpAddr) {
        if let Some(claim) = self.stations.claim_mut(mac, address) {
            claim.unanswered = SILENCE.min(claim.unanswered + 1);
        }
    }

    /// When [`Self::settle`] has work.
    pub fn due(&self) -> Option<Duration> {
        self.due
    }

    /// Confirms the new addresses that nobody has objected to in time.
    pub fn settle(&mut self, now: Duration) {
        let mut waiting = Vec::new();
        for mac in std::mem::take(&mut self.waiting) {
            self.stations.edit(mac, |station| {
                for claim in &mut station.claims {
                    station.changed |= claim.settle(now);
                    waiting.extend(claim.waits_until().map(|end| (end, mac)));
                }
            });
        }
        self.due = waiting.iter().map(|(end, _)| *end).min();
        self.waiting.extend(waiting.into_iter().map(|(_, mac)| mac));
    }
}
