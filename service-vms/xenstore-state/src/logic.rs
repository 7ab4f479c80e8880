//! State's end of the mailbox, and the rollback between any two requests.
//! Trusts Xen's word on rollbacks, and nothing that Logic writes or signals.

use crate::error::{Error, failed};
use alloc::{vec, vec::Vec};
use core::{cell::Cell, mem::replace, time::Duration};
use nanos::abi::{Cause, Class, sys};
use nanos::{DomId, Errno, Shared, Tainted, XEN, event::Port, grant, time};
use xenstore_mailbox::{self as mailbox, Job};

/// How long State waits for Logic before it asks Xen what has become of it.
const PATIENCE: Duration = Duration::from_millis(50);
/// If State itself wakes this late, the whole host has stood still.
const STALL: Duration = Duration::from_secs(1);

pub struct Logic {
    domain: DomId,
    pages: Shared<'static>,
    port: Port,
    /// Xen's restart count, as long as nobody else causes a rollback.
    restarts: Cell<u64>,
}

impl Logic {
    /// Offers the mailbox, and waits until Logic has taken its snapshot.
    pub fn start() -> Result<Self, Error> {
        let logic = XEN.domains().flatten().find(|it| it.class() == Class::XenstoreLogic);
        let domain = logic.ok_or(Error::NoLogic)?.domid;
        let pages = Shared::allocate(mailbox::PAGES).map_err(failed("allocate the mailbox"))?;
        let port = Port::offer(domain).map_err(failed("open a port for Logic"))?;
        pages.store(mailbox::PORT, port.number());
        grant::give(pages, domain, mailbox::FIRST_REFERENCE)
            .map_err(failed("grant the mailbox"))?;
        while !XEN.info(domain).map_err(failed("see Logic"))?.is(sys::XOAR_STATE_snapshot) {
            time::sleep(PATIENCE / 5);
        }
        pages.zero();
        Ok(Self { domain, pages, port, restarts: Cell::new(0) })
    }

    /// Logic's step for a job. `None` if it crashed, or hung until its watchdog fired.
    pub fn ask(&self, job: &Job) -> Option<Tainted<Vec<u8>>> {
        let body = mailbox::encode(job);
        let mut excused = false;
        loop {
            self.pages.write(mailbox::BODY, &body);
            self.pages.store(mailbox::LENGTH, body.len() as u32);
            self.pages.store(mailbox::CONTENT, mailbox::JOB);
            let mut stalled = false;
            match self.wait(&mut stalled) {
                Ok(()) => break,
                // The administrator restarted it, which is not the request's fault.
                Err(Cause::Request) => self.roll_back().ok()?,
                // Nor is a stall. Once only, so that no request can hold the others up for good.
                Err(Cause::Watchdog) if stalled && !replace(&mut excused, true) => {
                    self.roll_back().ok()?;
                }
                Err(_) => return None,
            }
        }
        let length = self.pages.load(mailbox::LENGTH).at_most(mailbox::BODY_MAX as u32)?;
        let mut step = vec![0; length as usize];
        let _ = self.pages.read(mailbox::BODY, &mut step);
        Some(Tainted::new(step))
    }

    /// Notifies Logic and waits for its step, or for a rollback that State did not ask for.
    fn wait(&self, stalled: &mut bool) -> Result<(), Cause> {
        let mut deadline = time::now() + PATIENCE;
        self.port.notify_and_wait(Some(deadline));
        while self.pages.load(mailbox::CONTENT).check(|it| *it == mailbox::STEP).is_none() {
            if time::now() < deadline {
                self.port.wait(Some(deadline));
                continue;
            }
            let info = XEN.info(self.domain).map_err(|_| Cause::None)?;
            let now = time::now();
            *stalled |= now > deadline + STALL;
            if self.restarts.replace(info.restarts.count) != info.restarts.count {
                return Err(info.last_cause());
            }
            deadline = now + PATIENCE;
        }
        Ok(())
    }

    /// Returns once Xen has rolled Logic back and nothing that it wrote is left.
    pub fn roll_back(&self) -> Result<(), Error> {
        loop {
            match XEN.rollback(self.domain) {
                // It is held. No request is served until it is released.
                Err(Errno::EBUSY) => time::sleep(PATIENCE),
                done => break done.map_err(failed("roll Logic back"))?,
            }
        }
        self.restarts.set(self.restarts.get() + 1);
        self.pages.zero();
        self.port.take();
        Ok(())
    }
}
