//! How the latest runs have ended, for `xoar wait` and for the logs of guests that are gone.

use std::collections::{BTreeMap, VecDeque};

use xoar_api::Exit;

use crate::domain::Domain;

/// This is enough for a client that stops all guests of a full host and then asks about each.
const MAX_EXITS: usize = 2048;

#[derive(Default)]
pub struct Exits {
    /// The runs' serial numbers, in the order in which they ended.
    order: VecDeque<u64>,
    /// Each exit comes with the QemuVM whose console was the run's serial port.
    by_serial: BTreeMap<u64, (Exit, Option<Domain>)>,
}

impl Exits {
    /// Notes an exit, and returns whether that run had none before.
    pub fn add(&mut self, exit: Exit, serial_port: Option<Domain>) -> bool {
        let serial = exit.serial;
        let is_new = self.by_serial.insert(serial, (exit, serial_port)).is_none();
        if is_new {
            self.order.push_back(serial);
        }
        if self.order.len() > MAX_EXITS
            && let Some(oldest) = self.order.pop_front()
        {
            self.by_serial.remove(&oldest);
        }
        is_new
    }

    pub fn get(&self, serial: u64) -> Option<&Exit> {
        self.by_serial.get(&serial).map(|(exit, _)| exit)
    }

    pub fn serial_port(&self, serial: u64) -> Option<Domain> {
        self.by_serial.get(&serial)?.1
    }

    /// Returns the exits, beginning with the run that ended last.
    pub fn latest(&self) -> impl Iterator<Item = &Exit> {
        self.order.iter().rev().filter_map(|serial| self.get(*serial))
    }

    /// Finds the newest run before `limit` that had this name or domain id.
    pub fn find_before(&self, guest: &str, limit: u64) -> Option<u64> {
        let (id, mut earlier) = (guest.parse(), self.by_serial.range(..limit));
        let found = earlier.rfind(|(_, (exit, _))| exit.name == guest || id == Ok(exit.domid));
        found.map(|(serial, _)| *serial)
    }
}
