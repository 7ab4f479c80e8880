//! Runs the audit log's shipper in the host's Toolstack. Nothing but a power-off waits for it.
//!
//! It trusts Xen and its settings. `audit-db` says how far it trusts the disk and the database.

use std::convert::Infallible;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use audit_db::Record;
use audit_db::shipper::{Backlog, Ring, Shipper};
use audit_db::spool::Spool;
use linux_agent::log;
use vm_settings::AuditTarget;
use xen_abi::{Class, Errno, sys};

use crate::error::Result;
use crate::sync::Monitor;
use crate::{Toolstack, spawn_vital};

/// A volume of this name that exists already keeps its size.
const SPOOL_VOLUME: &str = "audit-spool";
const SPOOL_BYTES: u64 = 16 << 20;
/// How long a record may lie in Xen's ring, where a power failure would lose it.
const POLL: Duration = Duration::from_millis(500);
const DATABASE_RETRY: Duration = Duration::from_secs(3);
const SPOOL_RETRY: Duration = Duration::from_secs(15);
const RESTART_SUMMARIES: Duration = Duration::from_secs(60);
/// How long a power-off waits for the database, and then for the spool.
const DATABASE_PATIENCE: Duration = Duration::from_secs(15);
const SPOOL_PATIENCE: Duration = Duration::from_secs(60);

/// When the shipper's latest finished round began, and what it left.
static PROGRESS: Monitor<Option<(Instant, Backlog)>> = Monitor::new(None);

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
        let Some(target) = &self.settings.service.audit else {
            return spawn_vital(|| discard(ring));
        };
        let (sender, spools) = mpsc::channel();
        if self.backends(Class::BlkBack, None).is_ok() {
            std::thread::Builder::new()
                .spawn(move || sender.send(self.open_spool(target)).is_ok())?;
        }
        spawn_vital(move || self.ship(target, ring, &spools))
    }

    /// Tries until it works: the disk may be blank, full or held at first.
    fn open_spool(&self, target: &AuditTarget) -> Spool {
        let open = || -> anyhow::Result<Spool> {
            let disk = self.own_volume(SPOOL_VOLUME, SPOOL_BYTES)?;
            let spool = Spool::open(disk.file.try_clone()?, target.tls.key.as_bytes())?;
            // It stays attached for the rest of this life.
            std::mem::forget(disk);
            Ok(spool)
        };
        let mut trouble = Trouble::default();
        loop {
            match open() {
                Ok(spool) => {
                    if spool.discarded {
                        log!("audit: the spool was damaged or had another key; it starts afresh");
                    }
                    log!("audit: the spool is open, and holds {} records", spool.len());
                    return spool;
                }
                Err(error) => trouble.set(Some(format!("no spool in {SPOOL_VOLUME}: {error}")), ""),
            }
            std::thread::sleep(SPOOL_RETRY);
        }
    }

    fn ship(
        &self,
        target: &AuditTarget,
        mut ring: XenRing,
        spools: &mpsc::Receiver<Spool>,
    ) -> Result<Infallible> {
        let mut shipper = Shipper::new(&self.settings.host, target.clone().into(), DATABASE_RETRY);
        let (mut outage, mut fault) = (Trouble::default(), Trouble::default());
        let (mut summarised, mut was_away) = (Instant::now(), false);
        loop {
            spools.try_iter().for_each(|spool| shipper.use_spool(spool));
            let began = Instant::now();
            let shipped = shipper.ship(&mut ring);
            fault.set(shipped.as_ref().err(), "the ring and the spool work again");
            // A server that stays away fails in ever new ways, which would flood the log.
            let away = matches!(shipper.outage(), Some(audit_db::Error::Connect(..)));
            if !(std::mem::replace(&mut was_away, away) && away) {
                outage.set(shipper.outage(), "the database takes records again");
            }
            let backlog = shipped.unwrap_or(Backlog::InRing);
            PROGRESS.update(|progress| *progress = Some((began, backlog)));
            // Xen keeps counting during an outage, so summaries need not use up the spool.
            if backlog == Backlog::None && summarised.elapsed() >= RESTART_SUMMARIES {
                self.note(sys::XOAR_AUDIT_restarts);
                summarised = Instant::now();
            }
            std::thread::sleep(POLL);
        }
    }

    fn note(&self, kind: u32) {
        if let Err(errno) = self.xen.audit_note(kind) {
            log!("audit: Xen did not add a record: {errno}");
        }
    }

    /// Writes the boot's closing record, and waits a while until that is safe.
    pub fn close_audit(&self) {
        if self.settings.service.audit.is_none() {
            return;
        }
        self.note(sys::XOAR_AUDIT_restarts);
        self.note(sys::XOAR_AUDIT_shutdown);
        let closed = Instant::now();
        let reaches = |goal: Backlog, limit: Duration| {
            let look = |progress: &Option<_>| {
                progress.filter(|&(began, left)| began > closed && left <= goal)
            };
            PROGRESS.wait_for(closed + limit, look).is_some()
        };
        if !reaches(Backlog::None, DATABASE_PATIENCE) {
            match reaches(Backlog::Spooled, SPOOL_PATIENCE) {
                true => log!("audit: the last records are in the spool, for the next boot to send"),
                false => log!("audit: the last records reached neither the database nor the spool"),
            }
        }
    }
}

/// With no database, the ring is emptied so that it never stops a create.
fn discard(mut ring: XenRing) -> Result<Infallible> {
    let mut acknowledged = 0;
    loop {
        match ring.read(acknowledged).unwrap_or_default().last() {
            Some(last) => acknowledged = last.sequence,
            None => std::thread::sleep(2 * POLL),
        }
    }
}
