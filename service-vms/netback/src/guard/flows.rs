//! Who has begun which exchange lately, for the protocols whose packets do not say.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use manifest::Direction;

/// For each direction, so that callers from outside cannot push the guest's own out.
const MAX_FLOWS: usize = 128;
const LIFETIME: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    direction: Direction,
    peer: IpAddr,
    protocol: u8,
    /// The caller's port and the called one. With none it stands for the rest of a packet whose
    /// first fragment has passed.
    ports: Option<[u16; 2]>,
}

impl Flow {
    pub fn new(direction: Direction, peer: IpAddr, protocol: u8, ports: [u16; 2]) -> Self {
        Self { direction, peer, protocol, ports: Some(ports) }
    }

    pub fn fragments(direction: Direction, peer: IpAddr, protocol: u8) -> Self {
        Self { direction, peer, protocol, ports: None }
    }
}

/// When each was last seen, by direction.
#[derive(Default)]
pub struct Flows([BTreeMap<Flow, Duration>; 2]);

impl Flows {
    pub fn knows(&self, flow: Flow, now: Duration) -> bool {
        self.0[flow.direction as usize].get(&flow).is_some_and(|seen| now < *seen + LIFETIME)
    }

    /// True if it is new. The older half makes room for it, so that a flood costs little.
    pub fn note(&mut self, flow: Flow, now: Duration) -> bool {
        let flows = &mut self.0[flow.direction as usize];
        if flows.len() >= MAX_FLOWS && !flows.contains_key(&flow) {
            let mut by_age = Vec::from_iter(std::mem::take(flows));
            by_age.sort_by_key(|(_, seen)| *seen);
            flows.extend(by_age.drain(MAX_FLOWS / 2..));
        }
        flows.insert(flow, now).is_none_or(|seen| now >= seen + LIFETIME)
    }

    pub fn forget_fragments(&mut self) {
        self.0.iter_mut().for_each(|flows| flows.retain(|flow, _| flow.ports.is_some()));
    }
}
