//! Tells the wire of every station after a failover, since its switches send a MAC's frames to
//! the port on which they last heard it. Guests are not involved, so paused ones are found too.

use std::time::Duration;

use backend::Memory;
use vm_settings::Bridge;

use super::ports::Place;
use super::{Switch, Wire};
use crate::announcement;
use crate::backlog::Sender;
use crate::offload::Offload;

/// The pauses before the repeats. A frame can be lost while a switch's port is still coming up.
const REPEATS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// The vifs that are announced in one round.
const BATCH: usize = 32;

#[derive(Clone, Copy)]
pub struct Announcing {
    pub due: Duration,
    /// The passes that are done, and the last vif of the one that is under way.
    passes: usize,
    after: Option<Place>,
}

impl<M: Memory> Switch<M> {
    /// Begins to announce all stations.
    pub fn announce(&mut self) {
        self.announcing = Some(Announcing { due: self.now, passes: 0, after: None });
    }

    /// Announces the next few, if it is time. True once the last pass is over.
    pub(super) fn go_on_announcing(&mut self, wire: &mut impl Wire) -> bool {
        let Some(mut progress) = self.announcing.filter(|it| it.due <= self.now) else {
            return false;
        };
        let (places, limit) = (self.vifs.after(progress.after, BATCH), self.backlog_limit());
        for &(bridge, mac, id) in &places {
            let Bridge { uplink, vlan, .. } = self.bridges[&bridge];
            let vif = self.vifs.get_mut(id).filter(|vif| uplink && !vif.superseded);
            let Some(rings) = vif.and_then(|vif| vif.rings.as_mut()) else { continue };
            wire.send(&announcement::of_mac(mac), Offload::Nothing, vlan);
            for address in self.addresses[bridge].to_announce(mac) {
                wire.send(&announcement::of_address(mac, address), Offload::Nothing, vlan);
            }
            if progress.passes == 0 {
                for query in announcement::multicast_queries() {
                    rings.keep(Sender::Switch, &query, Offload::Nothing, limit);
                }
                self.vifs.wake(id);
            }
        }
        progress.after = places.last().copied().filter(|_| places.len() == BATCH);
        if progress.after.is_none() {
            let Some(pause) = REPEATS.get(progress.passes) else {
                self.announcing = None;
                return true;
            };
            (progress.due, progress.passes) = (self.now + *pause, progress.passes + 1);
        }
        self.announcing = Some(progress);
        false
    }
}
