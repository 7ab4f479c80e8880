//! What a transfer tells its user: how far it is, and why it has broken off.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::DeserializeOwned;
use xoar_api::stream::PieceReader;
use xoar_api::{Job, JobKind, Route};
use xoar_client::Client;

const POLL: Duration = Duration::from_millis(500);
/// How long a command waits for the host to tidy up after a transfer that has failed.
const TIDYING: Duration = Duration::from_secs(60);

/// It shows only if the standard error is a terminal.
pub fn bar(doing: String, bytes: u64) -> ProgressBar {
    let template = "{prefix} {wide_bar} {binary_bytes}/{binary_total_bytes}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is well-formed");
    ProgressBar::new(bytes)
        .with_style(style)
        .with_prefix(doing)
        .with_finish(ProgressFinish::AndClear)
}

/// The same for a transfer whose length is not known.
pub fn counter(doing: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {binary_bytes}, {binary_bytes_per_sec}");
    bar(doing.into(), 0).with_style(style.expect("the template is well-formed"))
}

/// The host's job for a transfer. A connection that ends in mid-transfer carries no reason, so the
/// host keeps that with the job.
pub struct Transfer<'a> {
    pub client: &'a Client,
    pub kind: JobKind,
    pub subject: &'a str,
}

impl Transfer<'_> {
    /// Sends `parts` as a request's body. If one of them fails, that is the error.
    pub fn upload<T: DeserializeOwned>(
        &self,
        route: &Route,
        parts: impl Iterator<Item = io::Result<Vec<u8>>>,
    ) -> Result<T> {
        let mut failure = None;
        let parts = parts
            .map(|part| part.map_err(|error| io::Error::other(failure.insert(error).to_string())));
        let answer = self.client.upload(route, &mut PieceReader::new(parts));
        match (failure, answer) {
            (Some(error), _) => {
                self.await_end();
                Err(error.into())
            }
            (None, Err(error @ xoar_client::Error::Interrupted(..))) => {
                Err(self.explain(error.into()))
            }
            (None, answer) => Ok(answer?),
        }
    }

    /// Returns the host's reason in place of `error`, if the host has ended the job.
    pub fn explain(&self, error: Error) -> Error {
        match self.await_end().and_then(|job| job.error) {
            Some(reason) => xoar_client::Error::Refused(reason).into(),
            None => error,
        }
    }

    /// Shows the job's progress on a terminal for as long as `request` takes.
    pub fn watch<T>(&self, request: impl FnOnce() -> T) -> T {
        let (running, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut shown = None;
                while io::stderr().is_terminal()
                    && ended.recv_timeout(2 * POLL) == Err(RecvTimeoutError::Timeout)
                {
                    if let Some(Job { done_bytes, total_bytes: Some(total), .. }) = self.job() {
                        let bar = shown.get_or_insert_with(|| bar("Zeroing".into(), total));
                        bar.set_position(done_bytes);
                    }
                }
            });
            let _running = running;
            request()
        })
    }

    /// The next command must not find what this one has left unfinished.
    fn await_end(&self) -> Option<Job> {
        let deadline = Instant::now() + TIDYING;
        loop {
            match self.job() {
                Some(Job { error: None, .. }) if Instant::now() < deadline => {
                    std::thread::sleep(POLL)
                }
                job => return job,
            }
        }
    }

    fn job(&self) -> Option<Job> {
        let jobs: Vec<Job> = self.client.call(&Route::Jobs).ok()?;
        jobs.into_iter().rfind(|job| job.kind == self.kind && job.subject == self.subject)
    }
}
