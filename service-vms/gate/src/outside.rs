//! The Gate's ways into the network: its ports, its resolver and its next hops.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;

use manifest::{DNS_PORT, GATE_PORTS};
use smoltcp::wire::DHCP_CLIENT_PORT;

use crate::lease::{Lease, Settings};
use crate::link::{Hop, Link, Wire};
use crate::neighbours::Neighbours;
use crate::resolver::{Progress, Resolver};

pub struct Outside {
    pub neighbours: Neighbours,
    lease: Lease,
    resolver: Resolver,
    /// Those of TCP that are in use.
    ports: BTreeSet<u16>,
    /// They are taken in turn, so that a server has long forgotten one when it comes again.
    last_port: u16,
}

/// The port that a random number stands for.
pub fn port(random: u64) -> u16 {
    GATE_PORTS.start() + (random % GATE_PORTS.len() as u64) as u16
}

impl Outside {
    pub fn new(settings: Settings, random: fn() -> u64) -> Self {
        let (lease, resolver) = (Lease::new(settings, random() as u32), Resolver::new(random));
        let (neighbours, ports) = Default::default();
        Self { neighbours, lease, resolver, ports, last_port: port(random()) }
    }

    /// There are far more ports than connections.
    pub fn take_port(&mut self) -> u16 {
        loop {
            self.last_port = port(u64::from(self.last_port - GATE_PORTS.start()) + 1);
            if self.ports.insert(self.last_port) {
                return self.last_port;
            }
        }
    }

    pub fn free_port(&mut self, port: u16) {
        self.ports.remove(&port);
    }

    pub fn take_datagram(
        &mut self,
        from: SocketAddrV4,
        to: SocketAddrV4,
        data: &[u8],
        now: Duration,
    ) {
        if to.port() == DHCP_CLIENT_PORT {
            self.lease.take_offer(data, now);
        } else if from.port() == DNS_PORT && self.lease.resolvers().contains(from.ip()) {
            self.resolver.take_answer(to.port(), data, now);
        }
    }

    /// The MACs for a packet from the guest's address `own`. With `None`, ask again later.
    pub fn hop(
        &mut self,
        link: &mut Link<impl Wire>,
        own: Ipv4Addr,
        to: Ipv4Addr,
        now: Duration,
    ) -> Option<Hop> {
        self.lease.refresh(link, own, now)?;
        let mac = self.neighbours.find(link, own, self.lease.next_hop(own, to), now)?;
        Some([link.guest, mac])
    }

    /// The addresses of a name, of which there may be none. With `None`, ask again later.
    pub fn resolve(
        &mut self,
        link: &mut Link<impl Wire>,
        own: Ipv4Addr,
        name: &str,
        now: Duration,
    ) -> Option<Vec<Ipv4Addr>> {
        self.lease.refresh(link, own, now)?;
        let resolvers = self.lease.resolvers().to_vec();
        if resolvers.is_empty() {
            return Some(Vec::new());
        }
        let hops = resolvers.into_iter().filter_map(|it| Some((it, self.hop(link, own, it, now)?)));
        let hops = Vec::from_iter(hops);
        hops.first()?;
        match self.resolver.look_up(name, now) {
            Progress::Found(addresses) => return Some(addresses),
            Progress::Waiting => {}
            Progress::Ask { attempt, port, query } => {
                let (resolver, hop) = hops[attempt % hops.len()];
                link.send_udp(
                    hop,
                    SocketAddrV4::new(own, port),
                    SocketAddrV4::new(resolver, DNS_PORT),
                    &query,
                );
            }
        }
        None
    }
}
