//! Takes a guest off its hosts: when it is deleted, and when its host has lost its power.
//!
//! A silent host may have lost no more than its NetBack. So nothing follows from silence, until an
//! administrator says with the `out-of-service` taint that the power is off.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use serde_json::json;

use super::look::{Halt, Look, Result};
use super::pods::release;
use crate::cluster::{self, if_found};
use crate::fleet::Fleet;
use crate::host::is_out_of_service;
use crate::names::{self, Identity};
use crate::peer::Reach;
use crate::resources::{Guest, Host, Node, Place, Pod, State};

/// Asks the server, since a stale taint would start a second copy.
async fn is_off(fleet: &Fleet, node: &str) -> cluster::Result<bool> {
    let is_tainted = fleet.nodes.get(None, node).is_some_and(|it| is_out_of_service(&it));
    Ok(is_tainted
        && fleet.cluster.get::<Node>(None, node).await?.is_some_and(|it| is_out_of_service(&it)))
}

/// Has a silent host delete a guest and its disks when it answers again.
async fn note_leftover(fleet: &Fleet, host: &str, id: &Identity) -> cluster::Result<()> {
    let patch = json!({"status": {"leftovers": {&id.uid: id.vm}}});
    if_found(fleet.cluster.patch::<Host>(None, host, patch).await).map(drop)
}

impl Look<'_> {
    pub async fn note_leftover(&self, place: &Place) -> Result<()> {
        Ok(note_leftover(self.fleet, &place.host, &self.id).await?)
    }

    /// A host must first delete what it has left of the guest, which has the same names.
    pub async fn await_clearing(&self, place: &Place) -> Result<()> {
        match self.fleet.cluster.get::<Host>(None, &place.host).await? {
            Some(host) if host.status.leftovers.contains_key(&self.id.uid) => Err(self.soon()),
            _ => Ok(()),
        }
    }

    /// Returns those of the guest's places whose hosts are silent, if all of those are off.
    async fn require_off(&mut self, state: State) -> Result<Vec<Place>> {
        let mut silent = Vec::new();
        for place in Vec::from_iter(self.status.places().cloned()) {
            if self.line(&place)?.is_some() {
                continue;
            } else if !is_off(self.fleet, &place.node).await? {
                let why = format!(
                    "{} is silent and may still run it, so it waits for that host",
                    place.host
                );
                return Err(self.wait(6, state, "HostSilent", &why));
            }
            silent.push(place);
        }
        Ok(silent)
    }

    /// Deletes the guest and its disks wherever they may be.
    pub async fn vacate(&mut self, state: State) -> Result<()> {
        let off = self.require_off(state).await?;
        self.confirm().await?;
        for place in Vec::from_iter(self.status.places().cloned()) {
            if off.contains(&place) {
                self.note_leftover(&place).await?;
                continue;
            }
            let (line, id) = (self.line(&place)?.ok_or(self.soon())?, self.id.clone());
            let cleared = line.run(move |line| line.clear(&id)).await;
            cleared.map_err(|error| self.retry(state, &place.host, &error))?;
            self.fleet.peer(&place.host).known().running.remove(&self.id.vm);
        }
        Ok(())
    }

    pub async fn outlast_silence(&mut self) -> Result<Duration> {
        let Some(Place { host, .. }) = self.require_off(State::Unknown).await?.pop() else {
            return Err(self.soon());
        };
        if self.status.has_disks && !self.guest.spec.disposable {
            let why =
                format!("{host} is out of service and has its disks, so it waits for that host");
            return Err(self.wait(6, State::Stopped, "HostOutOfService", &why));
        }
        self.vacate(State::Unknown).await?;
        let halt = self.unplace();
        let why = format!("{host} is out of service, so it starts afresh on another host");
        self.say(State::Pending, "Rescheduling", &why);
        Err(halt)
    }

    /// Its host answers. What follows may wait for long without saying anything.
    pub fn forget_silence(&mut self) {
        let reason = self.status.conditions.first().map(|it| it.reason.as_str());
        if matches!(reason, Some("HostSilent" | "HostOutOfService")) {
            self.say(State::Starting, "Starting", "");
        }
    }

    pub async fn delete(&mut self) -> Result<Duration> {
        if !self.guest.finalizers().iter().any(|it| it == names::FINALIZER) {
            return Err(Halt::Gone);
        }
        let peer = self.status.place.as_ref().map(|place| self.fleet.peer(&place.host));
        let _turn =
            peer.as_ref().map(|it| it.turns.try_acquire()).transpose().map_err(|_| self.soon())?;
        self.vacate(State::Deleting).await?;
        self.release_old_rooms().await?;
        for number in [self.status.room, self.status.spare()] {
            release(self.fleet, &self.id.room(number)).await?;
        }
        self.fleet.cluster.delete::<Pod>(self.namespace(), &self.id.claim()).await?;
        self.fleet.cluster.hold(&self.guest, false).await?;
        Err(Halt::Gone)
    }
}

/// Deletes the guests of rooms that have no Guest. A tenant can take the finalizer off its Guest,
/// and must not keep the VM that way while its quota is free again.
pub fn clear_orphans(fleet: &Arc<Fleet>) {
    for room in
        fleet.pods.store.state_filter(|it| it.metadata.namespace.as_deref() == fleet.namespace())
    {
        let (Some(vm), Some(uid)) =
            (room.annotations().get(names::VM), room.labels().get(names::GUEST))
        else {
            continue;
        };
        let Some((namespace, name)) = names::guest_of(vm) else { continue };
        if fleet
            .guests
            .get(Some(namespace), name)
            .is_some_and(|it| it.metadata.uid.as_ref() == Some(uid))
        {
            continue;
        }
        let Some(turn) = fleet.try_turn(uid.clone()) else { continue };
        let (fleet, id) = (fleet.clone(), Identity { vm: vm.clone(), uid: uid.clone() });
        tokio::spawn(async move {
            if let Err(error) = clear_orphan(&fleet, &room, &id).await {
                crate::log(format_args!("guest {}: cannot delete it: {error}", id.vm));
            }
            drop(turn);
        });
    }
}

async fn clear_orphan(fleet: &Fleet, room: &Pod, id: &Identity) -> anyhow::Result<()> {
    let (namespace, name) = names::guest_of(&id.vm).unwrap_or_default();
    let guest = fleet.cluster.get::<Guest>(Some(namespace), name).await?;
    if guest.is_some_and(|guest| Identity::of(&guest) == *id) {
        return Ok(());
    }
    let node = room.spec.node_name.as_deref().unwrap_or_default();
    let host = names::host_of(node);
    if fleet.hosts.get(None, host).is_some() {
        let own = id.clone();
        match fleet.peer(host).reach() {
            Reach::Up(line) => line.run(move |line| line.clear(&own)).await?,
            Reach::Silent if is_off(fleet, node).await? => note_leftover(fleet, host, id).await?,
            _ => return Ok(()),
        }
    }
    Ok(release(fleet, &room.name_any()).await?)
}
