//! `xoar tx`: what a guest's run as a transaction has done, and what becomes of it.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xoar_api::DomainState::{Blocked, Paused, Running};
use xoar_api::{Diff, Route, Transaction, TransactionQuery, TransactionState, Verdict};
use xoar_client::Client;

use crate::output::{Failure, table, word};
use crate::session::Session;
use crate::time::Deadline;
use crate::volumes::draft;

/// `xoar wait` ends with this status if its guest's transaction is aborted.
const ABORTED: u8 = 5;
/// A capture with less room than this may have left a frame out.
const FRAME_ROOM: u64 = 16 + 1514;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the transactions that are open, and the latest that are over
    List,
    /// List the files that a guest's run has added, modified and deleted
    Diff { guest: String },
    /// Write the frames that a guest's run has sent and received, in the format of tcpdump
    Pcap {
        guest: String,
        /// The default is the standard output
        file: Option<PathBuf>,
    },
    /// Give a guest's volumes what its run has written, all together
    Commit { guest: String },
    /// Throw away what a guest's run has written, and end the guest if it still runs
    Abort { guest: String },
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let client = session.client()?;
    match command {
        Command::List => {
            session.show::<Vec<Transaction>>(&client.call(&Route::Transactions)?, |all| {
                let row = |it: &Transaction| {
                    [
                        it.guest.clone(),
                        it.id.clone(),
                        word(it.state),
                        it.volumes.join(","),
                        it.reasons.join("; "),
                    ]
                };
                table(["Guest", "ID", "State", "Volumes", "Reasons"], all.iter().map(row));
            })
        }
        Command::Diff { guest } => {
            after_the_run(&client, &guest, |state| state == TransactionState::Scanning)?;
            session.show(&client.call(&Route::TransactionDiff(guest))?, show_diff)
        }
        Command::Pcap { guest, file } => pcap(session, &client, guest, file.as_deref()),
        Command::Commit { guest } => {
            let id = after_the_run(&client, &guest, |_| false)?.id;
            end(session, &client, guest, Some(id), Verdict::Commit)
        }
        Command::Abort { guest } => end(session, &client, guest, None, Verdict::Abort),
    }
}

fn pcap(session: &Session, client: &Client, guest: String, file: Option<&Path>) -> Result<()> {
    let is_for_a_program = !session.json && !io::stdout().is_terminal();
    ensure!(
        file.is_some() || is_for_a_program,
        "name a file, or pipe the capture to `tcpdump -r -`"
    );
    after_the_run(client, &guest, |state| {
        matches!(state, TransactionState::Inspecting | TransactionState::Scanning)
    })?;
    let mut capture = client.download(&Route::TransactionCapture(guest))?;
    let bytes = match file {
        None => io::copy(&mut capture, &mut io::stdout())?,
        Some(path) => draft::replace(path, |mut file| io::copy(&mut capture, &mut file))
            .with_context(|| format!("cannot write {}", path.display()))?,
    };
    let is_full = bytes + FRAME_ROOM > Transaction::MAX_CAPTURE_BYTES;
    if is_full {
        note!("warning: the capture is full, so it lacks the run's later frames");
    }
    let file = file.map(|path| path.display().to_string());
    session.show(&serde_json::json!({ "file": file, "bytes": bytes, "full": is_full }), |_| ())
}

/// Waits for the Inspectors and the scanner, unless `is_enough`. It refuses a guest that still runs.
fn after_the_run(
    client: &Client,
    guest: &str,
    is_enough: fn(TransactionState) -> bool,
) -> Result<Transaction> {
    let mut query = TransactionQuery::default();
    loop {
        let found: Transaction = client.call(&Route::Transaction(guest.into(), query))?;
        if found.state.is_settled() || is_enough(found.state) {
            return Ok(found);
        } else if matches!(found.state, TransactionState::Preparing | TransactionState::Running)
            && found.reasons.is_empty()
            && client
                .call::<xoar_api::Guest>(&Route::Guest(guest.into()))
                .is_ok_and(|it| matches!(it.state, Running | Blocked | Paused))
        {
            bail!("{guest} still runs; wait for its end, or shut it down");
        }
        query = TransactionQuery { id: Some(found.id), wait_ms: 1000 };
    }
}

fn end(
    session: &Session,
    client: &Client,
    guest: String,
    id: Option<String>,
    verdict: Verdict,
) -> Result<()> {
    let query = TransactionQuery { id, wait_ms: 0 };
    let noted: Transaction = client.call(&Route::EndTransaction(guest, verdict, query))?;
    let ended = settled(client, &noted.guest, &noted.id, Deadline::after(None))?;
    if verdict == Verdict::Commit && ended.state != TransactionState::Committed {
        bail!("{}", aborted(&ended));
    }
    session.show(&ended, |ended| say!("{}", word(ended.state)))
}

fn settled(client: &Client, guest: &str, id: &str, deadline: Deadline) -> Result<Transaction> {
    loop {
        let query = TransactionQuery { id: Some(id.into()), wait_ms: deadline.next_wait_ms() };
        let found: Transaction = client.call(&Route::Transaction(guest.into(), query))?;
        if found.state.is_over() || found.state.is_settled() && found.reasons.is_empty() {
            return Ok(found);
        }
        deadline.check()?;
    }
}

fn aborted(Transaction { guest, reasons, .. }: &Transaction) -> String {
    format!("the transaction of {guest} is aborted: {}", reasons.join("; "))
}

/// Goes on from the end of a guest that was a transaction, and tells of the verdict.
pub fn await_verdict(
    session: &Session,
    exit: &xoar_api::Exit,
    id: &str,
    deadline: Deadline,
) -> Result<()> {
    let found = settled(&session.client()?, &exit.name, id, deadline)?;
    let mut json = serde_json::json!(exit);
    (json["verdict"], json["reasons"]) = (word(found.state).into(), found.reasons.clone().into());
    session.show(&json, |_| say!("{}\n{}", word(exit.reason), word(found.state)))?;
    if found.state != TransactionState::Aborted || found.reasons == [Transaction::AS_CONFIGURED] {
        return Ok(());
    }
    Err(Failure { status: ABORTED, message: Some(aborted(&found)).filter(|_| !session.json) }
        .into())
}

fn show_diff(diff: &Diff) {
    let rows = diff.changes.iter().map(|change| {
        let partition = change.partition.map(|number| number.to_string()).unwrap_or_default();
        let slash = if change.folder && change.path != "/" { "/" } else { "" };
        [
            word(change.change),
            format!("{}{partition}", change.disk),
            format!("{}{slash}", change.path),
        ]
    });
    table(["Change", "Disk", "Path"], rows);
    diff.unlisted.iter().for_each(|what| note!("warning: {what}"));
    if diff.omitted > 0 {
        note!("warning: {} more changes were judged, and are not listed", diff.omitted);
    }
}
