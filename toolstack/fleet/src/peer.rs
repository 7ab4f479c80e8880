//! What the controller knows of one host. All of it is learnt anew after a restart.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use tokio::sync::Semaphore;
use xoar_api::DomainState;

use crate::line::Line;

/// So many Guests' work goes to one host at once. A slow host therefore holds up only its own.
const TURNS: usize = 4;
const MIGRATIONS: usize = 2;

#[derive(Clone, Default)]
pub enum Reach {
    /// It has not been asked yet.
    #[default]
    Unasked,
    Up(Line),
    Silent,
}

pub struct Peer {
    known: Mutex<Known>,
    pub turns: Semaphore,
    pub migrations: Semaphore,
}

#[derive(Default)]
pub struct Known {
    pub reach: Reach,
    /// The host's own name.
    pub machine: Option<String>,
    /// The VMs that ran when it was last asked.
    pub running: HashSet<String>,
    /// When it was last surveyed, and with which address and version of its Secret.
    pub surveyed: Option<(Instant, [String; 2])>,
    /// When each Node's Lease was renewed.
    pub renewed: HashMap<String, Instant>,
    pub certificate_expires_s: Option<u64>,
}

pub fn runs(guest: &xoar_api::Guest) -> bool {
    matches!(guest.state, DomainState::Running | DomainState::Blocked)
}

impl Default for Peer {
    fn default() -> Self {
        let (turns, migrations) = (Semaphore::new(TURNS), Semaphore::new(MIGRATIONS));
        Self { known: Mutex::default(), turns, migrations }
    }
}

impl Peer {
    pub fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap()
    }

    pub fn reach(&self) -> Reach {
        self.known().reach.clone()
    }
}
