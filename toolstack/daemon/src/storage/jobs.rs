//! The list of long work on volumes, through which it shows its progress and is cancelled.
//!
//! A connection that ends in mid-transfer cannot say why, so a job that has failed stays listed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xoar_api::{Fault, Job, JobKind};
use xoar_guests::sync::Monitor;

use crate::error::{Error, Result};

const MAX_FAILURES: usize = 16;
/// A subject comes from a client, and is listed before it is checked.
const MAX_SUBJECT: usize = 100;

#[derive(Default)]
pub struct Jobs(Monitor<State>);

#[derive(Default)]
struct State {
    jobs: BTreeMap<u64, Job>,
    cancelled: BTreeSet<u64>,
    last_id: u64,
}

/// A job that goes on until this is dropped.
pub struct Running {
    jobs: Arc<Jobs>,
    id: u64,
}

impl Jobs {
    pub fn begin(self: &Arc<Self>, kind: JobKind, subject: &str) -> Running {
        let (mut state, subject) = (self.0.lock(), subject.chars().take(MAX_SUBJECT).collect());
        state.jobs.retain(|_, job| job.error.is_none() || job.subject != subject);
        state.last_id += 1;
        let (id, (done_bytes, total_bytes, error)) = (state.last_id, Default::default());
        state.jobs.insert(id, Job { id, kind, subject, done_bytes, total_bytes, error });
        Running { jobs: self.clone(), id }
    }

    /// Does all of a job's work. It is listed until that has returned, and so has tidied up.
    pub fn run<T>(
        self: &Arc<Self>,
        kind: JobKind,
        subject: &str,
        work: impl FnOnce(&Arc<Running>) -> Result<T>,
    ) -> Result<T> {
        let job = Arc::new(self.begin(kind, subject));
        work(&job).inspect_err(|error| job.fail(error))
    }

    /// The oldest comes first.
    pub fn list(&self) -> Vec<Job> {
        self.0.lock().jobs.values().cloned().collect()
    }

    /// The job stops at its next step.
    pub fn cancel(&self, id: &str) -> Result<()> {
        let mut state = self.0.lock();
        let job = id.parse().ok().and_then(|id| state.jobs.get(&id));
        let id = job.filter(|job| job.error.is_none()).ok_or(Error::NoSuchJob(id.into()))?.id;
        state.cancelled.insert(id);
        Ok(())
    }
}

impl Running {
    /// Starts the count of bytes anew.
    pub fn expect(&self, total_bytes: u64) {
        self.edit(|job| (job.done_bytes, job.total_bytes) = (0, Some(total_bytes)));
    }

    /// Counts more bytes as done, and fails if the job is cancelled.
    pub fn advance(&self, bytes: u64) -> Result<()> {
        self.edit(|job| job.done_bytes = job.done_bytes.saturating_add(bytes));
        if self.jobs.0.lock().cancelled.contains(&self.id) { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Returns an observer for a long request to BlkBack, which says how many bytes are left.
    pub fn observer(self: &Arc<Self>) -> impl FnMut(u64) -> bool + Send + use<> {
        let running = self.clone();
        move |left| {
            running.edit(|job| {
                job.total_bytes = job.total_bytes.max(Some(left));
                job.done_bytes = job.total_bytes.unwrap_or(left) - left;
            });
            running.advance(0).is_ok()
        }
    }

    pub fn fail(&self, error: &Error) {
        self.edit(|job| job.error = Some(error.kind().because(error)));
        let jobs = &mut self.jobs.0.lock().jobs;
        let failed = jobs.values().rev().filter(|job| job.error.is_some()).map(|job| job.id);
        let oldest = Vec::from_iter(failed.filter(|id| *id != self.id).skip(MAX_FAILURES - 1));
        jobs.retain(|id, _| !oldest.contains(id));
    }

    fn edit(&self, edit: impl FnOnce(&mut Job)) {
        self.jobs.0.lock().jobs.get_mut(&self.id).map(edit);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut state = self.jobs.0.lock();
        state.cancelled.remove(&self.id);
        state.jobs.retain(|id, job| *id != self.id || job.error.is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cancelled_job_stops_and_stays_listed_with_its_reason_until_it_is_tried_again() {
        let jobs = Arc::new(Jobs::default());
        let outcome = jobs.run(JobKind::Import, "root", |job| {
            job.advance(5)?;
            jobs.cancel(&jobs.list()[0].id.to_string())?;
            job.advance(5)
        });
        assert!(matches!(outcome, Err(Error::Cancelled)));
        let [Job { id, done_bytes: 10, error: Some(_), .. }] = jobs.list()[..] else { panic!() };
        assert!(jobs.cancel(&id.to_string()).is_err());
        jobs.run(JobKind::Import, "root", |job| job.advance(5)).unwrap();
        assert_eq!(jobs.list(), []);
    }

    #[test]
    fn only_the_latest_failures_stay() {
        let jobs = Arc::new(Jobs::default());
        let _running = jobs.begin(JobKind::Export, "first");
        for number in 0..100 {
            jobs.begin(JobKind::Export, &number.to_string()).fail(&Error::Cancelled);
        }
        let listed = jobs.list();
        assert_eq!(listed.len(), 1 + MAX_FAILURES);
        assert_eq!([&listed[0].subject, &listed[MAX_FAILURES].subject], ["first", "99"]);
    }
}
