//! One look at one Guest, and the status and events that come of it. Tenants read both.

use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use kube::{Resource, ResourceExt};
use serde_json::json;
use xoar_api::ErrorKind;

use crate::cluster::{self, MANAGER, now, now_ms};
use crate::fleet::Fleet;
use crate::line::Line;
use crate::names::Identity;
use crate::peer::Reach;
use crate::resources::{Condition, Guest, GuestStatus, Place, State};
use crate::{log, toolstack};

/// No Guest goes without a look for more than so many polls.
pub const LONGEST: u32 = 30;
/// The most that an event may have is 1,024 bytes.
const MAX_MESSAGE: usize = 1000;

/// Why a look ends early.
pub enum Halt {
    /// The next look comes after this, or when something changes.
    Later(Duration),
    Gone,
    Cluster(cluster::Error),
}

impl From<cluster::Error> for Halt {
    fn from(error: cluster::Error) -> Self {
        Self::Cluster(error)
    }
}

pub type Result<T> = std::result::Result<T, Halt>;

pub struct Look<'a> {
    pub fleet: &'a Fleet,
    /// The Guest as the cluster was last known to have it.
    pub guest: Guest,
    pub id: Identity,
    /// The status that is to be saved.
    pub status: GuestStatus,
    /// It waits for its turn to ask for a room, or is not done with that turn.
    pub is_in_line: bool,
    /// The server has confirmed `guest` during this look.
    is_current: bool,
}

impl<'a> Look<'a> {
    pub fn new(fleet: &'a Fleet, guest: &Guest) -> Self {
        let (id, status) = (Identity::of(guest), guest.status.clone());
        Self { fleet, guest: guest.clone(), id, status, is_in_line: false, is_current: false }
    }

    pub fn namespace(&self) -> Option<&str> {
        self.guest.metadata.namespace.as_deref()
    }

    pub fn place(&self) -> Place {
        self.status.place.clone().unwrap_or_default()
    }

    /// Returns `None` if the host is silent.
    pub fn line(&self, place: &Place) -> Result<Option<Line>> {
        match self.fleet.peer(&place.host).reach() {
            Reach::Up(line) => Ok(Some(line)),
            Reach::Unasked if self.fleet.hosts.get(None, &place.host).is_some() => {
                Err(Halt::Later(self.fleet.options.poll))
            }
            _ => Ok(None),
        }
    }

    pub fn soon(&self) -> Halt {
        Halt::Later(self.fleet.soon())
    }

    pub fn say(&mut self, state: State, reason: &str, message: &str) {
        let is_ready = matches!(state, State::Running | State::Migrating);
        let status = if is_ready {
            "True"
        } else if state == State::Unknown {
            "Unknown"
        } else {
            "False"
        };
        let before = self.guest.status.conditions.first().filter(|it| it.status == status);
        self.status.state = state;
        self.status.conditions = vec![Condition {
            kind: "Ready".into(),
            status: status.into(),
            reason: reason.into(),
            message: message[..message.floor_char_boundary(MAX_MESSAGE)]
                .replace(char::is_control, " "),
            last_transition_time: before
                .map_or_else(|| Some(now()), |it| it.last_transition_time.clone()),
        }];
    }

    /// Says why the Guest waits, and looks again after so many polls.
    pub fn wait(&mut self, polls: u32, state: State, reason: &str, message: &str) -> Halt {
        self.say(state, reason, message);
        Halt::Later(self.fleet.options.poll * polls)
    }

    /// Counts a failure, and doubles the wait before the next try with each.
    pub fn back_off(&mut self) -> Halt {
        let polls = (1 << self.status.failures.min(6) >> 1).min(LONGEST);
        let wait = self.fleet.options.poll * polls;
        self.status.failures += 1;
        self.status.retry_ms = now_ms() + wait.as_millis() as u64;
        Halt::Later(wait)
    }

    pub fn await_retry(&self) -> Result<()> {
        match self.status.retry_ms.saturating_sub(now_ms()) {
            0 => Ok(()),
            left => Err(Halt::Later(Duration::from_millis(left))),
        }
    }

    /// Puts a host's error in words for a tenant, who must not learn its address or its groups.
    pub fn explain(&self, host: &str, error: &toolstack::Error) -> String {
        log(format_args!("guest {} on {host}: {error}", self.id.vm));
        match error {
            toolstack::Error::NoAnswer(_) => format!("{host} did not answer"),
            _ if error.kind() == Some(ErrorKind::Constraint) => {
                format!("{host}: a backend still serves another constraint group")
            }
            _ => format!("{host}: {error}"),
        }
    }

    /// The host has failed in a way that says nothing about the guest.
    pub fn retry(&mut self, state: State, host: &str, error: &toolstack::Error) -> Halt {
        let message = self.explain(host, error);
        self.wait(1, state, "HostError", &message)
    }

    pub async fn hold(&mut self) -> Result<()> {
        if let Some(guest) = self.fleet.cluster.hold(&self.guest, true).await? {
            (self.guest, self.is_current) = (guest, true);
        }
        Ok(())
    }

    /// Comes before each change to a host, which must never follow from a stale status.
    pub async fn confirm(&mut self) -> Result<()> {
        self.save().await?;
        if !self.is_current {
            let now =
                self.fleet.cluster.get::<Guest>(self.namespace(), &self.guest.name_any()).await?;
            if now.ok_or(Halt::Gone)?.resource_version() != self.guest.resource_version() {
                return Err(cluster::Error::Stale.into());
            }
            self.is_current = true;
        }
        Ok(())
    }

    pub async fn save(&mut self) -> cluster::Result<()> {
        if self.status == self.guest.status {
            return Ok(());
        }
        let saved = self.fleet.cluster.update(&self.guest, json!({"status": self.status})).await?;
        let before = std::mem::replace(&mut self.guest, saved).status.conditions;
        self.is_current = true;
        let is_news = |now: &&Condition| {
            !now.message.is_empty() && before.first().is_none_or(|it| it.message != now.message)
        };
        if let Some(Condition { reason, message, .. }) =
            self.status.conditions.first().filter(is_news)
        {
            let kind = if ["Migrating", "Moving"].contains(&reason.as_str()) {
                "Normal"
            } else {
                "Warning"
            };
            self.tell(kind, reason, message).await;
        }
        Ok(())
    }

    /// Records an event. The status has all that matters, so one that fails is only logged.
    pub async fn tell(&self, kind: &str, reason: &str, message: &str) {
        log(format_args!("guest {}: {reason}: {message}", self.id.vm));
        let event = json!({
            "metadata": {"generateName": format!("{:.8}-", self.id.uid)},
            "involvedObject": self.guest.object_ref(&()),
            "type": kind, "reason": reason, "message": message, "source": {"component": MANAGER},
            "firstTimestamp": now(), "lastTimestamp": now(), "count": 1,
        });
        if let Err(error) = self.fleet.cluster.create::<Event>(self.namespace(), event).await {
            log(format_args!("guest {}: cannot record that event: {error}", self.id.vm));
        }
    }

    pub async fn finish(mut self) -> cluster::Result<()> {
        self.save().await?;
        if self.is_current {
            let is_saved = |it: &Guest| {
                it.status == self.guest.status && it.finalizers() == self.guest.finalizers()
            };
            self.fleet.guests.catch_up(self.namespace(), &self.guest.name_any(), is_saved).await;
        }
        Ok(())
    }
}
