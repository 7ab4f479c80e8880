//! Joins a Gate's splices to the switch. They are kept with the Gate's vif, and so end with it.

use backend::{DeviceId, Memory};
use manifest::splice::Order;

use super::Switch;
use super::confinement::Pair;
use crate::backlog::Sender;
use crate::copier::{Copier, Frame};
use crate::frame::ETHERNET_HEADER;
use crate::guard::splices::Crossing;
use crate::violation::Violation;

impl<M: Memory> Switch<M> {
    /// Carries out the order in a frame that a Gate has sent to its guest's vif.
    pub(super) fn obey(
        &mut self,
        pair: Pair,
        guest: DeviceId,
        frame: &[u8],
    ) -> Result<(), Violation> {
        let order = Order::parse(&frame[ETHERNET_HEADER..]).ok_or(Violation::Malformed)?;
        let guard = self.vifs.get_mut(guest).and_then(|vif| vif.guard.as_ref());
        if let Order::Join(splice) = &order
            && !guard.is_some_and(|guard| guard.lets_gate_splice(splice))
        {
            return Err(Violation::BeyondGate);
        }
        self.gate(pair).into_iter().for_each(|gate| gate.splices.obey(order));
        Ok(())
    }

    /// Gives a frame that is for a Gate to its guest instead, if a splice says so.
    pub(super) fn splice_inward(
        &mut self,
        pair: Pair,
        sender: Sender,
        frame: &Frame,
        copier: &mut impl Copier,
    ) -> bool {
        let (data, limit) = (&mut copier.buffer()[frame.bytes.clone()], self.backlog_limit());
        let Some(vif) = data.first_chunk().and_then(|mac| self.guest_of(pair, *mac)) else {
            return false;
        };
        let (id, guest) = (vif.id, vif.guest);
        if vif.mtu.is_some_and(|mtu| frame.offload.largest_payload(data) > mtu.into()) {
            return false;
        }
        let Some(gate) = self.gate(pair) else { return false };
        let Some(rings) = &mut gate.rings else { return false };
        let Crossing::Guest(copy) = gate.splices.inward(data, frame.offload) else { return false };
        if let Some(mut copy) = copy {
            // That is how the Gate knows that the guest has it already.
            copy[6..12].copy_from_slice(&gate.identity.mac);
            rings.keep(sender, &copy, frame.offload, limit);
            let gate = gate.id;
            self.vifs.wake(gate);
        }
        if sender == Sender::Wire {
            self.shares.charge_received(guest, frame.bytes.len(), self.now);
        }
        self.give_recorded(id, sender, frame, copier);
        true
    }
}
