//! Opens the audit log's spool on the Toolstack's first BlkBack, whose disk may be blank, full or
//! held at first. `audit-db` says how far it trusts that disk.

use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use audit_db::spool::{Error, Spool, secret_for};
use linux_agent::log;
use ring::digest::{SHA256, digest};

use super::{Message, Trouble};
use crate::Toolstack;
use crate::sync::Monitor;

/// A volume of this name that exists already keeps its size.
const VOLUME: &str = "audit-spool";
const BYTES: u64 = 16 << 20;
const RETRY: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq)]
pub enum State {
    /// An attempt is due or under way.
    Sought,
    /// The attempt under way began too early to count, so another follows it.
    SoughtAgain,
    Failed(String),
    /// It has room for this many records.
    Open(u64),
}

pub static STATE: Monitor<State> = Monitor::new(State::Sought);

/// Waits until the spool is open or has failed to open.
pub fn await_outcome(patience: Duration) -> Option<State> {
    let outcome =
        |state: &State| matches!(state, State::Open(_) | State::Failed(_)).then(|| state.clone());
    STATE.wait_for(Instant::now() + patience, outcome)
}

impl Toolstack {
    /// Has the spool tried again at once, unless it is open.
    pub fn seek_spool(&self) {
        STATE.update(|state| match state {
            State::Sought => *state = State::SoughtAgain,
            State::Failed(_) => *state = State::Sought,
            State::SoughtAgain | State::Open(_) => {}
        });
    }

    /// Tries until it works.
    pub(super) fn provide_spool(&self, to: &Sender<Message>) {
        let mut trouble = Trouble::default();
        let spool = loop {
            let why = match self.open_spool() {
                Ok(spool) => break spool,
                Err(error) => format!("no spool in {VOLUME}: {error}"),
            };
            trouble.set(Some(&why), "");
            STATE.update(|state| {
                *state =
                    if *state == State::SoughtAgain { State::Sought } else { State::Failed(why) }
            });
            let sought = |state: &State| (!matches!(state, State::Failed(_))).then_some(());
            STATE.wait_for(Instant::now() + RETRY, sought);
        };
        log!("audit: the spool is open, and holds {} records", spool.len());
        let capacity = spool.capacity() as u64;
        // The receiver lasts as long as this VM.
        let _ = to.send(Message::Spool(spool));
        STATE.update(|state| *state = State::Open(capacity));
    }

    /// The spool is keyed with the API's key, which a host has with or without a database. Records
    /// that were keyed with the database's client key are read too.
    fn open_spool(&self) -> anyhow::Result<Spool> {
        let settings = &self.settings.service;
        let secret = secret_for(&settings.tls.key);
        let former =
            settings.audit.iter().flat_map(|it| it.former_spool_secret.iter().chain([&it.tls.key]));
        let former = Vec::from_iter(former.map(String::as_bytes));
        let open = |volume: &str| -> anyhow::Result<Spool> {
            let disk = self.own_volume(volume, BYTES)?;
            let spool = Spool::open(disk.file.try_clone()?, secret.as_bytes(), &former)?;
            // It stays attached for the rest of this life.
            std::mem::forget(disk);
            Ok(spool)
        };
        // A spool that another image can read may be the only copy of its records, so it stays.
        let own =
            format!("{VOLUME}.{}", hex::encode(&digest(&SHA256, secret.as_bytes()).as_ref()[..4]));
        if self.find_volume(&self.first_blkback(None)?, &own)?.is_some() {
            return open(&own);
        }
        match open(VOLUME) {
            Err(error) if matches!(error.downcast_ref(), Some(Error::OtherKey)) => {
                log!("audit: {error}; {VOLUME} is left as it is, and new records go to {own}");
                open(&own)
            }
            outcome => outcome,
        }
    }
}
