//! The MACs of the routers and servers that the Gate sends to. It learns only those that it has
//! asked for.

use alloc::collections::BTreeMap;
use core::net::Ipv4Addr;
use core::time::Duration;

use smoltcp::wire::EthernetAddress;

use crate::link::{Link, Wire};

const RETRY: Duration = Duration::from_millis(500);
const LIFETIME: Duration = Duration::from_secs(60);
const MAX_NEIGHBOURS: usize = 256;

/// Each with the time at which it is asked for again.
#[derive(Default)]
pub struct Neighbours(BTreeMap<Ipv4Addr, (Option<EthernetAddress>, Duration)>);

impl Neighbours {
    /// An old answer serves until there is a new one.
    pub fn find(
        &mut self,
        link: &mut Link<impl Wire>,
        own: Ipv4Addr,
        address: Ipv4Addr,
        now: Duration,
    ) -> Option<EthernetAddress> {
        if self.0.len() > MAX_NEIGHBOURS {
            self.0.clear();
        }
        let (mac, due) = self.0.entry(address).or_default();
        if now >= *due {
            *due = now + RETRY;
            link.ask_who_has(own, address);
        }
        *mac
    }

    pub fn learn(&mut self, address: Ipv4Addr, mac: EthernetAddress, now: Duration) {
        if let Some(known) = self.0.get_mut(&address).filter(|_| mac.is_unicast()) {
            *known = (Some(mac), now + LIFETIME);
        }
    }
}
