//! Why a guest's frame is dropped, and how often that is logged. The guest chooses the frames,
//! so it must not be able to flood the log.

use std::mem::discriminant;
use std::net::IpAddr;
use std::time::Duration;

use vm_settings::Permit;

use crate::frame::{Mac, mac_text};

/// A vif gets this many lines in each period, and no line twice.
const LINES: usize = 16;
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("it is malformed")]
    Malformed,
    #[error("it speaks for {}, which is not the vif's mac=", mac_text(*.0))]
    Mac(Mac),
    #[error("it has a VLAN tag, which only a bridge can add")]
    Tagged,
    #[error("it is for the host's switch port, at {}, which takes permit=switch", mac_text(*.0))]
    Control(Mac),
    #[error("a vif with ip= sends only IP and ARP")]
    Protocol,
    #[error("{0} is not in the vif's ip=; add it there, or write permit={1}")]
    Unlisted(IpAddr, Permit),
    #[error("{0} is not an address that a machine can have")]
    Unusable(IpAddr),
    #[error("it gives neighbours of {0} another MAC than the vif's")]
    Diversion(IpAddr),
    #[error("it takes permit={0} to send that from {1}")]
    Job(Permit, IpAddr),
    #[error("{0} is the address of {1}")]
    Held(IpAddr, Holder),
    #[error("{0} is one address too many; a guest that forwards needs permit=router")]
    TooMany(IpAddr),
    #[error("it is longer than the MTU of {0}")]
    TooLong(u16),
    #[error("the guest broadcasts faster than its neighbours take; a streamer needs permit=router")]
    Storm,
    #[error("a Gate sends only what its guest's rules by name need")]
    BeyondGate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Holder {
    #[error("a Toolstack")]
    Toolstack,
    #[error("a gateway, which takes permit=router")]
    Gateway,
    #[error("another guest")]
    Guest,
    #[error("a machine on the wire")]
    Wire,
}

/// What has been logged of one vif.
#[derive(Default)]
pub struct Logged {
    lines: Vec<Violation>,
    until: Duration,
}

impl Logged {
    /// Whether this one gets a line.
    pub fn admits(&mut self, violation: Violation, now: Duration) -> bool {
        if now >= self.until {
            self.lines.clear();
            self.until = now + PERIOD;
        }
        // Half are kept for the first of each kind, so that noise of one hides no other.
        let is_alike = |line: &Violation| discriminant(line) == discriminant(&violation);
        let limit = if self.lines.iter().any(is_alike) { LINES / 2 } else { LINES };
        let is_news = self.lines.len() < limit && !self.lines.contains(&violation);
        self.lines.extend(is_news.then_some(violation));
        is_news
    }
}
