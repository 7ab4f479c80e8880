//! Opens the audit log's spool on the Toolstack's first BlkBack, whose disk may be blank, full or
//! held at first. `audit-db` says how far it trusts that disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use audit_db::spool::{Error, Spool, secret_for};
use linux_agent::log;
use ring::digest::{SHA256, digest};
use xoar_guests::sync::Monitor;

use crate::storage::catalog::{Catalog, SPOOL_VOLUME as VOLUME};
use crate::vm::{Trouble, Vm};

/// A volume that exists already keeps its size.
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

pub struct SpoolOpener {
    vm: Arc<Vm>,
    catalog: Arc<Catalog>,
    state: Monitor<State>,
}

impl SpoolOpener {
    pub fn new(vm: &Arc<Vm>, catalog: &Arc<Catalog>) -> Self {
        Self { vm: vm.clone(), catalog: catalog.clone(), state: Monitor::new(State::Sought) }
    }

    pub fn state(&self) -> State {
        self.state.lock().clone()
    }

    /// Waits until the spool is open or has failed to open.
    pub fn await_outcome(&self, patience: Duration) -> Option<State> {
        let outcome = |state: &State| {
            matches!(state, State::Open(_) | State::Failed(_)).then(|| state.clone())
        };
        self.state.wait_for(Instant::now() + patience, outcome)
    }

    /// Has the spool tried again at once, unless it is open.
    pub fn seek(&self) {
        self.state.update(|state| match state {
            State::Sought => *state = State::SoughtAgain,
            State::Failed(_) => *state = State::Sought,
            State::SoughtAgain | State::Open(_) => {}
        });
    }

    /// Tries until the spool opens, and passes it to `deliver`.
    pub fn provide(&self, deliver: impl FnOnce(Spool)) {
        let mut trouble = Trouble::default();
        let spool = loop {
            let why = match self.open_spool() {
                Ok(spool) => break spool,
                Err(error) => format!("no spool in {VOLUME}: {error}"),
            };
            trouble.report(format!("audit: {why}"));
            self.state.update(|state| {
                *state =
                    if *state == State::SoughtAgain { State::Sought } else { State::Failed(why) }
            });
            let sought = |state: &State| (!matches!(state, State::Failed(_))).then_some(());
            self.state.wait_for(Instant::now() + RETRY, sought);
        };
        log!("audit: the spool is open, and holds {} records", spool.len());
        let capacity = spool.capacity() as u64;
        deliver(spool);
        self.state.update(|state| *state = State::Open(capacity));
    }

    /// The spool is keyed with the API's key, which a host has with or without a database. Records
    /// that were keyed with the database's client key are read too.
    fn open_spool(&self) -> anyhow::Result<Spool> {
        let settings = self.vm.settings();
        let secret = secret_for(&settings.tls.key);
        let former =
            settings.audit.iter().flat_map(|it| it.former_spool_secret.iter().chain([&it.tls.key]));
        let former = Vec::from_iter(former.map(String::as_bytes));
        let open = |volume: &str| -> anyhow::Result<Spool> {
            let disk = self.catalog.attach_or_create(volume, BYTES)?;
            let spool = Spool::open(disk.file().try_clone()?, secret.as_bytes(), &former)?;
            disk.keep_attached();
            Ok(spool)
        };
        // A spool that another image can read may be the only copy of its records, so it stays.
        let own =
            format!("{VOLUME}.{}", hex::encode(&digest(&SHA256, secret.as_bytes()).as_ref()[..4]));
        if self.catalog.find(self.catalog.first_backend(None)?.domain.id, &own)?.is_some() {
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
