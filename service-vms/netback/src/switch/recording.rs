//! Copies a vif's frames to its recorder, which is a vif on the same bridge that neither sends nor
//! gets anything else. A frame that cannot be copied does not pass, so that the record is whole.

use backend::{DeviceId, Memory};

use super::Switch;
use super::port::Port;
use crate::backlog::Sender;
use crate::copier::{Copier, Frame};

impl<M> Port<M> {
    pub fn is_recorder(&self) -> bool {
        self.recorder == Some(self.identity.mac)
    }
}

impl<M: Memory> Switch<M> {
    /// Says whether a frame may go from or to that vif, and has it recorded if the vif has a recorder.
    pub(super) fn record(&mut self, id: DeviceId, frame: &Frame, copier: &mut impl Copier) -> bool {
        let Some(vif) = self.vifs.get_mut(id) else { return true };
        let Some(mac) = vif.recorder else { return true };
        if vif.is_recorder() {
            return false;
        }
        let (bridge, owner, limit) = (vif.bridge, vif.owner, self.backlog_limit());
        let mut is_recorded = false;
        self.vifs.visit(bridge, mac..=mac, |vif| {
            let is_its_own = vif.is_recorder() && vif.owner == owner;
            if let Some(rings) = vif.rings.as_mut().filter(|_| is_its_own) {
                let data = &copier.buffer()[frame.bytes.clone()];
                is_recorded = rings.keep_whole(data, frame.offload, limit);
            }
        });
        is_recorded
    }

    /// Gives a vif a frame, if that can be recorded.
    pub(super) fn give_recorded(
        &mut self,
        id: DeviceId,
        sender: Sender,
        frame: &Frame,
        copier: &mut impl Copier,
    ) {
        let (is_recorded, limit) = (self.record(id, frame, copier), self.backlog_limit());
        match self.vifs.rings(id) {
            Some(rings) if is_recorded => rings.deliver(sender, frame, copier, limit),
            Some(rings) => rings.received.drops += 1,
            None => {}
        }
    }
}
