//! The addresses that the guest is given for names. Each follows from its name, so that the next
//! Gate, on this host or another, nearly always gives the same.

use alloc::collections::BTreeMap;
use alloc::string::String;
use core::net::Ipv4Addr;

use manifest::{FIRST_STAND_IN, Peer, Rules, STAND_INS};

const MAX_NAMES: usize = 1024;

/// Each name, and when it was last asked for.
#[derive(Default)]
pub struct StandIns {
    names: BTreeMap<Ipv4Addr, (String, u64)>,
    queries: u64,
}

impl StandIns {
    /// Knows the names that the rules spell out, since the guest may have asked an earlier Gate.
    pub fn follow(&mut self, rules: &Rules) {
        for rule in rules.iter() {
            if let Peer::Name(name) = rule.peer() {
                self.address_of(name);
            }
        }
    }

    pub fn address_of(&mut self, name: &str) -> Ipv4Addr {
        let fnv = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let mut place = name.bytes().fold(0x811c_9dc5, fnv);
        let address = loop {
            // The first and the last address of a network are no machine's.
            let address =
                Ipv4Addr::from_bits(FIRST_STAND_IN.to_bits() + 1 + place % (STAND_INS - 2));
            match self.name_of(address) {
                Some(other) if other != name => place = place.wrapping_add(1),
                _ => break address,
            }
        };
        self.queries += 1;
        self.names.insert(address, (name.into(), self.queries));
        if self.names.len() > MAX_NAMES {
            let stalest = self.names.iter().min_by_key(|(_, (_, asked))| *asked).map(|it| *it.0);
            stalest.map(|stalest| self.names.remove(&stalest));
        }
        address
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<&str> {
        self.names.get(&address).map(|(name, _)| name.as_str())
    }
}
