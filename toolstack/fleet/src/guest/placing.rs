//! Gets a Guest its place from the scheduler.

use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

use super::look::{Halt, LONGEST, Look, Result};
use super::plan::Plan;
use super::pods::joins;
use crate::cluster::{self, is_deleted, is_held};
use crate::names::{self, BLKBACK, BRIDGES, NETBACK};
use crate::resources::{GuestStatus, Place, Source, State};

/// What has become of a room.
pub enum Offer {
    Place(Place),
    /// The scheduler has found no Node, for this reason.
    None(String),
    /// The room is of no use, and the next must be asked for.
    Void,
}

impl Look<'_> {
    pub fn source(&self) -> Source {
        self.status.image.as_deref().cloned().unwrap_or_default()
    }

    pub fn invalid(&mut self, reason: &str, why: &str) -> Halt {
        self.wait(LONGEST, State::Invalid, reason, why)
    }

    /// A new Guest costs no request until its turn is near. The requests for a burst would otherwise
    /// all come before the rooms, while the scheduler has nothing to do.
    pub fn await_first_turn(&mut self) -> Result<()> {
        let is_new = self.status == GuestStatus::default() && !is_held(&self.guest);
        match is_new && !self.fleet.groups.approach_turn(&self.group(), &self.id.vm) {
            true => Err(self.stay_in_line(LONGEST)),
            false => Ok(()),
        }
    }

    pub async fn schedule(&mut self) -> Result<()> {
        self.await_retry()?;
        let (guest, source) = (self.guest.clone(), self.find_image()?);
        let plan = Plan::new(&guest, &source).map_err(|why| self.invalid("BadSpec", &why))?;
        if self.room(self.status.room).is_none() {
            plan.check().map_err(|why| self.invalid("BadSpec", &why))?;
            self.require_bridges().await?;
        }
        if let Err(error) = self.claim(&plan).await {
            return Err(self.refused(State::Pending, error));
        }
        match self.offer(self.status.room, &plan, State::Pending).await? {
            Offer::None(why) => Err(self.wait(LONGEST, State::Pending, "Unschedulable", &why)),
            Offer::Void => Err(self.unplace()),
            Offer::Place(place) => {
                (self.status.place, self.status.image) = (Some(place), Some(source.clone().into()));
                self.say(State::Starting, "Starting", "");
                Ok(self.save().await?)
            }
        }
    }

    fn find_image(&mut self) -> Result<Source> {
        let name = &self.guest.spec.image;
        let (reason, why) = match self.fleet.images.get(None, name) {
            None => ("NoImage", format!("there is no Image {name}")),
            Some(image) => match (image.status.size_bytes, &image.status.message) {
                (Some(size_bytes), _) => {
                    return Ok(Source { spec: image.spec.clone(), size_bytes });
                }
                (None, why) if why.is_empty() => {
                    ("FetchingImage", format!("the Image {name} is being fetched"))
                }
                (None, why) => ("BadImage", format!("the Image {name} has failed: {why}")),
            },
        };
        Err(self.wait(LONGEST, State::Pending, reason, &why))
    }

    async fn require_bridges(&mut self) -> Result<()> {
        let Some(bridges) = self.guest.spec.bridges.as_ref().filter(|it| !it.is_empty()) else {
            return Ok(());
        };
        let name = self.namespace().unwrap_or_default();
        let namespace = self.fleet.cluster.get::<Namespace>(None, name).await?.ok_or(Halt::Gone)?;
        let allowed = namespace.annotations().get(BRIDGES).map_or("", String::as_str);
        let allowed = Vec::from_iter(allowed.split(|c: char| c == ',' || c.is_whitespace()));
        let Some(bridge) = bridges.iter().find(|it| !allowed.contains(&it.as_str())) else {
            return Ok(());
        };
        let why =
            format!("the annotation {BRIDGES} of the namespace {name} does not list {bridge}");
        Err(self.wait(3, State::Pending, "BridgeNotAllowed", &why))
    }

    /// Kubernetes has not taken one of the Guest's Pods.
    fn refused(&mut self, state: State, error: cluster::Error) -> Halt {
        let why = error.to_string();
        match error.code() {
            Some(403) if why.contains("quota") => self.wait(1, state, "OverQuota", &why),
            Some(400 | 403 | 422) => self.wait(1, state, "PodRefused", &why),
            _ => error.into(),
        }
    }

    /// Asks for the room with that number if need be, and reads the scheduler's answer.
    pub async fn offer(&mut self, number: u64, plan: &Plan<'_>, state: State) -> Result<Offer> {
        if self.room(number).is_none() {
            if !self.fleet.groups.take_turn(&self.group(), &self.id.vm) {
                return Err(self.stay_in_line(LONGEST));
            }
            if let Err(error) = self.create_room(number, plan, None).await {
                return Err(self.refused(state, error));
            }
        }
        let room = self.room(number).ok_or_else(|| self.stay_in_line(1))?;
        if is_deleted(&*room) || room.spec.node_selector != plan.node_selector() {
            return Ok(Offer::Void);
        }
        let Some(node) = &room.spec.node_name else {
            let verdict = room.status.get("PodScheduled").ok_or_else(|| self.stay_in_line(3))?;
            if joins(&room) {
                return Ok(self.look_further());
            }
            if self.status.avoid.take().is_some() {
                return Ok(Offer::Void);
            }
            // The rest is about preemption and devices, of which a guest has neither.
            let why = verdict.message.split(". ").next().unwrap_or_default();
            return Ok(Offer::None(why.into()));
        };
        // The Node may have passed to another group since the room named it. The watch shows the
        // rooms in the order in which they were bound, so the later of two always sees the earlier.
        if self.fleet.groups.has_another(node, &self.group()) {
            return Ok(self.look_further());
        }
        let (host, found) = (names::host_of(node).to_owned(), self.fleet.nodes.get(None, node));
        let label = |key| found.as_ref()?.labels().get(key).cloned();
        let (Some(netback), Some(blkback)) = (label(NETBACK), label(BLKBACK)) else {
            return Ok(Offer::Void);
        };
        let place = Place { host, node: node.clone(), netback, blkback };
        if self.line(&place)?.is_none() {
            return Ok(Offer::Void);
        }
        if number > 0 {
            self.await_clearing(&place).await?;
        }
        self.status.looks_further = false;
        Ok(Offer::Place(place))
    }

    fn stay_in_line(&mut self, polls: u32) -> Halt {
        self.is_in_line = true;
        Halt::Later(self.fleet.options.poll * polls)
    }

    /// The rest of its group waits for the Node that it finds, so it asks again at once.
    fn look_further(&mut self) -> Offer {
        (self.status.looks_further, self.is_in_line) = (true, true);
        self.fleet.guests.wake(self.namespace(), &self.guest.name_any());
        Offer::Void
    }

    /// Gives up the place of a guest that no host has, and starts again.
    pub fn unplace(&mut self) -> Halt {
        let status = &mut self.status;
        (status.room, status.spares_dropped) = (status.spare() + 1, 0);
        (status.place, status.target, status.image) = (None, None, None);
        (status.has_disks, status.started_ms, status.address) = (false, None, None);
        self.say(State::Pending, "Rescheduling", "");
        self.soon()
    }

    /// Makes the Pods of a guest that has a place again, if somebody has removed them. The guest
    /// runs on without them, so a refusal is only logged.
    pub async fn restore_pods(&mut self) -> Result<()> {
        let source = self.source();
        let Ok(plan) = Plan::new(&self.guest, &source) else { return Ok(()) };
        let mut outcome = self.claim(&plan).await;
        if self.room(self.status.room).is_none() {
            let node = self.place().node;
            outcome = self.create_room(self.status.room, &plan, Some(&node)).await.and(outcome);
        }
        if let Err(error) = outcome {
            crate::log(format_args!("guest {}: cannot make its Pods again: {error}", self.id.vm));
        }
        Ok(())
    }
}
