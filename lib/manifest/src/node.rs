//! The XenStore nodes of a manifest, in a vif's backend directory.
//!
//! NetBack enforces the rules in a guest's [`RULES`], and a Gate those in its own vif's
//! [`GATE_RULES`]. The guest can read neither. Each has the same three nodes below it.
//!
//! The Toolstack writes a number to [`ASKED`]. The enforcer then takes up the rules, hands over its
//! sightings, and writes an [`Answer`] with that number to [`ANSWERED`]. It also appends sightings
//! to [`TRAFFIC`] unasked, as far as they fit, and the Toolstack empties that node.

use core::fmt;
use core::str::FromStr;
use core::time::Duration;

pub const RULES: &str = "manifest";
pub const GATE_RULES: &str = "gate";
/// In a Gate's vif: the domain id of its guest.
pub const GATE_FOR: &str = "gate-for";

pub const ASKED: &str = "asked";
pub const ANSWERED: &str = "answered";
pub const TRAFFIC: &str = "traffic";

/// A vif with a manifest has this among its permits. A NetBack from before manifests does not know
/// the word, and so refuses a vif whose rules it would ignore.
pub const PERMIT: &str = "manifest";

/// The most that [`TRAFFIC`] holds, which is within what a guest may write to a node.
pub const TRAFFIC_BYTES: usize = 2000;
/// The least time between two reports that nobody has asked for.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub asked: u64,
    /// How often the guest has been refused something that it sent.
    pub refusals: u64,
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.asked, self.refusals)
    }
}

impl FromStr for Answer {
    type Err = core::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (asked, refusals) = text.split_once(' ').unwrap_or_default();
        Ok(Self { asked: asked.parse()?, refusals: refusals.parse()? })
    }
}
