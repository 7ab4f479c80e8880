//! The Gate's own lookups, of names that are allowed. The name's owner chooses the answer, so an
//! address that leads to no server on the network is left out.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use core::net::Ipv4Addr;
use core::time::Duration;

use crate::dns::{self, Answer};
use crate::outside;

const ATTEMPTS: usize = 8;
const RETRY: Duration = Duration::from_secs(1);
/// An answer is kept at least until each connection that waits for it has looked.
const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(300);
const MAX_NAMES: usize = 256;

enum Lookup {
    Asking { id: u16, port: u16, attempts: usize },
    Found(Vec<Ipv4Addr>),
}

pub enum Progress {
    Found(Vec<Ipv4Addr>),
    Waiting,
    Ask { attempt: usize, port: u16, query: Vec<u8> },
}

pub struct Resolver {
    /// Each with the time until which it stands.
    lookups: BTreeMap<String, (Lookup, Duration)>,
    random: fn() -> u64,
}

/// A cloud's metadata service is at a link-local address.
fn is_server(address: &Ipv4Addr) -> bool {
    !(matches!(address.octets()[0], 0 | 127 | 224..)
        || address.is_link_local()
        || manifest::is_stand_in(*address))
}

impl Resolver {
    pub fn new(random: fn() -> u64) -> Self {
        Self { lookups: BTreeMap::new(), random }
    }

    pub fn look_up(&mut self, name: &str, now: Duration) -> Progress {
        let (id, port, attempt) = match self.lookups.get(name) {
            Some((Lookup::Found(addresses), until)) if now < *until => {
                return Progress::Found(addresses.clone());
            }
            Some((Lookup::Asking { .. }, until)) if now < *until => return Progress::Waiting,
            Some(&(Lookup::Asking { id, port, attempts }, until)) if now < until + LONGEST => {
                (id, port, attempts)
            }
            _ => ((self.random)() as u16, outside::port((self.random)()), 0),
        };
        if self.lookups.len() >= MAX_NAMES {
            let stalest = self.lookups.iter().min_by_key(|(_, it)| it.1).map(|it| it.0.clone());
            stalest.map(|name| self.lookups.remove(&name));
        }
        if attempt == ATTEMPTS {
            self.lookups.insert(name.into(), (Lookup::Found(Vec::new()), now + SHORTEST));
            return Progress::Found(Vec::new());
        }
        self.lookups
            .insert(name.into(), (Lookup::Asking { id, port, attempts: attempt + 1 }, now + RETRY));
        Progress::Ask { attempt, port, query: dns::query(id, name) }
    }

    pub fn take_answer(&mut self, to: u16, message: &[u8], now: Duration) {
        for (name, (lookup, until)) in &mut self.lookups {
            if let Lookup::Asking { id, port, .. } = *lookup
                && port == to
                && let Some(Answer { mut addresses, seconds }) = Answer::parse(message, id, name)
            {
                addresses.retain(is_server);
                let seconds = if addresses.is_empty() { 0 } else { seconds };
                *until = now + Duration::from_secs(seconds.into()).clamp(SHORTEST, LONGEST);
                *lookup = Lookup::Found(addresses);
            }
        }
    }
}
