//! Shares the switch and its wire among guests, however many vifs each has and whatever it sends.
//!
//! Each guest has an account of the work that its packets have caused. A round serves the guests
//! that have had the least, up to a quantum beyond the lowest account. A guest that was idle is
//! first raised to that level, so nobody can save up, and one that is alone is never held back.
//! Work is counted in bytes: a step that takes as long as copying 4 KiB counts 4,096.

use std::collections::BTreeMap;
use std::time::Duration;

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
/// rate: 1,000 frames and 20,000 copies a second, of 1,514 bytes, and a second's worth at once.
const GROUP_FRAME: Duration = Duration::from_millis(1);
const GROUP_COPY: Duration = Duration::from_micros(50);
const GROUP_BYTES: usize = 1514;
const GROUP_BURST: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Account {
    served: u64,
    /// The work that it has put in the NIC's queue, and in which spell.
    queued: (u64, u64),
    /// The time up to which it has used its rate of broadcasts.
    broadcast_until: Duration,
}

#[derive(Default)]
pub struct Shares {
    /// By domain id.
    accounts: BTreeMap<u16, Account>,
    /// The lowest account among the guests that had packets in the latest round.
    level: u64,
    /// Each round that finds the NIC's queue short begins a new spell.
    spell: u64,
    /// When this spell ends at the latest, if the queue is long.
    congested_until: Option<Duration>,
}

impl Shares {
    fn account(&mut self, guest: u16) -> &mut Account {
        self.accounts.entry(guest).or_default()
    }

    pub fn forget(&mut self, guest: u16) {
        self.accounts.remove(&guest);
    }

    /// Begins a round.
    pub fn note_wire(&mut self, is_congested: bool, now: Duration) {
        if !is_congested || self.congested_until.is_some_and(|until| now >= until) {
            (self.spell, self.congested_until) = (self.spell + 1, None);
        } else {
            self.congested_until.get_or_insert(now + PATIENCE);
        }
    }

    /// Until when a guest has to wait for the NIC at the most, if it has to.
    pub fn awaits_wire(&self, guest: u16) -> Option<Duration> {
        let until = self.congested_until?;
        let (queued, spell) = self.accounts.get(&guest)?.queued;
        (spell == self.spell && queued >= TRICKLE).then_some(until)
    }

    /// Takes note of the guests that have packets in this round.
    pub fn admit(&mut self, guests: impl Iterator<Item = u16> + Clone) {
        let lowest = guests.clone().map(|guest| self.served(guest)).min();
        self.level = lowest.unwrap_or(self.level);
    }

    pub fn served(&self, guest: u16) -> u64 {
        self.accounts.get(&guest).map_or(0, |account| account.served).max(self.level)
    }

    /// Gives one of a guest's vifs a turn, unless the guest has had its quantum.
    pub fn turn(&mut self, guest: u16) -> Option<Turn<'_>> {
        let limit = self.level + if self.congested_until.is_some() { TRICKLE } else { QUANTUM };
        let served = Some(self.served(guest) + TURN).filter(|served| *served < limit)?;
        let account = self.account(guest);
        account.served = served;
        Some(Turn { served: &mut account.served, limit })
    }

    /// Charges for what a frame has caused beyond its first copy.
    pub fn charge(&mut self, guest: u16, frame: Work) {
        let (spell, each) = (self.spell, frame.bytes as u64 + PACKET);
        let copies = (frame.receivers + usize::from(frame.is_on_wire)) as u64;
        let account = self.account(guest);
        account.served +=
            copies.saturating_sub(1) * each + copies * SEGMENT * frame.segments as u64;
        if frame.is_on_wire {
            let earlier = if account.queued.1 == spell { account.queued.0 } else { 0 };
            account.queued = (earlier + each, spell);
        }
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
