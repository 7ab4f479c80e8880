//! Migrates a guest whose room has been evicted. That room stays until the guest has left, so
//! `kubectl drain` waits for it.

use std::time::Duration;

use xoar_api::handover::Outcome;

use super::carrying::{End, carry, carry_disks, departures, judge};
use super::look::{Halt, LONGEST, Look, Result};
use super::placing::Offer;
use super::plan::Plan;
use super::pods::joins;
use crate::line::{Line, blocking};
use crate::resources::{Format, Pod, State};
use crate::toolstack;

impl Look<'_> {
    fn state(&self) -> State {
        if self.status.started_ms.is_some() { State::Running } else { State::Stopped }
    }

    /// Whether a guest that does not run should wait for its move, and not start where it is.
    pub fn can_move(&self) -> bool {
        let is_stuck = |room: &Pod| {
            room.spec.node_name.is_none()
                && room.status.get("PodScheduled").is_some()
                && !joins(room)
        };
        self.status.avoid.is_none()
            && !self.room(self.status.spare()).is_some_and(|it| is_stuck(&it))
    }

    /// A guest that runs is migrated live. Of any other only the disks move.
    pub async fn migrate(&mut self, line: &Line) -> Result<Duration> {
        let (state, is_live) = (self.state(), self.status.started_ms.is_some());
        if self.status.state != state {
            self.say(state, if is_live { "Running" } else { "Moving" }, "");
        }
        if is_live {
            self.await_retry()?;
        }
        let (guest, source, from) = (self.guest.clone(), self.source(), self.place());
        let plan = Plan::new(&guest, &source).map_err(|why| self.invalid("BadSpec", &why))?;
        let to = match self.offer(self.status.spare(), &plan, state).await? {
            Offer::Place(place) => place,
            Offer::None(why) => {
                return Err(self.wait(
                    if is_live { LONGEST } else { 0 },
                    state,
                    "NoRoomToMove",
                    &why,
                ));
            }
            Offer::Void => {
                self.status.spares_dropped += 1;
                return Err(self.soon());
            }
        };
        let target = self.line(&to)?.ok_or(self.soon())?;
        let peers = [&from, &to].map(|place| self.fleet.peer(&place.host));
        let turns = peers.each_ref().map(|peer| peer.migrations.try_acquire().ok());
        if turns.iter().any(Option::is_none) {
            return Err(self.soon());
        }
        let files = source.spec.boot_files().map(|(_, file)| (file, Format::Raw));
        if let Err(error) = self.stock(&target, &to, files.collect()).await? {
            return Err(self.give_up_target(&to.host, &error));
        }
        let _transfer = self.fleet.transfers.try_acquire().map_err(|_| self.soon())?;

        self.status.target = Some(to.clone());
        let (state, reason) =
            if is_live { (State::Migrating, "Migrating") } else { (state, "Moving") };
        self.say(state, reason, &format!("from {} to {}", from.node, to.node));
        self.confirm().await?;
        let (id, line, disks) = (self.id.clone(), line.clone(), plan.disk_bytes.len());
        let carried = blocking(move || match is_live {
            true => carry(&id, &source.spec, (&line, &from), (&target, &to)),
            false => carry_disks(&id, disks, (&line, &from), (&target, &to)),
        });
        self.settle(carried.await.err()).await?;
        Ok(Duration::ZERO)
    }

    fn give_up_target(&mut self, host: &str, error: &toolstack::Error) -> Halt {
        let why = self.explain(&format!("the move to {host}"), error);
        self.say(self.state(), "CannotMove", &why);
        self.status.spares_dropped += 1;
        self.status.avoid = Some(host.into());
        self.back_off()
    }

    pub async fn drop_note(&mut self, line: &Line) -> Result<()> {
        if self.status.has_note {
            self.confirm().await?;
            let id = self.id.clone();
            self.status.has_note = line.run(move |line| departures(line, &id)).await.is_err();
        }
        Ok(())
    }

    /// Ends the migration in the status, whoever began it and however far it came.
    pub async fn settle(&mut self, failure: Option<toolstack::Error>) -> Result<()> {
        let (from, to) = (self.place(), self.status.target.clone().unwrap_or_default());
        let source = End { line: self.line(&from)?, place: from.clone() };
        let target = End { line: self.line(&to)?, place: to.clone() };
        // An earlier look has decided against a host that was silent, and that must hold.
        for end in [&source, &target].into_iter().filter(|end| end.line.is_some()) {
            self.await_clearing(&end.place).await?;
        }
        let (is_source_silent, is_target_silent) = (source.line.is_none(), target.line.is_none());
        self.confirm().await?;
        let id = self.id.clone();
        let outcome = blocking(move || judge(&id, &source, &target)).await;
        let outcome = outcome
            .map_err(|error| self.retry(State::Unknown, "a host of its migration", &error))?;
        let fleet = self.fleet;
        let count = |outcome| fleet.metrics.migrations.with_label_values(&[outcome]).inc();
        match outcome {
            Outcome::Moved => {
                if is_source_silent {
                    self.note_leftover(&from).await?;
                }
                self.status.has_note = is_source_silent || is_target_silent;
                self.fleet.peer(&from.host).known().running.remove(&self.id.vm);
                let status = &mut self.status;
                (status.room, status.spares_dropped) = (status.spare(), 0);
                (status.place, status.avoid, status.failures) = (status.target.take(), None, 0);
                status.retry_ms = 0;
                let state = self.state();
                self.say(state, if state == State::Running { "Running" } else { "Starting" }, "");
                self.save().await?;
                count("moved");
                self.release_old_rooms().await?;
                self.tell("Normal", "Migrated", &format!("from {} to {}", from.node, to.node))
                    .await;
                Ok(())
            }
            Outcome::Stayed => {
                count("stayed");
                if is_target_silent {
                    self.note_leftover(&to).await?;
                }
                self.status.target = None;
                failure.map_or(Ok(()), |error| Err(self.give_up_target(&to.host, &error)))
            }
            Outcome::Unknown if is_source_silent || is_target_silent => {
                self.outlast_silence().await.map(drop)
            }
            Outcome::Unknown => {
                let why = format!(
                    "{} has given it away, and {} knows nothing of that; see `xoar move list`",
                    from.host, to.host
                );
                Err(self.wait(3, State::Unknown, "HandOverLost", &why))
            }
        }
    }
}
