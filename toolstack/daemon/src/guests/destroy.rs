//! Ends guests on request, and waits until their domains are gone.

use std::time::{Duration, Instant};

use linux_agent::log;
use xen_abi::{Class, Errno, Info};
use xoar_api::{ExitReason, GuestAction};

use super::ending::{exit_reason, shutdown_reason};
use super::ledger::{Domain, Phase};
use crate::error::{Result, refusal};
use crate::{PATIENCE, Toolstack};

impl Toolstack {
    /// Returns once the domains are gone, which is when every service has let go of their pages.
    /// A guest and its QemuVM hold on to each other, so neither goes alone.
    pub(super) fn destroy_domains(&self, domains: &[Domain]) -> Result<()> {
        let exists = |domain: &&Domain| match self.xen.info(domain.domid) {
            Ok(info) => info.serial == domain.serial,
            Err(errno) => errno != Errno::ESRCH,
        };
        for domain in domains.iter().filter(exists) {
            self.screens.lock().remove(&domain.serial);
            match self.xen.destroy(domain.domid) {
                Ok(()) | Err(Errno::ESRCH) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        let deadline = Instant::now() + PATIENCE;
        while let Some(Domain { domid, .. }) = domains.iter().find(exists) {
            if Instant::now() >= deadline {
                return Err(refusal!(
                    Timeout,
                    "domain {domid} has stopped, but a service VM still maps its memory; \
                     see whether one is held in `xoar list --services`"
                ));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// Also takes a QemuVM, whose guest then counts as crashed.
    pub fn destroy_guest(&self, guest: &str) -> Result<()> {
        let named = |info: &&Info| info.class() == Class::Qemu && crate::is_called(info, guest);
        if let Some(qemu) = self.roster()?.iter().find(named) {
            return Ok(self.xen.destroy(qemu.domid)?);
        }
        let (_claim, mut record) = self.claim_guest(guest)?;
        let shutdown = self.domain_of(&record)?.as_ref().and_then(shutdown_reason);
        let reason = shutdown.map_or(ExitReason::Destroyed, exit_reason);
        record.phase = Phase::Ending { reason, restart: false };
        self.save(&record)?;
        self.end(record, reason, false)
    }

    /// Asks every guest to shut down, and destroys those that have not after `grace`.
    pub fn stop_guests(&self, grace: Duration) {
        let names = || {
            let ledger = self.ledger.lock();
            Vec::from_iter(ledger.records.values().map(|record| record.config.name.clone()))
        };
        for name in names() {
            // One that has shut down already needs no asking.
            let _ = self.act_on_guest(&name, GuestAction::Unpause);
            let _ = self.act_on_guest(&name, GuestAction::Shutdown);
        }
        self.ledger.wait_for(Instant::now() + grace, |ledger| {
            let stays = |phase| matches!(phase, Phase::Preserved | Phase::BackingOff { .. });
            ledger.records.values().all(|record| stays(record.phase)).then_some(())
        });
        for name in names() {
            log!("destroying {name}, which has not shut down");
            if let Err(error) = self.destroy_guest(&name) {
                log!("{name}: {error}");
            }
        }
    }
}
