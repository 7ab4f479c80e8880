//! A bridge's gateways: those in the host's settings, which are trusted, and those that a DHCP
//! server or a router has named, which are bounded in number and in time.

use std::net::IpAddr;
use std::time::Duration;

use crate::frame::Mac;

const MAX_LEARNT: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Gateway {
    pub address: IpAddr,
    /// As it was last heard on the wire.
    pub mac: Option<Mac>,
    /// `None` for one in the settings.
    pub until: Option<Duration>,
}

#[derive(Default)]
pub struct Gateways(pub Vec<Gateway>);

impl Gateways {
    pub fn configure(&mut self, address: IpAddr) {
        if !self.is_configured(address) {
            self.0.push(Gateway { address, mac: None, until: None });
        }
    }

    pub fn is_configured(&self, address: IpAddr) -> bool {
        self.0.iter().any(|gateway| gateway.address == address && gateway.until.is_none())
    }

    fn current(&self, now: Duration) -> impl Iterator<Item = &Gateway> {
        self.0.iter().filter(move |gateway| gateway.until.is_none_or(|until| now < until))
    }

    pub fn has(&self, address: IpAddr, now: Duration) -> bool {
        self.current(now).any(|gateway| gateway.address == address)
    }

    pub fn has_mac(&self, mac: Mac, now: Duration) -> bool {
        self.current(now).any(|gateway| gateway.mac == Some(mac))
    }

    /// True if that is news.
    pub fn learn(&mut self, address: IpAddr, until: Duration) -> bool {
        let until = Duration::from_secs(until.as_secs());
        if let Some(known) = self.0.iter_mut().find(|gateway| gateway.address == address) {
            let end = known.until.as_mut().filter(|end| **end < until);
            return end.map(|end| *end = until).is_some();
        }
        let learnt = self.0.iter().enumerate().filter_map(|(at, it)| Some((it.until?, at)));
        if learnt.clone().count() >= MAX_LEARNT
            && let Some((_, first_to_end)) = learnt.min()
        {
            self.0.remove(first_to_end);
        }
        self.0.push(Gateway { address, mac: None, until: Some(until) });
        true
    }

    /// True if the address is a gateway's, and that is news.
    pub fn locate(&mut self, address: IpAddr, mac: Mac) -> bool {
        let known = self.0.iter_mut().find(|gateway| gateway.address == address);
        known.is_some_and(|gateway| gateway.mac.replace(mac) != Some(mac))
    }
}
