//! One station's hold on one address, and the timing of the probes that test it.

use std::net::IpAddr;
use std::time::Duration;

use crate::violation::{Holder, Violation};

/// How long the first frames from a new address wait for an objection.
pub const HOLD: Duration = Duration::from_millis(300);
/// The probes that a guest must ignore before another can have its address.
pub const SILENCE: u8 = 8;
/// The same for a machine on the wire.
const WIRE_SILENCE: u8 = 3;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A probe can be lost, so the wire is asked again while a guest goes on claiming an address.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);
/// How late the answer to a probe may come.
const PATIENCE: Duration = Duration::from_secs(3);

/// What becomes of a frame that breaks no rule. The later outweigh the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Pass,
    /// Its address is new, and whoever has it already gets time to say so.
    Wait,
    Discard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The vif's `ip=`, or a Toolstack's `address=`.
    Listed,
    /// A DHCP lease that ends then.
    Leased(Duration),
    /// The station was the first to use it.
    Taken,
}

/// A higher rank takes an address from a lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Taken,
    Given,
    Toolstack,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It settles then, if nobody objects.
    Waiting(Duration),
    Settled,
    /// A machine on the wire has it, and must ignore this many more probes to lose it.
    OnWire(u8),
}

#[derive(Clone, Copy)]
pub struct Claim {
    pub address: IpAddr,
    pub origin: Origin,
    state: State,
    /// Until then the other stations may answer the probes that its taking has caused.
    open_until: Duration,
    /// When the wire was last asked, and when the holder was.
    probed: Option<Duration>,
    challenged: Option<Duration>,
    /// The probes that the holder has had since it last used the address.
    pub unanswered: u8,
}

/// Whether `interval` has passed since `last`.
fn is_due(last: Option<Duration>, interval: Duration, now: Duration) -> bool {
    last.is_none_or(|last| now >= last + interval)
}

/// The same, and then it starts anew.
fn take_turn(last: &mut Option<Duration>, interval: Duration, now: Duration) -> bool {
    let is_due = is_due(*last, interval, now);
    if is_due {
        *last = Some(now);
    }
    is_due
}

impl Claim {
    pub fn settled(address: IpAddr, origin: Origin) -> Self {
        let (state, open_until) = (State::Settled, Duration::ZERO);
        Self { address, origin, state, open_until, probed: None, challenged: None, unanswered: 0 }
    }

    /// The caller sends the first probes.
    pub fn new(address: IpAddr, origin: Origin, now: Duration) -> Self {
        let (state, open_until) = (State::Waiting(now + HOLD), now + PATIENCE);
        Self { state, open_until, probed: Some(now), ..Self::settled(address, origin) }
    }

    /// No other station gets it by saying that it had it first.
    pub fn undisputed(self) -> Self {
        Self { open_until: Duration::ZERO, ..self }
    }

    pub fn rank(&self, now: Duration) -> Rank {
        match self.origin {
            Origin::Listed => Rank::Given,
            Origin::Leased(end) if now < end => Rank::Given,
            _ => Rank::Taken,
        }
    }

    pub fn is_settled(&self) -> bool {
        self.state == State::Settled
    }

    pub fn is_open(&self, now: Duration) -> bool {
        now < self.open_until
    }

    pub fn waits_until(&self) -> Option<Duration> {
        if let State::Waiting(end) = self.state { Some(end) } else { None }
    }

    /// True if it has just settled.
    pub fn settle(&mut self, now: Duration) -> bool {
        let is_over = self.waits_until().is_some_and(|end| now >= end);
        if is_over {
            self.state = State::Settled;
        }
        is_over
    }

    /// Judges a frame of the holder's, and says whether to ask the wire.
    pub fn used(&mut self, recheck: bool, now: Duration) -> (Result<Verdict, Violation>, bool) {
        self.unanswered = 0;
        match self.state {
            State::Settled => {
                let recheck = recheck && self.rank(now) == Rank::Taken;
                (Ok(Verdict::Pass), recheck && take_turn(&mut self.probed, RECHECK_INTERVAL, now))
            }
            State::Waiting(_) => (Ok(Verdict::Wait), false),
            State::OnWire(left) => {
                let asks = take_turn(&mut self.probed, PROBE_INTERVAL, now);
                if asks && left == 1 {
                    self.state = State::Waiting(now + HOLD);
                    return (Ok(Verdict::Wait), true);
                }
                self.state = State::OnWire(left - u8::from(asks));
                (Err(Violation::Held(self.address, Holder::Wire)), asks)
            }
        }
    }

    /// A machine on the wire has spoken for the address. That may be a proxy, which ignores
    /// probes, so a settled address is lost only to an answer. True if the wire is to be asked.
    pub fn contest(&mut self, is_answer: bool, now: Duration) -> bool {
        if self.rank(now) != Rank::Taken {
            return false;
        }
        if self.is_settled() && !is_answer {
            return take_turn(&mut self.probed, PROBE_INTERVAL, now);
        }
        self.state = State::OnWire(WIRE_SILENCE);
        false
    }

    /// Whether it is time to ask the holder again.
    pub fn challenge(&mut self, now: Duration) -> bool {
        self.rank(now) == Rank::Taken && take_turn(&mut self.challenged, PROBE_INTERVAL, now)
    }

    /// Whether the holder has ignored that many probes, and has had time for the last.
    pub fn is_abandoned(&self, probes: u8, now: Duration) -> bool {
        self.unanswered >= probes && is_due(self.challenged, PROBE_INTERVAL, now)
    }
}
