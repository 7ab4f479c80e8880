//! The part that serves the routes of moves, and takes each request to its session.

use std::io::{self, Read};
use std::sync::Arc;

use xoar_api::body::Download;
use xoar_api::{DefineGuest, MoveState, MoveStep, Role};
use xoar_guests::Error::{MoveOver, OutOfStep};
use xoar_guests::Guests;

use super::receiving::Receiving;
use super::saving::Saving;
use super::sending::Sending;
use super::sessions::{Sessions, Turn};
use crate::error::{Error::NotForOperators, Result};
use crate::state::volume::RETRY;
use crate::storage::jobs::{Jobs, Running};
use crate::storage::{
    backups::Backups, backups::Needed, catalog::Catalog, parts::Storage, reading::Reader,
};
use crate::storage::{recovery::Recovery, unfinished::Unfinished};
use crate::stored::configs::StoredConfigs;
use crate::stored::definition::Definition;
use crate::vm::{Trouble, Vm};

pub struct Moves {
    pub(super) vm: Arc<Vm>,
    pub(super) guests: Arc<Guests>,
    pub(super) configs: Arc<StoredConfigs>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) unfinished: Arc<Unfinished>,
    pub(super) reader: Arc<Reader>,
    pub(super) backups: Arc<Backups>,
    pub(super) recovery: Arc<Recovery>,
    pub(super) jobs: Arc<Jobs>,
    pub(super) sessions: Arc<Sessions<Session>>,
}

/// The job comes last, so that it is listed until the work has tidied up.
pub struct Session {
    /// That of the client which began it.
    pub role: Role,
    pub work: Work,
    pub job: Running,
}

pub enum Work {
    Saving(Saving),
    Sending(Box<Sending>),
    Receiving(Receiving),
}

impl Moves {
    pub fn new(
        vm: &Arc<Vm>,
        guests: &Arc<Guests>,
        configs: &Arc<StoredConfigs>,
        storage: &Storage,
    ) -> Self {
        Self {
            vm: vm.clone(),
            guests: guests.clone(),
            configs: configs.clone(),
            catalog: storage.catalog.clone(),
            unfinished: storage.unfinished.clone(),
            reader: storage.reader.clone(),
            backups: storage.backups.clone(),
            recovery: storage.recovery.clone(),
            jobs: storage.jobs.clone(),
            sessions: Sessions::new(),
        }
    }

    /// Cancels the moves that a client, a restart of this Toolstack or a power cut has left.
    pub fn tend(&self) {
        loop {
            self.sessions.await_abandoned();
            let mut trouble = Trouble::default();
            while let Err(error) = self.guests.cancel_abandoned(|id| self.sessions.contains(id)) {
                trouble.report(format!("cannot cancel the unfinished moves: {error}"));
                std::thread::sleep(RETRY);
            }
        }
    }

    /// Finds the volumes of a guest that runs with that config. Its kernel may be gone.
    pub(super) fn needed_by(&self, config: String) -> Result<Vec<Needed>> {
        let live = Definition::new(DefineGuest { config, overrides: Vec::new() });
        self.backups.needed(&live, Some(&mut Vec::new()))
    }

    /// The rounds of an administrator's move may hold a private application's volumes.
    fn take_for_round(&self, id: &str, role: Role) -> Result<(Session, Turn<Session>)> {
        let (session, turn) = self.sessions.take(id)?.ok_or(MoveOver)?;
        if role < session.role {
            turn.park(session);
            return Err(NotForOperators);
        }
        Ok((session, turn))
    }

    pub fn send_round(self: &Arc<Self>, id: &str, is_last: bool, role: Role) -> Result<Download> {
        let (mut session, turn) = self.take_for_round(id, role)?;
        let begun = match &mut session.work {
            Work::Saving(_) => Ok(()),
            Work::Sending(sending) => sending.begin_round(self, id, is_last),
            Work::Receiving(_) => Err(OutOfStep.into()),
        };
        begun.inspect_err(|error| session.job.fail(error))?;
        let (moves, mut taken) = (self.clone(), Some((session, turn)));
        let next = move || {
            let (Session { work, job, .. }, _) = taken.as_mut()?;
            let piece = match work {
                Work::Saving(saving) => saving.next(job),
                Work::Sending(sending) => sending.next(&moves, job),
                Work::Receiving(_) => Ok(None),
            };
            if let Ok(None) = piece {
                let (session, turn) = taken.take()?;
                turn.park(session);
                return None;
            }
            let piece = piece.inspect_err(|error| job.fail(error));
            piece.map_err(|error| io::Error::other(error.to_string())).transpose()
        };
        Ok(Download::new(None, std::iter::from_fn(next)))
    }

    pub fn receive_round(&self, id: &str, body: impl Read, role: Role) -> Result<()> {
        let (mut session, turn) = self.take_for_round(id, role)?;
        let Work::Receiving(receiving) = &mut session.work else { return Err(OutOfStep.into()) };
        receiving
            .round(self, id, body, &session.job)
            .inspect_err(|error| session.job.fail(error))?;
        turn.park(session);
        Ok(())
    }

    pub fn step(&self, id: &str, step: MoveStep) -> Result<MoveState> {
        let Some((session, turn)) = self.sessions.take(id)? else {
            // Only a session knows whether the guest has been sent, and with which volumes.
            let step = if step == MoveStep::Give { MoveStep::Cancel } else { step };
            return Ok(self.guests.step(id, step, &[])?);
        };
        match (session.work, step) {
            (Work::Saving(saving), MoveStep::Finish | MoveStep::Resume) => {
                saving.end(self, id, step)
            }
            // These two end the downtime, so they come before the tidying up.
            (Work::Sending(sending), MoveStep::Give) => {
                let state = self.guests.step(id, step, &sending.written()?)?;
                turn.park(Session { work: Work::Sending(sending), ..session });
                Ok(state)
            }
            (Work::Receiving(_receiving), MoveStep::Take) => Ok(self.guests.step(id, step, &[])?),
            (work, _) if step != MoveStep::Give => {
                drop(work);
                Ok(self.guests.step(id, step, &[])?)
            }
            _ => Err(OutOfStep.into()),
        }
    }
}
