//! The work that no user asks for: it carries out `on_poweroff` and the like, and finishes what
//! an error or a restart of the Toolstack has left undone.
//!
//! A guest gets a thread only while it has steps to take. One whose domain is slow to go gets
//! none until Xen reports that it has gone.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Scope};
use std::time::Duration;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::lifecycle::{Phase, Record};
use crate::sync::NameGuard;
use crate::{gate, private, steps};

/// The most guests that take steps at one time, which bounds the memory for their threads.
const MAX_THREADS: usize = 64;
/// How long the monitor sleeps at most, and how long it waits before it repeats a failed step.
const RETRY: Duration = Duration::from_secs(5);
/// How soon it looks again at a guest that a request is working on.
const BUSY: Duration = Duration::from_millis(250);

/// A guest that has steps to take.
struct Job<'a> {
    name: String,
    _lock: NameGuard<'a>,
}

/// Does all that is due, in the calling thread.
pub fn run_once(cx: &Context) {
    loop {
        refresh(cx);
        let Some(job) = next_job(cx) else { return };
        work(cx, job);
    }
}

/// Does what is due, in other threads, until `wait` returns false.
pub fn run(cx: &Context, mut wait: impl FnMut(Duration) -> bool) {
    let threads = AtomicUsize::new(0);
    thread::scope(|scope| {
        loop {
            refresh(cx);
            while threads.load(SeqCst) < MAX_THREADS
                && let Some(job) = next_job(cx)
            {
                spawn(cx, scope, &threads, job);
            }
            if !wait(time_to_sleep(cx)) {
                return;
            }
        }
    });
}

fn spawn<'a>(cx: &'a Context, scope: &'a Scope<'a, '_>, threads: &'a AtomicUsize, job: Job<'a>) {
    let name = job.name.clone();
    threads.fetch_add(1, SeqCst);
    let started = thread::Builder::new().spawn_scoped(scope, move || {
        work(cx, job);
        while let Some(job) = next_job(cx) {
            work(cx, job);
        }
        threads.fetch_sub(1, SeqCst);
    });
    if let Err(error) = started {
        threads.fetch_sub(1, SeqCst);
        cx.host.observer.log(format_args!("{name}: cannot start a thread: {error}"));
        look_again(cx, &name, Some(RETRY));
    }
}

fn refresh(cx: &Context) {
    if let Err(error) = cx.changes.lock().refresh(&*cx.host.xen) {
        cx.host.observer.log(format_args!("cannot follow the domains: {error}"));
    }
}

fn time_to_sleep(cx: &Context) -> Duration {
    let (now, changes) = (cx.host.clock.now(), cx.changes.lock());
    match changes.next_timer() {
        _ if changes.is_any_due() => BUSY,
        Some(time) => time.saturating_duration_since(now).clamp(BUSY, RETRY),
        None => RETRY,
    }
}

/// Passes over the guests that turn out to need nothing, as most do after a request.
fn next_job(cx: &Context) -> Option<Job<'_>> {
    loop {
        let now = cx.host.clock.now();
        let (name, _lock) = cx.changes.lock().take_due(now, |name| cx.locks.try_lock(name))?;
        match time_until_work(cx, &name) {
            // The job will meet the same error, and report it.
            Ok(Some(Duration::ZERO)) | Err(_) => return Some(Job { name, _lock }),
            Ok(time) => look_again(cx, &name, time),
        }
    }
}

/// Returns `None` if a guest needs nothing until Xen reports a change.
fn time_until_work(cx: &Context, name: &str) -> Result<Option<Duration>> {
    if !cx.orphans(name)?.is_empty() {
        return Ok(Some(Duration::ZERO));
    }
    let mut time = None;
    for record in runs(cx, name) {
        let seen = cx.observe(&record)?;
        if record.next_step(&seen).is_some() {
            return Ok(Some(Duration::ZERO));
        }
        let until_ns = match record.run.phase {
            Phase::BackingOff { until_ns, .. } => Some(until_ns),
            Phase::Running => {
                [gate::due_ns, private::due_ns].iter().filter_map(|due| due(&record, &seen)).min()
            }
            _ => None,
        };
        if let Some(until_ns) = until_ns {
            time = Some(Duration::from_nanos(until_ns.saturating_sub(seen.uptime_ns)));
        }
    }
    Ok(time)
}

fn work(cx: &Context, job: Job) {
    let name = &job.name;
    let settle = || {
        for record in runs(cx, name) {
            steps::settle(cx, record.run.domain.serial, Duration::ZERO)?;
        }
        cx.destroy(&cx.orphans(name)?, Duration::ZERO)?;
        time_until_work(cx, name)
    };
    let outcome = settle();
    cx.registry.table().reset_reservations(name);
    let time = outcome.unwrap_or_else(|error| {
        if !matches!(error, Error::Zombie(_)) {
            cx.host.observer.log(format_args!("{name}: {error}"));
        }
        Some(RETRY)
    });
    look_again(cx, name, time);
}

fn runs(cx: &Context, name: &str) -> Vec<Record> {
    cx.registry.table().runs(name).cloned().collect()
}

fn look_again(cx: &Context, name: &str, after: Option<Duration>) {
    let time = after.map(|after| cx.host.clock.now() + after);
    cx.changes.lock().look_at(name, time);
}
