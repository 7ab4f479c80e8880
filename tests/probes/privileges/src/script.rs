//! What the commands of a script share: their arguments, and waiting.

use alloc::vec::Vec;
use core::time::Duration;

use nanos::{DomId, time};

const NAP: Duration = Duration::from_millis(250);

/// A command's `NAME=DOMID` pairs.
pub struct Domains(pub Vec<(&'static str, DomId)>);

impl Domains {
    pub fn get(&self, wanted: &str) -> DomId {
        self.0.iter().find(|(name, _)| *name == wanted).expect("an argument is missing").1
    }
}

pub fn until<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    loop {
        match ready() {
            Some(value) => return value,
            None => time::sleep(NAP),
        }
    }
}
