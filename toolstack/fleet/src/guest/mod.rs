//! Looks after a Guest. Each look goes as far as it can, and ends with the reason why it stopped.
//!
//! ```text
//! Pending ──a Pod is bound──► Starting ──► Running ──that Pod is evicted──► Migrating ──► Running
//!    ▲                                        │
//!    └──disposable, and the power is cut── Unknown ◄──the host is silent
//! ```

mod carrying;
mod leaving;
mod look;
mod moving;
mod placing;
mod plan;
mod pods;
mod starting;

use std::sync::Arc;
use std::time::Duration;

use kube::runtime::controller::Action;

pub use self::leaving::clear_orphans;
use self::look::{Halt, Look};
use crate::cluster::{self, is_deleted};
use crate::fleet::Fleet;
use crate::resources::{Guest, State};

pub async fn reconcile(guest: Arc<Guest>, fleet: Arc<Fleet>) -> cluster::Result<Action> {
    let mut look = Look::new(&fleet, &guest);
    let Some(_turn) = fleet.try_turn(look.id.uid.clone()) else {
        return Ok(Action::requeue(fleet.soon()));
    };
    let outcome = look.advance().await;
    if !look.is_in_line {
        fleet.groups.end_turn(&look.group(), &look.id.vm, &fleet.guests);
    }
    let next = match outcome {
        Ok(next) | Err(Halt::Later(next)) => next,
        Err(Halt::Gone) => return Ok(Action::await_change()),
        Err(Halt::Cluster(error)) => return Err(error),
    };
    look.finish().await?;
    Ok(Action::requeue(next))
}

impl Look<'_> {
    /// Returns the time until the next look.
    async fn advance(&mut self) -> Result<Duration, Halt> {
        if is_deleted(&self.guest) {
            return self.delete().await;
        }
        self.await_first_turn()?;
        self.hold().await?;
        self.release_old_rooms().await?;
        if self.status.place.is_none() {
            self.schedule().await?;
        } else {
            self.restore_pods().await?;
        }
        if self.status.target.is_some() {
            self.settle(None).await?;
        }
        let Some(line) = self.line(&self.place())? else { return self.outlast_silence().await };
        self.forget_silence();
        self.drop_note(&line).await?;
        let is_evicted = self.room(self.status.room).is_some_and(|room| is_deleted(&*room));
        self.keep_running(&line, is_evicted).await?;
        if is_evicted {
            return self.migrate(&line).await;
        }
        self.say(State::Running, "Running", "");
        Ok(self.learn_address(&line).await)
    }
}
