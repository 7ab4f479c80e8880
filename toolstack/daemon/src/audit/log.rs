//! Runs the audit log's shipper in the host's Toolstack, or its keeper if the host has no database.
//! Nothing but a power-off waits for either.
//!
//! It trusts Xen and its settings, and the database for the time. `audit-db` says how far it trusts
//! the disk and the database with records.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use audit_db::Record;
use audit_db::keeper::Keeper;
use audit_db::shipper::{Backlog, Ring, Shipper};
use audit_db::spool::Spool;
use linux_agent::log;
use vm_settings::AuditTarget;
use xen_abi::{Class, Errno, sys};
use xoar_api::{AuditRecords, AuditStatus, Clock};
use xoar_guests::sync::Monitor;

use super::spool::{self, SpoolOpener};
use crate::error::{Error, Result};
use crate::host;
use crate::storage::catalog::Catalog;
use crate::vm::{Vm, spawn, spawn_vital};

/// How long a record may lie in Xen's ring, where a power failure would lose it.
const POLL: Duration = Duration::from_millis(500);
const DATABASE_RETRY: Duration = Duration::from_secs(3);
/// How often restarts are summed up. With no database, each summary takes an older record's place.
const SHIPPED_SUMMARIES: Duration = Duration::from_secs(60);
const KEPT_SUMMARIES: Duration = Duration::from_secs(3600);
/// How often the clock is compared with the database's, and how far apart they may be.
const CLOCK_CHECKS: Duration = Duration::from_secs(30);
const CLOCK_SLACK: Duration = Duration::from_secs(1);
/// How long a boot's first records wait for the spool, which may hold earlier ones.
const HEAD_START: Duration = Duration::from_secs(15);
/// How long a power-off waits for the database, and how long anything waits for the spool.
const DATABASE_PATIENCE: Duration = Duration::from_secs(15);
const SPOOL_PATIENCE: Duration = Duration::from_secs(60);
/// About how many records a VM adds as the host shuts down.
const CLOSING_RECORDS: usize = 8;
const RECORDS_PER_ANSWER: usize = 1024;

pub struct AuditLog {
    vm: Arc<Vm>,
    spool: SpoolOpener,
    /// What the latest finished round left.
    progress: Monitor<Option<Round>>,
    inbox: Sender<Message>,
}

#[derive(Clone)]
struct Round {
    began: Instant,
    backlog: Backlog,
    waiting: usize,
    dropped: u64,
    trouble: Option<String>,
}

/// A message for the thread that moves the records.
enum Message {
    Spool(Spool),
    /// Asks the keeper for its records from a place on.
    Read(u64, Sender<Result<(Vec<Record>, Option<u64>)>>),
}

struct XenRing {
    vm: Arc<Vm>,
    boot: [u8; 16],
    buffer: Vec<xen_abi::Record>,
}

impl Ring for XenRing {
    fn read(&mut self, acknowledged: u64) -> std::result::Result<Vec<Record>, Errno> {
        let records = self.vm.xen().audit_read(acknowledged, &mut self.buffer)?;
        Ok(records.iter().map(|record| Record::from_xen(self.boot, record)).collect())
    }
}

/// Logs a trouble when it starts, changes or ends.
#[derive(Default)]
struct Condition(Option<String>);

impl Condition {
    fn set(&mut self, now: Option<impl ToString>, over: &str) {
        let now = now.map(|trouble| trouble.to_string());
        if now != self.0 {
            log!("audit: {}", now.as_deref().unwrap_or(over));
            self.0 = now;
        }
    }
}

impl AuditLog {
    /// Only the host's Toolstack has records to move, so any other starts no thread.
    pub fn start(vm: &Arc<Vm>, catalog: &Arc<Catalog>) -> Result<Arc<Self>> {
        let (spool, (inbox, messages)) = (SpoolOpener::new(vm, catalog), mpsc::channel());
        let audit = Arc::new(Self { vm: vm.clone(), spool, progress: Monitor::default(), inbox });
        if !vm.has_host_controls() {
            return Ok(audit);
        }
        let buffer = vec![xen_abi::Record::default(); sys::XOAR_AUDIT_BATCH as usize];
        let ring = XenRing { vm: vm.clone(), boot: vm.xen().host()?.boot_id, buffer };
        // The receiver lasts as long as this VM.
        spawn(&audit, |audit| audit.spool.provide(|it| _ = audit.inbox.send(Message::Spool(it))))?;
        spawn_vital(&audit, move |audit| match &audit.vm.settings().audit {
            Some(target) => audit.ship(target, ring, &messages),
            None => audit.keep(ring, &messages),
        })?;
        Ok(audit)
    }

    /// Has the spool tried again at once, unless it is open.
    pub fn seek_spool(&self) {
        self.spool.seek();
    }

    fn ship(
        &self,
        target: &AuditTarget,
        mut ring: XenRing,
        inbox: &Receiver<Message>,
    ) -> Result<Infallible> {
        let mut shipper = Shipper::new(self.vm.host_name(), target.clone().into(), DATABASE_RETRY);
        let [mut outage, mut fault, mut clock] = [(); 3].map(|()| Condition::default());
        let (mut summarised, mut was_away, mut compared) = (Instant::now(), false, None);
        if self.vm.restarts() == 0 {
            self.spool.await_outcome(HEAD_START);
        }
        loop {
            if let Ok(Message::Spool(spool)) = inbox.try_recv() {
                shipper.use_spool(spool);
            }
            let began = Instant::now();
            if compared.is_none_or(|then: Instant| then.elapsed() >= CLOCK_CHECKS)
                && let Some(time) = shipper.database_time()
            {
                clock.set(self.follow_clock(Clock::at(time)).err(), "the clock is right again");
                compared = Some(Instant::now());
            }
            let shipped = shipper.ship(&mut ring);
            fault.set(shipped.as_ref().err(), "the ring and the spool work again");
            // A server that stays away fails in ever new ways, which would flood the log.
            let away = matches!(shipper.outage(), Some(audit_db::Error::Connect(..)));
            if !(std::mem::replace(&mut was_away, away) && away) {
                outage.set(shipper.outage(), "the database takes records again");
            }
            let backlog = shipped.unwrap_or(Backlog::InRing);
            let trouble = shipper.outage().map(ToString::to_string).or(fault.0.clone());
            let round = Round { began, backlog, waiting: shipper.waiting(), dropped: 0, trouble };
            self.progress.update(|progress| *progress = Some(round));
            // Xen keeps counting during an outage, so summaries need not use up the spool.
            if backlog == Backlog::None && summarised.elapsed() >= SHIPPED_SUMMARIES {
                self.note(sys::XOAR_AUDIT_restarts);
                summarised = Instant::now();
            }
            std::thread::sleep(POLL);
        }
    }

    /// Sets the host's clock to the database's, unless it is near enough.
    fn follow_clock(&self, database: Clock) -> Result<()> {
        let apart = self.vm.xen().host()?.wallclock_ns.abs_diff(database.wallclock_ns);
        if Duration::from_nanos(apart) > CLOCK_SLACK {
            let about = format!("cannot follow the database's clock to {database}");
            host::set_clock(&self.vm, database).map_err(|error| error.about(about))?;
            log!("audit: the clock is set to the database's, {database}");
        }
        Ok(())
    }

    fn keep(&self, mut ring: XenRing, inbox: &Receiver<Message>) -> Result<Infallible> {
        let blkback =
            self.vm.services().backends(Class::BlkBack, None).ok().map(|all| all[0].domain.id);
        let (mut keeper, mut fault) = (Keeper::default(), Condition::default());
        let mut summarised = Instant::now();
        loop {
            let mut reader = None;
            match inbox.recv_timeout(POLL) {
                Ok(Message::Spool(spool)) => keeper.use_spool(spool),
                Ok(Message::Read(from, to)) => reader = Some((from, to)),
                Err(_) => {}
            }
            let began = Instant::now();
            let blkback = blkback.and_then(|domid| self.vm.xen().info(domid).ok());
            let saved =
                keeper.keep(&mut ring, blkback.is_some_and(|vm| vm.is(sys::XOAR_STATE_held)));
            fault.set(saved.as_ref().err(), "the ring and the spool work again");
            let (backlog, trouble) = (saved.unwrap_or(Backlog::InRing), fault.0.clone());
            let (waiting, dropped) = (keeper.waiting(), keeper.dropped());
            let round = Round { began, backlog, waiting, dropped, trouble };
            self.progress.update(|progress| *progress = Some(round));
            if let Some((from, to)) = reader {
                let read = keeper.read(&mut ring, from, RECORDS_PER_ANSWER);
                // The reader may have given up.
                let _ = to.send(read.map_err(Error::Audit));
            }
            if summarised.elapsed() >= KEPT_SUMMARIES {
                self.note(sys::XOAR_AUDIT_restarts);
                summarised = Instant::now();
            }
        }
    }

    fn note(&self, kind: u32) {
        if let Err(errno) = self.vm.xen().audit_note(kind, "") {
            log!("audit: Xen did not add a record: {errno}");
        }
    }

    pub fn status(&self) -> Option<AuditStatus> {
        let (round, spool) = (self.progress.lock().clone(), self.spool.state());
        let (backlog, dropped, trouble) =
            round.map_or((0, 0, None), |it| (it.waiting as u64, it.dropped, it.trouble));
        let (capacity, no_spool) = match spool {
            spool::State::Open(capacity) => (capacity, None),
            spool::State::Failed(why) => (0, Some(why)),
            _ => (0, None),
        };
        let database = self.vm.settings().audit.as_ref().map(|it| it.address.to_string());
        let trouble = trouble.or(no_spool);
        self.vm.has_host_controls().then_some(AuditStatus {
            database,
            backlog,
            capacity,
            dropped,
            trouble,
        })
    }

    pub fn records(&self, from: u64) -> Result<AuditRecords> {
        self.vm.require_host_controls("read the audit log")?;
        if let Some(AuditTarget { address, .. }) = &self.vm.settings().audit {
            return Err(Error::AuditIsShipped(*address));
        }
        let late = || Error::SpoolSilent;
        // An answer without the spool's records would look whole.
        self.spool.await_outcome(SPOOL_PATIENCE).ok_or_else(late)?;
        let (to, answer) = mpsc::channel();
        self.inbox.send(Message::Read(from, to)).map_err(|_| late())?;
        let (records, next) = answer.recv_timeout(SPOOL_PATIENCE).map_err(|_| late())??;
        let records = records.iter().map(|record| record.row(self.vm.host_name())).collect();
        Ok(AuditRecords { records, next })
    }

    /// Fails if the database is away and the spool could not take the rest of this boot's records.
    pub fn require_room_to_close(&self, domains: usize) -> Result<()> {
        let Some(target) = &self.vm.settings().audit else { return Ok(()) };
        let (capacity, spool) = match self.spool.state() {
            spool::State::Open(capacity) => (capacity as usize, "the spool is full".into()),
            spool::State::Failed(why) => (0, why),
            spool::State::Sought | spool::State::SoughtAgain => return Ok(()),
        };
        let waiting = self.progress.lock().as_ref().map_or(0, |round| round.waiting);
        if waiting == 0 || waiting + CLOSING_RECORDS * domains <= capacity {
            return Ok(());
        }
        Err(Error::AuditWouldBeLost { database: target.address, spool })
    }

    /// Writes the boot's closing record, and waits a while until that is safe.
    pub fn close(&self) {
        self.seek_spool();
        self.note(sys::XOAR_AUDIT_restarts);
        self.note(sys::XOAR_AUDIT_shutdown);
        let closed = Instant::now();
        let reaches = |goal: Backlog, limit: Duration| {
            let look = |round: &Option<Round>| {
                round.as_ref().filter(|it| it.began > closed && it.backlog <= goal).map(drop)
            };
            self.progress.wait_for(Instant::now() + limit, look).is_some()
        };
        if self.vm.settings().audit.is_some() && reaches(Backlog::None, DATABASE_PATIENCE) {
            return;
        }
        let has_spool =
            matches!(self.spool.await_outcome(SPOOL_PATIENCE), Some(spool::State::Open(_)));
        let left = SPOOL_PATIENCE.saturating_sub(closed.elapsed());
        match has_spool && reaches(Backlog::Spooled, left) {
            true => log!("audit: the last records are in the spool"),
            false => log!("audit: the last records reached neither a database nor the spool"),
        }
    }
}
