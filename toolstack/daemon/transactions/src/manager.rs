//! The operations on a Toolstack's transactions. A transaction is named by its guest.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xoar_api::TransactionState::*;
use xoar_api::{Created, Diff, Transaction, TransactionQuery, Verdict};
use xoar_guests::guest::Config;
use xoar_guests::sync::{Monitor, NameLocks, poll_deadline};

use crate::diffs::Diffs;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::record::Record;
use crate::steps::{self, LOOK_AGAIN};
use crate::{begin, inspect};

pub struct Transactions {
    host: Arc<dyn Host>,
    /// Whoever works on a transaction's guests or volumes holds the lock on its id.
    locks: NameLocks,
    diffs: Monitor<Diffs>,
}

impl Transactions {
    pub fn new(host: Arc<dyn Host>) -> Self {
        Self { host, locks: NameLocks::default(), diffs: Monitor::default() }
    }

    /// Starts a guest whose config is runnable and has `transaction = 1`.
    pub fn begin(&self, config: &Config, paused: bool) -> Result<Created> {
        let (host, mut cloned) = (&*self.host, Vec::new());
        let begun = begin::plan(host, config, &mut cloned).and_then(|record| {
            let _lock = self.locks.lock(&[&record.id]);
            begin::register(host, &record)?;
            begin::start(host, &record, config, paused).inspect_err(|_| {
                // What is left then is aborted by the next step.
                if let Err(error) = self.undo(&record) {
                    host.log(format_args!("cannot undo the start of {}: {error}", record.guest));
                }
            })
        });
        if begun.is_err() {
            cloned.iter().for_each(|(backend, volume)| _ = host.delete(backend, volume));
        }
        begun
    }

    fn undo(&self, record: &Record) -> Result<()> {
        steps::stop_guests(&*self.host, record)?;
        steps::delete_volumes(&*self.host, record)?;
        steps::delete_capture(&*self.host, record)?;
        self.host.change_records(&mut |records| {
            records.retain(|other| other.id != record.id);
            Ok(())
        })
    }

    pub fn list(&self) -> Result<Vec<Transaction>> {
        Ok(self.host.records()?.iter().map(Record::describe).collect())
    }

    pub fn describe(&self, guest: &str, query: &TransactionQuery) -> Result<Transaction> {
        let deadline = poll_deadline(query.wait_ms);
        loop {
            let seen = self.host.news();
            let record = find(&mut self.host.records()?, guest, query.id.as_deref())?.clone();
            // One that a user has aborted while it waited has a reason, and is about to go on.
            let is_settled =
                record.state.is_over() || record.state == Waiting && record.reasons.is_empty();
            match deadline.checked_duration_since(Instant::now()).filter(|_| !is_settled) {
                Some(left) => self.host.await_news(seen, left),
                None => return Ok(record.describe()),
            }
        }
    }

    pub fn diff(&self, guest: &str) -> Result<Diff> {
        let id = find(&mut self.host.records()?, guest, None)?.id.clone();
        let is_early = |record: &Record| matches!(record.state, Preparing | Running);
        let _lock = self.locks.lock(&[&id]);
        let record = find(&mut self.host.records()?, guest, Some(&id))?.clone();
        if let Some(diff) = self.diffs.lock().get(&id) {
            return Ok(diff);
        } else if is_early(&record) {
            return Err(Error::NotNow { guest: guest.into(), state: record.state });
        } else if !matches!(record.state, Inspecting | Scanning | Waiting) {
            return Err(Error::NoDiff(guest.into()));
        }
        let (diff, reasons) = inspect::compare(&*self.host, &record);
        // Only a failure can be new, and the next request tries again.
        if reasons.is_empty() {
            self.diffs.lock().put(&id, diff.clone());
        }
        Ok(diff)
    }

    /// Names the BlkBack and the volume that have the frames of a run which has ended.
    pub fn capture(&self, guest: &str) -> Result<(String, String)> {
        match find(&mut self.host.records()?, guest, None)? {
            record if !record.has_network => Err(Error::NoCapture(guest.into())),
            &mut Record { state: state @ (Preparing | Running), .. } => {
                Err(Error::NotNow { guest: guest.into(), state })
            }
            record => Ok((record.backend.clone(), record.capture())),
        }
    }

    /// Notes a user's verdict on the disk, and waits as `query` says. It can be repeated.
    pub fn end(
        &self,
        guest: &str,
        verdict: Verdict,
        query: &TransactionQuery,
    ) -> Result<Transaction> {
        let mut id = query.id.clone();
        self.host.change_records(&mut |records| {
            let record = find(records, guest, id.as_deref())?;
            let (guest, state, reasons) =
                (record.guest.clone(), record.state, record.reasons.clone());
            match (verdict, state) {
                (Verdict::Commit, _) if !reasons.is_empty() => {
                    return Err(Error::Aborted { guest, reasons });
                }
                (Verdict::Commit, Waiting) => record.state = Committing,
                (Verdict::Commit, Committing | Committed)
                | (Verdict::Abort, Aborting | Aborted) => {}
                (Verdict::Commit, _) | (Verdict::Abort, Committing | Committed) => {
                    return Err(Error::NotNow { guest, state });
                }
                (Verdict::Abort, _) => record.add_reasons(&["a user has aborted it".into()]),
            }
            id = Some(record.id.clone());
            Ok(())
        })?;
        self.describe(guest, &TransactionQuery { id, wait_ms: query.wait_ms })
    }

    /// Takes every step that is due, in the calling thread.
    pub fn settle(&self) -> Result<()> {
        self.host.records()?.iter().try_for_each(|record| self.advance(&record.id).map(drop))
    }

    /// Takes the steps that are due. Says whether more may follow without a user's request.
    fn advance(&self, id: &str) -> Result<bool> {
        let _lock = self.locks.lock(&[id]);
        loop {
            let Some(record) = self.host.records()?.into_iter().find(|it| it.id == id) else {
                return Ok(false);
            };
            if !steps::take(&*self.host, &self.diffs, &record)? {
                return Ok(!record.state.is_settled());
            }
        }
    }

    /// Gives each transaction that has steps to take a thread, for ever.
    pub fn tend(&self) -> ! {
        let driven = Monitor::<BTreeSet<String>>::default();
        std::thread::scope(|scope| {
            loop {
                let (seen, records) = (self.host.news(), self.host.records());
                let open = records.iter().flatten().filter(|record| !record.state.is_over());
                let is_idle = records.is_ok() && open.clone().next().is_none();
                for record in open.filter(|it| it.state != Waiting || !it.reasons.is_empty()) {
                    if driven.lock().insert(record.id.clone()) {
                        let (id, driven) = (record.id.clone(), &driven);
                        let drive = move || {
                            self.drive(&id);
                            driven.lock().remove(&id);
                        };
                        if std::thread::Builder::new().spawn_scoped(scope, drive).is_err() {
                            driven.lock().remove(&record.id);
                        }
                    }
                }
                self.host
                    .await_news(seen, if is_idle { Duration::from_secs(3600) } else { LOOK_AGAIN });
            }
        })
    }

    fn drive(&self, id: &str) {
        let mut trouble = None;
        loop {
            let seen = self.host.news();
            match self.advance(id).map_err(|error| error.to_string()) {
                Ok(false) => return,
                Ok(true) => trouble = None,
                Err(error) if trouble.as_ref() == Some(&error) => {}
                Err(error) => {
                    self.host.log(format_args!("transaction {id}: {}", trouble.insert(error)))
                }
            }
            // A step that fails may make news itself, so it is tried again only after a while.
            let seen = if trouble.is_some() { self.host.news() } else { seen };
            self.host.await_news(seen, LOOK_AGAIN);
        }
    }
}

fn find<'a>(records: &'a mut [Record], guest: &str, id: Option<&str>) -> Result<&'a mut Record> {
    let is_it = |record: &&mut Record| record.guest == guest && id.is_none_or(|id| record.id == id);
    records.iter_mut().rfind(is_it).ok_or_else(|| Error::NoSuchTransaction(guest.into()))
}
