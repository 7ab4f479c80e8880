//! What work costs a host: its instructions, and a fixed price for each VM exit.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The instructions that stand for the hardware's share of a VM exit and of the entry after it.
const EXIT_PRICE: f64 = 1000.0;
/// The name for what Xen does while no domain has the CPU.
const XEN: &str = "xen";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub instructions: f64,
    pub exits: f64,
}

impl Usage {
    pub fn cost(self) -> f64 {
        self.instructions + EXIT_PRICE * self.exits
    }

    fn add(&mut self, other: Self, times: f64) {
        self.instructions += other.instructions * times;
        self.exits += other.exits * times;
    }
}

/// What some work took of the whole host. The domains add up to the whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Breakdown {
    #[serde(flatten)]
    pub host: Usage,
    /// By the clock of the machine that runs the emulator.
    pub wall_seconds: f64,
    pub domains: BTreeMap<String, Usage>,
}

impl Breakdown {
    /// Whatever the domains did not use of `host` is Xen's own.
    pub fn new(host: Usage, wall_seconds: f64, mut domains: BTreeMap<String, Usage>) -> Self {
        let mut rest = host;
        domains.values().for_each(|usage| rest.add(*usage, -1.0));
        domains.insert(XEN.into(), rest);
        Self { host, wall_seconds, domains }
    }

    /// The sum of `parts`, for each of the `units` of work that they did together.
    pub fn per_unit(parts: &[Self], units: f64) -> Self {
        let mut each = Self::default();
        for part in parts {
            each.host.add(part.host, 1.0 / units);
            each.wall_seconds += part.wall_seconds / units;
            for (name, usage) in &part.domains {
                each.domains.entry(name.clone()).or_default().add(*usage, 1.0 / units);
            }
        }
        each
    }

    /// The one whose cost is in the middle, or the cheaper of two that are.
    pub fn median(all: &[Self]) -> Option<&Self> {
        let mut sorted = Vec::from_iter(all);
        sorted.sort_by(|a, b| a.host.cost().total_cmp(&b.host.cost()));
        sorted.get(all.len().checked_sub(1)? / 2).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage(instructions: f64, exits: f64) -> Usage {
        Usage { instructions, exits }
    }

    #[test]
    fn a_cost_is_the_instructions_and_a_thousand_for_each_exit_for_each_unit() {
        let part = |host, guest| Breakdown::new(host, 3.0, [("guest".into(), guest)].into());
        let parts = [
            part(usage(9000.0, 6.0), usage(8000.0, 6.0)),
            part(usage(3000.0, 2.0), usage(2000.0, 2.0)),
        ];
        let each = Breakdown::per_unit(&parts, 4.0);
        assert_eq!((each.host.cost(), each.wall_seconds), (5000.0, 1.5));
        assert_eq!((each.domains["guest"].cost(), each.domains[XEN].cost()), (4500.0, 500.0));
    }

    #[test]
    fn the_median_is_chosen_by_cost() {
        let all = [usage(10.0, 9.0), usage(5000.0, 0.0), usage(20.0, 1.0)]
            .map(|host| Breakdown { host, ..Breakdown::default() });
        assert_eq!(Breakdown::median(&all), Some(&all[1]));
        assert_eq!(Breakdown::median(&all[1..]), Some(&all[2]));
        assert_eq!(Breakdown::median(&[]), None);
    }
}
