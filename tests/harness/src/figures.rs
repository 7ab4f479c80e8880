//! Figures of a running host that several test programs compare.

use std::time::Duration;

use crate::{Xoar, wait_until};

impl Xoar {
    /// How many of a service VM's rollbacks followed a crash or a hang.
    #[track_caller]
    pub fn crashes(&self, name: &str) -> u64 {
        self.service(name)["rollbacks"]["crashes"].as_u64().expect("a count")
    }

    /// Xen's own clock, by which every timer on the host runs.
    #[track_caller]
    pub fn uptime(&self) -> Duration {
        Duration::from_nanos(self.json(&["info"])["uptime_ns"].as_u64().expect("a number"))
    }

    /// Waits until each timer on the host that is now at most `period` away has been due.
    #[track_caller]
    pub fn wait_for_timers(&self, period: Duration) {
        let due = self.uptime() + period;
        wait_until("the host's timers", || self.uptime() > due);
    }

    /// Xen's free memory.
    #[track_caller]
    pub fn free_kib(&self) -> u64 {
        self.json(&["info"])["memory"]["free_kib"].as_u64().expect("a number")
    }
}
