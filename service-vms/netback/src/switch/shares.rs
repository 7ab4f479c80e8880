//! Shares the switch and its wire among guests, however many vifs each has and whatever it sends.
//!
//! Each guest has an account of the work that its packets have caused. A round serves the guests
//! that have had the least, up to a quantum beyond the lowest account. A guest that was idle is
//! first raised to that level, so nobody can save up, and one that is alone is never held back.
//! Work is counted in bytes: a step that takes as long as copying 4 KiB counts 4,096.

use std::collections::BTreeMap;
use std::time::Duration;

use nic::MAX_WORKERS;

use super::anticipation::Anticipation;

/// The work for a vif's turn, for a packet, for each slot of it, and for each segment that TCP's
/// data in it is cut into.
const TURN: u64 = 16 << 10;
const PACKET: u64 = 4 << 10;
const SLOT: u64 = 512;
const SEGMENT: u64 = 256;
/// What a guest has done for it in one round.
const QUANTUM: u64 = 256 << 10;
/// What a guest may add to the NIC's queue while that is long. It is room for acknowledgements.
const TRICKLE: u64 = 64 << 10;
/// A NIC whose queue stays long for more than this is stuck, and must not stop local traffic.
const PATIENCE: Duration = Duration::from_millis(100);

/// A guest's broadcasts and multicasts take the time of those that receive them, so they have a
/// rate: 200 frames and 20,000 copies a second, of 1,514 bytes, and two seconds' worth at once.
const GROUP_FRAME: Duration = Duration::from_millis(5);
const GROUP_COPY: Duration = Duration::from_micros(50);
const GROUP_BYTES: usize = 1514;
const GROUP_BURST: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Account {
    served: u64,
    /// The work that it has put in each worker's queue to the NIC, and in which spell.
    queued: [(u64, u64); MAX_WORKERS],
    /// The time up to which it has used its rate of broadcasts.
    broadcast_until: Duration,
}

#[derive(Default)]
pub struct Shares {
    /// By domain id.
    accounts: BTreeMap<u16, Account>,
    /// The lowest account among the guests that had packets in the latest round.
    level: u64,
    /// The worker whose queue to the NIC is meant.
    pub worker: usize,
    spells: [Spell; MAX_WORKERS],
    pub anticipation: Anticipation,
}

/// Each round that finds its queue to the NIC short begins a new one.
#[derive(Clone, Copy, Default)]
struct Spell {
    number: u64,
    /// When it ends at the latest, if the queue is long.
    congested_until: Option<Duration>,
}

impl Shares {
    fn account(&mut self, guest: u16) -> &mut Account {
        self.accounts.entry(guest).or_default()
    }

    pub fn forget(&mut self, guest: u16) {
        self.accounts.remove(&guest);
    }

    pub fn begin_round(&mut self, is_congested: bool, now: Duration) {
        self.anticipation.begin_round(now);
        let spell = &mut self.spells[self.worker];
        if !is_congested || spell.congested_until.is_some_and(|until| now >= until) {
            *spell = Spell { number: spell.number + 1, congested_until: None };
        } else {
            spell.congested_until.get_or_insert(now + PATIENCE);
        }
    }

    /// Until when a guest has to wait for the NIC at the most, if it has to.
    pub fn awaits_wire(&self, guest: u16) -> Option<Duration> {
        let Spell { number, congested_until } = self.spells[self.worker];
        let until = congested_until?;
        let (queued, spell) = self.accounts.get(&guest)?.queued[self.worker];
        (spell == number && queued >= TRICKLE).then_some(until)
    }

    /// Takes note of the guests that have packets in this round.
    pub fn admit(&mut self, guests: impl Iterator<Item = u16>) {
        if let Some(lowest) = guests.map(|guest| self.served(guest)).min() {
            self.level = lowest.min(self.lowest_expected().unwrap_or(lowest));
        }
    }

    /// The lowest account among the guests whose downloads are under way.
    pub fn lowest_expected(&self) -> Option<u64> {
        self.anticipation.expected().map(|guest| self.served(guest)).min()
    }

    /// Whether a guest would get no turn beside one whose account is at `other`.
    pub fn is_ahead(&self, guest: u16, other: u64) -> bool {
        self.served(guest) + TURN >= other + self.quantum()
    }

    fn quantum(&self) -> u64 {
        if self.spells[self.worker].congested_until.is_some() { TRICKLE } else { QUANTUM }
    }

    pub fn served(&self, guest: u16) -> u64 {
        self.accounts.get(&guest).map_or(0, |account| account.served).max(self.level)
    }

    /// Gives one of a guest's vifs a turn, unless the guest has had its quantum.
    pub fn turn(&mut self, guest: u16) -> Option<Turn<'_>> {
        let (served, limit) = (self.served(guest) + TURN, self.level + self.quantum());
        if self.is_ahead(guest, self.level) {
            return None;
        }
        let account = self.account(guest);
        account.served = served;
        Some(Turn { served: &mut account.served, limit })
    }

    /// Charges for what a frame has caused beyond its first copy.
    pub fn charge(&mut self, guest: u16, frame: Work) {
        let worker = self.worker;
        let (spell, each) = (self.spells[worker].number, frame.bytes as u64 + PACKET);
        let copies = (frame.receivers + usize::from(frame.is_on_wire)) as u64;
        self.anticipation.note_sent(each * copies.max(1));
        let account = self.account(guest);
        account.served +=
            copies.saturating_sub(1) * each + copies * SEGMENT * frame.segments as u64;
        if frame.is_on_wire {
            let queued = &mut account.queued[worker];
            *queued = (each + if queued.1 == spell { queued.0 } else { 0 }, spell);
        }
    }

    /// Counts a frame from the wire toward its receiver's share. That makes way for as much of a
    /// neighbour's work, but stops short of holding the receiver's own acknowledgements back.
    pub fn charge_received(&mut self, guest: u16, bytes: usize, now: Duration) {
        let (served, work) = (self.served(guest), bytes as u64 + PACKET);
        let most = self.level + self.quantum() / 2;
        self.account(guest).served = served.max(most.min(served + work));
        self.anticipation.note_received(guest, work, now);
    }

    pub fn may_broadcast(&mut self, guest: u16, now: Duration) -> bool {
        self.account(guest).broadcast_until < now + GROUP_BURST
    }

    pub fn charge_broadcast(&mut self, guest: u16, frame: Work, now: Duration) {
        let copies = GROUP_COPY * frame.receivers as u32;
        let each = if frame.receivers == 0 { copies } else { copies.max(GROUP_FRAME) };
        let parts = frame.bytes.div_ceil(GROUP_BYTES).max(frame.segments);
        let until = &mut self.account(guest).broadcast_until;
        *until = now.max(*until) + each * parts as u32;
    }
}

/// What became of one frame.
#[derive(Clone, Copy)]
pub struct Work {
    pub bytes: usize,
    /// It is 0 unless the frame is still to be cut.
    pub segments: usize,
    pub receivers: usize,
    pub is_on_wire: bool,
}

/// What is left of a guest's quantum.
pub struct Turn<'a> {
    served: &'a mut u64,
    limit: u64,
}

impl Turn<'_> {
    /// Pays for a packet, unless the quantum is used up.
    pub fn pay(&mut self, bytes: usize, slots: usize) -> bool {
        let is_open = *self.served < self.limit;
        if is_open {
            *self.served += bytes as u64 + PACKET + SLOT * slots as u64;
        }
        is_open
    }
}
