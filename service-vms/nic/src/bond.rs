//! Chooses which of the NICs carries the traffic. One does until it loses its link, and the
//! others receive and send nothing, so the switches need no setting and see no loop.
//!
//! The choice is kept in a recovery box, whose values are not trusted.

use std::sync::atomic::Ordering::SeqCst;

use linux_agent::SharedPages;

/// The box's words.
const ACTIVE: usize = 0;
const FAILOVERS: usize = 1;
const ANNOUNCED: usize = 2;

pub struct Bond {
    ports: usize,
    memory: SharedPages,
}

impl Bond {
    pub fn new(ports: usize, memory: SharedPages) -> Self {
        Self { ports, memory }
    }

    fn get(&self, word: usize) -> u32 {
        self.memory.words()[word].load(SeqCst)
    }

    fn set(&self, word: usize, value: u32) {
        self.memory.words()[word].store(value, SeqCst);
    }

    pub fn active(&self) -> usize {
        (self.get(ACTIVE) as usize).checked_rem(self.ports).unwrap_or(0)
    }

    pub fn failovers(&self) -> u32 {
        self.get(FAILOVERS)
    }

    /// Leaves a port that has no link for the first that has one. True if it did.
    pub fn follow(&self, links: &[bool]) -> bool {
        let is_broken = links.get(self.active()) == Some(&false);
        let Some(port) = links.iter().position(|link| *link && is_broken) else { return false };
        self.set(ANNOUNCED, 0);
        self.set(ACTIVE, port as u32);
        self.set(FAILOVERS, self.failovers().wrapping_add(1));
        true
    }

    /// A number that changes with the active port. It is 0 for a single NIC.
    pub fn path(&self) -> u32 {
        if self.ports > 1 { self.failovers().wrapping_add(1) } else { 0 }
    }

    /// The last path that the wire has been told of.
    pub fn announced(&self) -> u32 {
        self.get(ANNOUNCED)
    }

    pub fn set_announced(&self, path: u32) {
        self.set(ANNOUNCED, path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bond_moves_only_off_a_dead_port_and_remembers_what_it_has_yet_to_announce() {
        let bond = Bond::new(2, SharedPages::private(1).unwrap());
        assert_ne!(bond.announced(), bond.path());
        bond.set_announced(bond.path());
        let steps = [[true, false], [false, false], [false, true], [true, true], [false, false]];
        assert_eq!(steps.map(|links| bond.follow(&links)), [false, false, true, false, false]);

        let restarted = Bond::new(2, bond.memory);
        assert_ne!(restarted.announced(), restarted.path());
        assert_eq!((restarted.active(), restarted.failovers()), (1, 1));
        restarted.set(ACTIVE, u32::MAX - 1);
        assert_eq!(restarted.active(), 0);
    }
}
