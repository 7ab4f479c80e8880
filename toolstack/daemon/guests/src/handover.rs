//! The steps that end a move, which never leave two copies of a guest running.
//!
//! ```text
//! source:  Sending ──give──► Given ──finish──► (the guest and its disks are gone)
//!             └─cancel─┐       └──resume──┐
//!                      └──────────────────┴──► (it runs here again)
//! target:  Receiving ──take──► Arrived ──finish──► (the move is forgotten)
//!             └──cancel──────► Discarded ──┘
//! ```
//!
//! `Given` and the target's states are on the disk before anybody hears of them, so they hold
//! through a power cut. Each step can be repeated. `xoar_api::handover` has the client's side.

use serde::{Deserialize, Serialize};
use xoar_api::MoveState::{self, Arrived, Discarded, Given, Over, Receiving, Saving, Sending};
use xoar_api::{Move, MoveStep, StoredMigrant};

use crate::context::Context;
use crate::domain::{is_live, is_suspended};
use crate::error::{Error, Result};
use crate::lifecycle::{Phase, Record};
use crate::manager::Guests;
use crate::{arrival, departure, steps};

/// A client that is cut off can leave an entry behind.
const MAX_ENTRIES: usize = 256;

/// What the disk holds of a migration.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub id: String,
    pub guest: String,
    pub state: MoveState,
    /// These go if the guest ends up on the other host.
    pub volumes: Vec<NotedVolume>,
    /// The target stores this when it takes the guest.
    pub stored: Option<StoredMigrant>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NotedVolume {
    pub backend: String,
    pub name: String,
    /// This tells it from a later volume of that name.
    pub id: u64,
}

impl Guests {
    pub fn moves(&self) -> Result<Vec<Move>> {
        let noted = self.0.host.ledger.entries()?.into_iter();
        let mut moves =
            Vec::from_iter(noted.map(|Entry { id, guest, state, .. }| Move { id, guest, state }));
        for record in self.0.registry.table().newest() {
            let moving =
                record.run.moving.clone().filter(|it| moves.iter().all(|noted| noted.id != it.id));
            moves.extend(moving.map(|it| Move {
                id: it.id,
                guest: record.name().into(),
                state: it.state,
            }));
        }
        Ok(moves)
    }

    /// Notes a migration to this host, before any of its volumes is finished.
    pub fn expect(&self, entry: &Entry) -> Result<()> {
        let ledger = &self.0.host.ledger;
        let entries = ledger.entries()?;
        if entries.len() >= MAX_ENTRIES {
            let is_spent = |it: &&Entry| it.state == Discarded && it.volumes.is_empty();
            ledger.remove(&entries.iter().find(is_spent).ok_or(Error::LedgerFull)?.id)?;
        }
        ledger.put(entry)
    }

    /// `volumes` are those that a source deletes if it finishes the move. Only `Give` needs them.
    pub fn step(&self, id: &str, step: MoveStep, volumes: &[NotedVolume]) -> Result<MoveState> {
        let (cx, ledger) = (&self.0, &self.0.host.ledger);
        // No guest's name has a slash.
        let _lock = cx.locks.lock(&[&format!("move/{id}")]);
        let entry = ledger.entries()?.into_iter().find(|entry| entry.id == id);
        let Some(entry) = entry else { return self.step_unnoted(id, step, volumes) };
        match (entry.state, step) {
            (Given, MoveStep::Give | MoveStep::Cancel) => Ok(Given),
            (Given, MoveStep::Resume) => {
                ledger.remove(id)?;
                self.with_move(id, |record| departure::stay(cx, record)).map(|_| Over)
            }
            (Given, MoveStep::Finish) => {
                self.destroy_copy(&entry)?;
                ledger.remove_with_guest(&entry).map(|()| Over)
            }
            (Receiving, MoveStep::Take) if self.is_ready(id)? => {
                ledger.put(&Entry { state: Arrived, volumes: Vec::new(), ..entry })?;
                self.with_move(id, |record| arrival::start(cx, record, false)).map(|_| Arrived)
            }
            (Arrived, MoveStep::Take | MoveStep::Cancel | MoveStep::Finish) => {
                self.with_move(id, |record| arrival::start(cx, record, false))?;
                if step == MoveStep::Finish {
                    ledger.remove(id).map(|()| Over)
                } else {
                    Ok(Arrived)
                }
            }
            (Receiving | Discarded, MoveStep::Take | MoveStep::Cancel) => {
                self.discard(entry).map(|()| Discarded)
            }
            (Discarded, MoveStep::Finish) => {
                self.destroy_copy(&entry)?;
                ledger.remove(id).map(|()| Over)
            }
            _ => Err(Error::OutOfStep),
        }
    }

    /// Takes a step of a save, of a restore, or of a migration that has not been given away.
    fn step_unnoted(&self, id: &str, step: MoveStep, volumes: &[NotedVolume]) -> Result<MoveState> {
        let cx = &self.0;
        let take = |record: Record| match (record.run.moving.as_ref().map(|it| it.state), step) {
            (Some(Sending), MoveStep::Give) => {
                cx.host
                    .xen
                    .find(record.run.domain)?
                    .filter(is_suspended)
                    .ok_or(Error::OutOfStep)?;
                let (id, guest, volumes) = (id.into(), record.name().into(), volumes.into());
                cx.host.ledger.put(&Entry { id, guest, state: Given, volumes, stored: None })?;
                Ok(Given)
            }
            (Some(Saving | Sending), MoveStep::Cancel | MoveStep::Resume) => {
                departure::stay(cx, record).map(|()| Over)
            }
            (Some(Saving), MoveStep::Finish) | (Some(Receiving), MoveStep::Cancel) => {
                steps::destroy(cx, record).map(|()| Over)
            }
            _ => Err(Error::OutOfStep),
        };
        Ok(self.with_move(id, take)?.unwrap_or(Over))
    }

    fn is_ready(&self, id: &str) -> Result<bool> {
        let is_ready = |it: Record| {
            let seen = self.0.observe(&it)?;
            Ok(it.run.phase == Phase::Ready
                && seen.guest.is_some_and(|it| is_live(&it))
                && !it.has_lost_qemu(&seen))
        };
        Ok(self.with_move(id, is_ready)? == Some(true))
    }

    fn discard(&self, entry: Entry) -> Result<()> {
        let ledger = &self.0.host.ledger;
        let discarded = Entry { state: Discarded, stored: None, ..entry };
        if entry.state != Discarded {
            ledger.put(&discarded)?;
        }
        self.destroy_copy(&discarded)?;
        match discarded.volumes.is_empty() {
            true => Ok(()),
            false => ledger.put(&Entry { volumes: Vec::new(), ..discarded }),
        }
    }

    fn destroy_copy(&self, entry: &Entry) -> Result<()> {
        self.with_move(&entry.id, |record| steps::destroy(&self.0, record))?;
        entry.volumes.iter().try_for_each(|volume| self.0.host.ledger.delete_volume(volume))
    }

    /// Cancels each move that no client drives any more. One that has been given away waits.
    pub fn cancel_abandoned(&self, is_driven: impl Fn(&str) -> bool) -> Result<()> {
        let abandoned = self.moves()?.into_iter().filter(|it| !is_driven(&it.id));
        let outcomes = Vec::from_iter(abandoned.map(|it| self.step(&it.id, MoveStep::Cancel, &[])));
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// Calls `work` with the record of a move's guest, if that still has one.
    pub(crate) fn with_move<R>(
        &self,
        id: &str,
        work: impl FnOnce(Record) -> Result<R>,
    ) -> Result<Option<R>> {
        let is_it = |record: &Record| record.run.moving.as_ref().is_some_and(|it| it.id == id);
        let found =
            self.0.registry.table().newest().find(|it| is_it(it)).map(|it| it.name().to_owned());
        let Some(name) = found else { return Ok(None) };
        match self
            .with_record(&name, &[], |record| is_it(&record).then(|| work(record)).transpose())
        {
            Err(Error::NoSuchGuest(_)) => Ok(None),
            outcome => outcome,
        }
    }
}

/// Refuses a guest that may be running on another host, or that would write to such a one's volumes.
pub(crate) fn require_here<'a>(
    cx: &Context,
    name: &str,
    volumes: impl Iterator<Item = &'a str> + Clone,
) -> Result<()> {
    let entries = cx.host.ledger.entries();
    let entries = entries.map_err(|it| it.about("cannot tell which guests have migrated away"))?;
    require_not_given(entries, name, volumes)
}

/// Does the same with the ledger's entries.
pub fn require_not_given<'a>(
    entries: Vec<Entry>,
    name: &str,
    volumes: impl Iterator<Item = &'a str> + Clone,
) -> Result<()> {
    for entry in entries {
        let is_noted = |volume: &str| entry.volumes.iter().any(|noted| noted.name == volume);
        if entry.state == Given && (entry.guest == name || volumes.clone().any(is_noted)) {
            return Err(Error::GivenAway(entry.guest));
        }
    }
    Ok(())
}
