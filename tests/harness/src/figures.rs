//! Figures of a running host that several test programs compare.

use crate::Xoar;

impl Xoar {
    /// How many of a service VM's rollbacks followed a crash or a hang.
    #[track_caller]
    pub fn crashes(&self, name: &str) -> u64 {
        self.service(name)["rollbacks"]["crashes"].as_u64().expect("a count")
    }

    /// Xen's free memory.
    #[track_caller]
    pub fn free_kib(&self) -> u64 {
        self.json(&["info"])["memory"]["free_kib"].as_u64().expect("a number")
    }
}
