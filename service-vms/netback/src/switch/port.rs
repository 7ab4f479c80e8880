//! One vif's place on the switch, and the checks on each packet that its guest sends.

use std::time::Duration;

use backend::DeviceId;

use super::outcome::Outcome;
use super::throttle::Throttle;
use crate::addresses::{Addresses, Verdict};
use crate::copier::Frame;
use crate::counts::{Meter, RECEIVED_BYTES, RECEIVED_DROPS, RECEIVED_PACKETS};
use crate::filter::Identity;
use crate::frame::Mac;
use crate::guard::Guard;
use crate::guard::splices::Splices;
use crate::netif::Fault;
use crate::offload::{Offload, Pending};
use crate::queue::Fetched;
use crate::vif::Rings;
use crate::violation::{Logged, Violation};

/// The frames of one vif that may wait for a new address, and their bytes.
const HELD_FRAMES: usize = 32;
const HELD_BYTES: usize = 16 << 10;

pub struct Port<M> {
    pub id: DeviceId,
    pub bridge: usize,
    pub identity: Identity,
    pub mtu: Option<u16>,
    pub throttle: Option<Throttle>,
    pub meter: Meter,
    /// Its manifest.
    pub guard: Option<Guard>,
    /// It is the Gate of that domain.
    pub gate_for: Option<u16>,
    pub splices: Splices,
    /// The vif with that MAC records its frames. A recorder has its own here.
    pub recorder: Option<Mac>,
    pub owner: Option<u16>,
    /// The domain whose share it uses. A QemuVM uses its guest's.
    pub guest: u16,
    /// The round in which it last had a turn to send.
    pub last_turn: u64,
    pub rings: Option<Rings<M>>,
    /// It is a QemuVM's, and may share its MAC with the vif of that QemuVM's guest.
    pub emulated: bool,
    /// That vif is connected, and gets the frames.
    pub superseded: bool,
    /// Frames whose address is not the guest's yet.
    pub held: Vec<(Vec<u8>, Offload)>,
    logged: Logged,
}

impl<M> Port<M> {
    pub fn new(id: DeviceId, bridge: usize, identity: Identity, meter: Meter) -> Self {
        Self {
            id,
            bridge,
            identity,
            mtu: None,
            throttle: None,
            meter,
            guard: None,
            gate_for: None,
            splices: Splices::default(),
            recorder: None,
            owner: None,
            guest: id.domid,
            last_turn: 0,
            rings: None,
            emulated: false,
            superseded: false,
            held: Vec::new(),
            logged: Logged::default(),
        }
    }

    /// Judges a frame by the vif's settings and the bridge's addresses.
    pub fn judge(
        &self,
        data: &[u8],
        addresses: &mut Addresses,
        now: Duration,
    ) -> Result<Verdict, Violation> {
        let mut verdict = Verdict::Pass;
        for used in self.identity.may_send(data)?.into_iter().flatten() {
            verdict = verdict.max(addresses.judge(self.identity.mac, used, now)?);
        }
        Ok(verdict)
    }

    /// Keeps a frame that waits for a new address, if there is room.
    pub fn hold(&mut self, data: &[u8], offload: Offload) -> bool {
        let size = self.held.iter().map(|(held, _)| held.len()).sum::<usize>() + data.len();
        let has_room = self.held.len() < HELD_FRAMES && size <= HELD_BYTES;
        self.held.extend(has_room.then(|| (data.to_vec(), offload)));
        has_room
    }

    /// When its `rate=` lets it send again, unless it may now.
    pub fn throttled_until(&self, now: Duration) -> Option<Duration> {
        self.throttle.as_ref()?.holds_until(now)
    }

    /// Moves what its rings have counted to its meter.
    pub fn count_received(&mut self) {
        let Some(rings) = &mut self.rings else { return };
        let received = std::mem::take(&mut rings.received);
        self.meter.add(RECEIVED_BYTES, received.bytes);
        self.meter.add(RECEIVED_PACKETS, received.packets);
        self.meter.add(RECEIVED_DROPS, received.drops);
    }

    pub fn report(&mut self, violation: Violation, now: Duration, outcome: &mut Outcome) {
        if self.logged.admits(violation, now) {
            outcome.violations.push((self.id, violation));
        }
    }

    pub fn fail(&mut self, fault: Fault, outcome: &mut Outcome) {
        self.rings = None;
        outcome.failed.push((self.id, fault));
    }
}

/// The packet's frame, if all of it was copied and the work that it leaves can be done.
pub fn frame_of(fetched: &Fetched, copied: &[bool], buffer: &mut [u8]) -> Option<Frame> {
    let Fetched { packet, bytes, copies } = fetched;
    // Otherwise the buffer still holds another guest's bytes.
    if copies.is_empty() || copies.iter().any(|&copy| !copied[copy]) {
        return None;
    }
    let mut prepare = |size| Pending::prepare(&mut buffer[bytes.clone()], size).ok_or(());
    let offload = match packet.segment_size {
        Some(size) => Offload::Pending(size.validate(|size| prepare(Some(size))).ok()?),
        None if packet.checksum_blank => Offload::Pending(prepare(None).ok()?),
        None => Offload::Nothing,
    };
    Some(Frame { bytes: bytes.clone(), offload })
}
