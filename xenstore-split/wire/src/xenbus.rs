//! XenBus, as in Xen's `io/xenbus.h`: how the two ends of a device meet in XenStore. Also the nodes
//! that Xoar's backends keep for Toolstacks. Trusts nobody.

use core::{fmt, str::FromStr};

use crate::message::Errno;

/// In a backend's home: its restart count, written once it serves again.
pub const READY: &str = "status/ready";
/// In a NetBack's home: its bridges, each a word that starts with its name.
pub const BRIDGES: &str = "status/bridges";
/// In a disk's backend directory: a Toolstack empties it, and BlkBack writes how many requests it
/// has answered.
pub const ANSWERED: &str = "answered";

/// The value of either end's `state` node, where it is written as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Initialising = 1,
    /// The backend has opened the device and waits for the frontend.
    InitWait,
    /// The frontend has published its rings.
    Initialised,
    Connected,
    Closing,
    Closed,
}

impl State {
    /// A word for messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Initialising => "initialising",
            Self::InitWait => "waiting",
            Self::Initialised => "initialised",
            Self::Connected => "connected",
            Self::Closing => "closing",
            Self::Closed => "closed",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (*self as u8).fmt(out)
    }
}

impl FromStr for State {
    type Err = Errno;

    /// Refuses Xen's "unknown" and the states of reconfiguration, which no device here has.
    fn from_str(text: &str) -> Result<Self, Errno> {
        use State::*;
        let all = [Initialising, InitWait, Initialised, Connected, Closing, Closed];
        all.into_iter().find(|state| text.parse() == Ok(*state as u8)).ok_or(Errno::Invalid)
    }
}
