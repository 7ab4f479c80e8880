//! Chooses which of a NetBack's NICs carries its traffic. One does until it loses its link, and
//! the others receive and send nothing, so the switches need no setting and see no loop.
//!
//! The choice is kept in a recovery box, whose values are not trusted.

use crate::counts::Meter;

/// The meter's columns.
const ACTIVE: usize = 0;
const FAILOVERS: usize = 1;
/// It is 0 until the wire has been told of the active port, and so also in an empty box.
const ANNOUNCED: usize = 2;

/// Its clones share their state.
#[derive(Clone)]
pub struct Bond {
    ports: usize,
    memory: Meter,
}

impl Bond {
    pub fn new(ports: usize, memory: Meter) -> Self {
        Self { ports, memory }
    }

    pub fn active(&self) -> usize {
        (self.memory.get(ACTIVE) as usize).checked_rem(self.ports).unwrap_or(0)
    }

    pub fn failovers(&self) -> u64 {
        self.memory.get(FAILOVERS)
    }

    /// Leaves a port that has no link for the first that has one. True if it did.
    pub fn follow(&self, links: &[bool]) -> bool {
        let is_broken = links.get(self.active()) == Some(&false);
        let Some(port) = links.iter().position(|link| *link && is_broken) else { return false };
        self.memory.set(ANNOUNCED, 0);
        self.memory.set(ACTIVE, port as u64);
        self.memory.add(FAILOVERS, 1);
        true
    }

    pub fn is_unannounced(&self) -> bool {
        self.ports > 1 && self.memory.get(ANNOUNCED) == 0
    }

    pub fn set_announced(&self) {
        self.memory.set(ANNOUNCED, 1);
    }
}

#[cfg(test)]
mod tests {
    use backend::DeviceId;

    use super::*;
    use crate::counts::Counters;

    #[test]
    fn a_bond_moves_only_off_a_dead_port_and_remembers_what_it_has_yet_to_announce() {
        let memory = Counters::default().open(DeviceId { domid: 0, number: 0 }, None).unwrap();
        let bond = Bond::new(2, memory.clone());
        bond.set_announced();
        let steps = [[true, false], [false, false], [false, true], [true, true], [false, false]];
        assert_eq!(steps.map(|links| bond.follow(&links)), [false, false, true, false, false]);

        let restarted = Bond::new(2, memory.clone());
        assert!(restarted.is_unannounced());
        assert_eq!((restarted.active(), restarted.failovers()), (1, 1));
        memory.set(ACTIVE, u64::MAX - 1);
        assert_eq!(restarted.active(), 0);
    }
}
