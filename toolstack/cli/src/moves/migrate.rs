//! `xoar migrate` and `xoar host drain`. This machine carries each round from one API to the other,
//! so the two hosts need neither a route to each other nor each other's credentials.

use std::io::{self, Read};
use std::iter::from_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGTERM};
use xoar_api::handover::{self, Outcome};
use xoar_api::{Guest, Invitation, JobKind, Migrant, Migrate, Move, MoveState, RoundQuery, Route};
use xoar_client::Client;

use crate::session::Session;
use crate::volumes::progress::{Transfer, counter};

/// So many bytes go to the target at once.
const PIECE: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Options {
    guest: String,
    /// The context of the host that is to take it
    #[arg(value_name = "CONTEXT")]
    target: String,
}

#[derive(Default, Serialize)]
struct Report {
    guest: String,
    target: String,
    /// Both hosts' audit logs have it.
    id: String,
    /// The bytes of each round. The guest was suspended during the last.
    rounds: Vec<u64>,
}

struct Migration<'a> {
    source: &'a Client,
    target: &'a Client,
    is_cancelled: &'a AtomicBool,
    patience: Duration,
    report: Report,
}

/// The first signal cancels a migration in order, and a second ends this program at once.
fn catch_signals() -> Result<Arc<AtomicBool>> {
    let is_cancelled = Arc::default();
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 130, Arc::clone(&is_cancelled))?;
        signal_hook::flag::register(signal, Arc::clone(&is_cancelled))?;
    }
    Ok(is_cancelled)
}

pub fn run(session: &Session, Options { guest, target }: &Options) -> Result<()> {
    let report = migrate(session, guest, target, &*catch_signals()?)?;
    session.show(&report, |_| ())
}

pub fn drain(session: &Session, targets: &[String]) -> Result<()> {
    targets.iter().try_for_each(|target| session.client_of(target).map(drop))?;
    let (is_cancelled, mut moved, mut left) = (catch_signals()?, Vec::new(), Vec::new());
    let guests: Vec<Guest> = session.client()?.call(&Route::Guests)?;
    for Guest { name, .. } in guests.into_iter().filter(|guest| guest.spare_of.is_none()) {
        let attempt = |target: &String| {
            let outcome = migrate(session, &name, target, &is_cancelled);
            outcome.inspect_err(|error| note!("warning: {error:#}")).ok()
        };
        match targets.iter().filter(|_| !is_cancelled.load(SeqCst)).find_map(attempt) {
            Some(report) if session.json => moved.push(report),
            Some(report) => say!("{name} runs on {}", report.target),
            None => left.push(name),
        }
    }
    ensure!(left.is_empty(), "these guests are still here: {}", left.join(", "));
    session.show(&moved, |_| ())
}

fn migrate(
    session: &Session,
    guest: &str,
    context: &str,
    is_cancelled: &AtomicBool,
) -> Result<Report> {
    let (source, target) = (&session.client()?, &session.client_of(context)?);
    let report = Report { guest: guest.into(), target: context.into(), ..Report::default() };
    let mut migration =
        Migration { source, target, is_cancelled, patience: session.patience, report };
    migration.run().with_context(|| format!("cannot migrate {guest} to {context}"))?;
    Ok(migration.report)
}

impl Migration<'_> {
    fn run(&mut self) -> Result<()> {
        let is_given = |it: &Move| it.state == MoveState::Given && it.guest == self.report.guest;
        if let Some(given) =
            self.source.call::<Vec<Move>>(&Route::Moves)?.into_iter().find(is_given)
        {
            self.report.id = given.id;
            return self.conclude(handover::settle);
        }
        let migrant: Migrant = self.source.call(&Route::Migrant(self.report.guest.clone()))?;
        let invitation: Invitation = self.target.send(&Route::Invite, &migrant)?;
        (self.report.guest, self.report.id) = (migrant.name.clone(), invitation.id.clone());
        if let Err(error) = self.copy(Migrate { migrant, invitation }) {
            // Nothing has been given away, so each host also undoes its part by itself.
            let _ = self.ask_both(handover::call_off, Duration::ZERO);
            return Err(error);
        }
        self.conclude(handover::hand_over)
    }

    fn copy(&mut self, request: Migrate) -> Result<()> {
        self.source.send::<Move>(&Route::Migrate(self.report.guest.clone()), &request)?;
        loop {
            let last = handover::is_time_to_stop(&self.report.rounds);
            let bytes = self.relay(last)?;
            self.report.rounds.push(bytes);
            if last {
                return Ok(());
            }
        }
    }

    /// Returns the round's length once the target has stored all of it.
    fn relay(&self, last: bool) -> Result<u64> {
        let Report { guest, id, rounds, .. } = &self.report;
        ensure!(!self.is_cancelled.load(SeqCst), "it is cancelled");
        let round = self.source.download(&Route::SendRound(id.clone(), RoundQuery { last }))?;
        let (progress, mut is_cut) =
            (counter(&format!("{guest}, round {}:", rounds.len() + 1)), false);
        let (mut round, mut buffer) = (progress.wrap_read(round), vec![0; PIECE]);
        let pieces = from_fn(|| match round.read(&mut buffer).inspect_err(|_| is_cut = true) {
            _ if self.is_cancelled.load(SeqCst) => Some(Err(io::Error::other("it is cancelled"))),
            Ok(0) => None,
            read => Some(read.map(|count| buffer[..count].into())),
        });
        let transfer = |client| Transfer { client, kind: JobKind::Migrate, subject: guest };
        match transfer(self.target).upload::<()>(&Route::ReceiveRound(id.clone()), pieces) {
            Err(error) if is_cut => Err(transfer(self.source).explain(error)),
            stored => stored.map(|()| progress.position()),
        }
    }

    fn conclude(&self, steps: Steps) -> Result<()> {
        let Report { guest, target, id, .. } = &self.report;
        let outcome = self.ask_both(steps, self.patience);
        match outcome
            .map_err(|error| anyhow!("{error}; run this again to see the hand-over through"))?
        {
            Outcome::Moved => Ok(()),
            Outcome::Stayed => bail!("the hand-over was broken off, and {guest} stays here"),
            Outcome::Unknown => {
                bail!("{target} knows nothing of the migration {id}; name the host that it went to")
            }
        }
    }

    /// Each step can be repeated, so a host that is cut off is asked again for `patience`.
    fn ask_both(&self, steps: Steps, patience: Duration) -> Result<Outcome, xoar_client::Error> {
        let ask = |host: &Client, step| {
            let deadline = Instant::now() + patience;
            loop {
                match host.call(&Route::MoveStep(self.report.id.clone(), step)) {
                    Err(xoar_client::Error::Interrupted(..)) if Instant::now() < deadline => {
                        std::thread::sleep(Duration::from_millis(200));
                    }
                    answer => return answer,
                }
            }
        };
        steps(&|step| ask(self.source, step), &|step| ask(self.target, step))
    }
}

type Host<'a> = handover::Host<'a, xoar_client::Error>;
type Steps = fn(Host, Host) -> Result<Outcome, xoar_client::Error>;
