//! Runs the audit log's shipper in the host's Toolstack, or its keeper if the host has no database.
//! Nothing but a power-off waits for either.
//!
//! It trusts Xen and its settings, and the database for the time. `audit-db` says how far it trusts
//! the disk and the database with records.

mod spool;

use std::convert::Infallible;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use audit_db::Record;
use audit_db::keeper::Keeper;
use audit_db::shipper::{Backlog, Ring, Shipper};
use audit_db::spool::Spool;
use linux_agent::log;
use vm_settings::AuditTarget;
use xen_abi::{Class, Errno, sys};
use xoar_api::{AuditQuery, AuditRecords, AuditStatus, Clock};

use crate::error::{Result, refusal};
use crate::sync::Monitor;
use crate::{Toolstack, spawn_vital};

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

/// What the latest finished round left.
static PROGRESS: Monitor<Option<Round>> = Monitor::new(None);
static INBOX: OnceLock<Sender<Message>> = OnceLock::new();

#[derive(Clone)]
struct Round {
    began: Instant,
    backlog: Backlog,
    waiting: usize,
    dropped: u64,
    trouble: Option<String>,
}

/// For the thread that moves the records.
enum Message {
    Spool(Spool),
    /// Asks the keeper for its records from a place on.
    Read(u64, Sender<Result<(Vec<Record>, Option<u64>)>>),
}

struct XenRing<'a> {
    toolstack: &'a Toolstack,
    boot: [u8; 16],
    buffer: Vec<xen_abi::Record>,
}

impl Ring for XenRing<'_> {
    fn read(&mut self, acknowledged: u64) -> std::result::Result<Vec<Record>, Errno> {
        let records = self.toolstack.xen.audit_read(acknowledged, &mut self.buffer)?;
        Ok(records.iter().map(|record| Record::from_xen(self.boot, record)).collect())
    }
}

/// Logs a trouble when it starts, changes or ends.
#[derive(Default)]
struct Trouble(Option<String>);

impl Trouble {
    fn set(&mut self, now: Option<impl ToString>, over: &str) {
        let now = now.map(|trouble| trouble.to_string());
        if now != self.0 {
            log!("audit: {}", now.as_deref().unwrap_or(over));
            self.0 = now;
        }
    }
}

impl Toolstack {
    pub fn start_audit(&'static self) -> Result<()> {
        if !self.host_controls {
            return Ok(());
        }
        let buffer = vec![xen_abi::Record::default(); sys::XOAR_AUDIT_BATCH as usize];
        let ring = XenRing { toolstack: self, boot: self.xen.host()?.boot_id, buffer };
        let (sender, inbox) = mpsc::channel();
        let sender = INBOX.get_or_init(|| sender);
        std::thread::Builder::new().spawn(|| self.provide_spool(sender))?;
        spawn_vital(move || match &self.settings.service.audit {
            Some(target) => self.ship(target, ring, &inbox),
            None => self.keep(ring, &inbox),
        })
    }

    fn ship(
        &self,
        target: &AuditTarget,
        mut ring: XenRing,
        inbox: &Receiver<Message>,
    ) -> Result<Infallible> {
        let mut shipper = Shipper::new(&self.settings.host, target.clone().into(), DATABASE_RETRY);
        let [mut outage, mut fault, mut clock] = [(); 3].map(|()| Trouble::default());
        let (mut summarised, mut was_away, mut compared) = (Instant::now(), false, None);
        if self.restarts == 0 {
            spool::await_outcome(HEAD_START);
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
            PROGRESS.update(|progress| *progress = Some(round));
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
        let apart = self.xen.host()?.wallclock_ns.abs_diff(database.wallclock_ns);
        if Duration::from_nanos(apart) > CLOCK_SLACK {
            let about = format!("cannot follow the database's clock to {database}");
            self.set_clock(database).map_err(|error| error.about(about))?;
            log!("audit: the clock is set to the database's, {database}");
        }
        Ok(())
    }

    fn keep(&self, mut ring: XenRing, inbox: &Receiver<Message>) -> Result<Infallible> {
        let blkback = self.backends(Class::BlkBack, None).ok().map(|all| all[0].domid);
        let (mut keeper, mut fault) = (Keeper::default(), Trouble::default());
        let mut summarised = Instant::now();
        loop {
            let mut reader = None;
            match inbox.recv_timeout(POLL) {
                Ok(Message::Spool(spool)) => keeper.use_spool(spool),
                Ok(Message::Read(from, to)) => reader = Some((from, to)),
                Err(_) => {}
            }
            let began = Instant::now();
            let blkback = blkback.and_then(|domid| self.xen.info(domid).ok());
            let kept =
                keeper.keep(&mut ring, blkback.is_some_and(|vm| vm.is(sys::XOAR_STATE_held)));
            fault.set(kept.as_ref().err(), "the ring and the spool work again");
            let (backlog, trouble) = (kept.unwrap_or(Backlog::InRing), fault.0.clone());
            let (waiting, dropped) = (keeper.waiting(), keeper.dropped());
            let round = Round { began, backlog, waiting, dropped, trouble };
            PROGRESS.update(|progress| *progress = Some(round));
            if let Some((from, to)) = reader {
                let read = keeper.read(&mut ring, from, RECORDS_PER_ANSWER);
                // The reader may have given up.
                let _ = to.send(read.map_err(|error| refusal!(Internal, "{error}")));
            }
            if summarised.elapsed() >= KEPT_SUMMARIES {
                self.note(sys::XOAR_AUDIT_restarts);
                summarised = Instant::now();
            }
        }
    }

    fn note(&self, kind: u32) {
        if let Err(errno) = self.xen.audit_note(kind) {
            log!("audit: Xen did not add a record: {errno}");
        }
    }

    pub fn audit_status(&self) -> Option<AuditStatus> {
        let (round, spool) = (PROGRESS.lock().clone(), spool::STATE.lock().clone());
        let (backlog, dropped, trouble) =
            round.map_or((0, 0, None), |it| (it.waiting as u64, it.dropped, it.trouble));
        let (capacity, no_spool) = match spool {
            spool::State::Open(capacity) => (capacity, None),
            spool::State::Failed(why) => (0, Some(why)),
            _ => (0, None),
        };
        let database = self.settings.service.audit.as_ref().map(|it| it.address.to_string());
        let trouble = trouble.or(no_spool);
        self.host_controls.then_some(AuditStatus { database, backlog, capacity, dropped, trouble })
    }

    pub fn audit_records(&self, AuditQuery { from }: AuditQuery) -> Result<AuditRecords> {
        self.require_host_controls("read the audit log")?;
        if let Some(AuditTarget { address, .. }) = &self.settings.service.audit {
            return Err(refusal!(Conflict, "this host sends its records to {address}; ask there"));
        }
        let late = || refusal!(Timeout, "the audit spool's BlkBack does not answer; is it held?");
        // An answer without the spool's records would look whole.
        spool::await_outcome(SPOOL_PATIENCE).ok_or_else(late)?;
        let (to, answer) = mpsc::channel();
        INBOX.get().and_then(|inbox| inbox.send(Message::Read(from, to)).ok()).ok_or_else(late)?;
        let (records, next) = answer.recv_timeout(SPOOL_PATIENCE).map_err(|_| late())??;
        let records = records.iter().map(|record| record.row(&self.settings.host)).collect();
        Ok(AuditRecords { records, next })
    }

    /// Fails if the database is away and the spool could not take the rest of this boot's records.
    pub fn require_room_to_close_audit(&self) -> Result<()> {
        let Some(target) = &self.settings.service.audit else { return Ok(()) };
        let (capacity, spool) = match spool::STATE.lock().clone() {
            spool::State::Open(capacity) => (capacity as usize, "the spool is full".into()),
            spool::State::Failed(why) => (0, why),
            spool::State::Sought | spool::State::SoughtAgain => return Ok(()),
        };
        let waiting = PROGRESS.lock().as_ref().map_or(0, |round| round.waiting);
        if waiting == 0 || waiting + CLOSING_RECORDS * self.domains()?.len() <= capacity {
            return Ok(());
        }
        Err(refusal!(
            Conflict,
            "audit records would be lost, because they have not reached the database at {} and \
             {spool}; bring the database back, or add --force",
            target.address
        ))
    }

    /// Writes the boot's closing record, and waits a while until that is safe.
    pub fn close_audit(&self) {
        self.seek_spool();
        self.note(sys::XOAR_AUDIT_restarts);
        self.note(sys::XOAR_AUDIT_shutdown);
        let closed = Instant::now();
        let reaches = |goal: Backlog, limit: Duration| {
            let look = |round: &Option<Round>| {
                round.as_ref().filter(|it| it.began > closed && it.backlog <= goal).map(drop)
            };
            PROGRESS.wait_for(Instant::now() + limit, look).is_some()
        };
        if self.settings.service.audit.is_some() && reaches(Backlog::None, DATABASE_PATIENCE) {
            return;
        }
        let has_spool = matches!(spool::await_outcome(SPOOL_PATIENCE), Some(spool::State::Open(_)));
        let left = SPOOL_PATIENCE.saturating_sub(closed.elapsed());
        match has_spool && reaches(Backlog::Spooled, left) {
            true => log!("audit: the last records are in the spool"),
            false => log!("audit: the last records reached neither a database nor the spool"),
        }
    }
}
