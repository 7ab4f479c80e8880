//! Learns from the frames of the wire, and of guests that are permitted to serve or to route.

use std::net::IpAddr;
use std::time::Duration;

use vm_settings::Permit;

use super::claim::Origin;
use super::stations::Key;
use super::{Addresses, Probe};
use crate::dhcp::Lease;
use crate::frame::{self, Ethernet, Ip, Mac, be16};
use crate::neighbour::{self, Arp};

impl Addresses {
    /// `from_wire` is false for a guest's frame, which has passed the filter.
    pub fn overhear(&mut self, frame: &[u8], from_wire: bool, now: Duration) -> Option<()> {
        let Ethernet { source, kind, .. } = Ethernet::parse(frame)?;
        let (address, is_answer) = if kind == frame::ARP {
            let arp = Arp::parse(frame)?;
            (arp.sender.into(), arp.answers_a_probe())
        } else {
            let ip = Ip::parse(frame)?;
            if let Some(lease) = Lease::parse(frame, &ip) {
                return self.grant(&lease, now);
            }
            let message = ip.payload(frame);
            match neighbour::on_link_message(frame, &ip)? {
                neighbour::ROUTER_ADVERTISEMENT => {
                    let lifetime = be16(message, 6).filter(|seconds| *seconds > 0)?;
                    let end = now + Duration::from_secs(lifetime.into());
                    self.changed |= self.gateways.learn(ip.source, end);
                    (ip.source, false)
                }
                neighbour::NEIGHBOUR_SOLICITATION => (ip.source, false),
                neighbour::NEIGHBOUR_ADVERTISEMENT => {
                    (neighbour::target(message)?, ip.destination.is_multicast())
                }
                _ => return None,
            }
        };
        from_wire.then(|| self.contest(address, source, is_answer, now))
    }

    /// The machine `speaker` on the wire says that it has `address`.
    fn contest(&mut self, address: IpAddr, speaker: Mac, is_answer: bool, now: Duration) {
        self.changed |= self.gateways.locate(address, speaker);
        self.stations.edit_all(Key::Address(address), |station| {
            let (mac, fails_over) =
                (station.identity.mac, station.identity.permits(Permit::Failover));
            let is_exempt = station.toolstack.is_some() || fails_over;
            let Some(claim) = station.claim_mut(address).filter(|_| !is_exempt) else { return };
            let was_settled = claim.is_settled();
            self.probes.extend(claim.contest(is_answer, now).then_some(Probe::Wire(mac, address)));
            station.changed |= was_settled != claim.is_settled();
        });
    }

    /// A station has one lease of each family, so that a guest cannot hoard them.
    fn grant(&mut self, lease: &Lease, now: Duration) -> Option<()> {
        let Lease { client, address, .. } = *lease;
        let end = Duration::from_secs((now + lease.time).as_secs());
        // A packet to an address that the client has may come from beyond the gateway.
        let is_on_link = !self.stations.get(client)?.has(address) || lease.is_broadcast;
        for &router in &lease.routers {
            if is_on_link || self.gateways.has(router, now) {
                self.changed |= self.gateways.learn(router, end);
            }
        }
        self.restore(client, address, Origin::Leased(end), now).then_some(())?;
        self.stations.edit(client, |station| {
            let is_toolstack = station.toolstack.is_some();
            station.forget(|old| {
                let is_replaced = match old.origin {
                    Origin::Listed => false,
                    Origin::Leased(_) => true,
                    Origin::Taken => is_toolstack,
                };
                is_replaced && old.address != address && old.address.is_ipv4() == address.is_ipv4()
            });
            station.changed = true;
        })
    }
}
