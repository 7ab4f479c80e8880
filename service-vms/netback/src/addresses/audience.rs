//! Says which stations need a broadcast. An ARP request or a DHCP message concerns few of them, and
//! would otherwise wake every guest. The frames are not trusted.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use vm_settings::Permit;

use super::Addresses;
use super::claim::Rank;
use super::stations::Key;
use crate::dhcp;
use crate::frame::{self, Ethernet, Ip, Mac, be16};
use crate::neighbour::Arp;

impl Addresses {
    /// The stations that a broadcast is for, or `None` if it is for all.
    pub fn audience(&self, frame: &[u8], now: Duration) -> Option<BTreeSet<Mac>> {
        let mut audience = if Ethernet::parse(frame)?.kind == frame::ARP {
            // A broadcast reply, or a request for the sender's own address, is an announcement.
            let arp = Arp::parse(frame).filter(|arp| !arp.is_reply && arp.sender != arp.target)?;
            self.who_may_answer(arp.target.into(), now)
        } else {
            let is_udp = |ip: &Ip| ip.source.is_ipv4() && ip.protocol == frame::UDP && !ip.fragment;
            let datagram = Ip::parse(frame).filter(is_udp)?.payload(frame);
            match be16(datagram, 2)? {
                dhcp::SERVER => BTreeSet::new(),
                dhcp::CLIENT => [dhcp::Message::parse(datagram)?.client?].into(),
                _ => return None,
            }
        };
        audience.extend(self.stations.macs(Key::Server));
        Some(audience)
    }

    /// Whether a packet for `address` has any business at `mac`. Of the wire's MACs it cannot tell.
    pub fn may_take(&self, mac: Mac, address: IpAddr) -> bool {
        self.stations.get(mac).is_none_or(|station| {
            let identity = &station.identity;
            station.has(address)
                || identity.addresses.contains(&address)
                || identity.permits(Permit::Router)
        })
    }

    fn who_may_answer(&self, address: IpAddr, now: Duration) -> BTreeSet<Mac> {
        let holders = self.stations.having(address);
        let others = match holders.filter_map(|it| it.rank_of(address, now)).max() {
            _ if self.gateways.has(address, now) => None,
            Some(Rank::Given | Rank::Toolstack) => None,
            // A guest that has never spoken may have had the address first.
            Some(Rank::Taken) => Some(Key::Silent),
            None => Some(Key::Unlisted),
        };
        let named = self.stations.with(Key::Address(address));
        let machines = named.flat_map(|station| self.stations.machine_of(station));
        machines.chain(others.into_iter().flat_map(|key| self.stations.macs(key))).collect()
    }
}
