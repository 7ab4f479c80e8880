//! The clock of an update's first boot. Xen has a later one of its own, which resets the machine
//! whatever has become of this Toolstack.

use std::sync::Arc;
use std::time::{Duration, Instant};

use xen_abi::sys;
use xoar_guests::store::read_foreign;
use xoar_guests::sync::Monitor;

use crate::error::Result;
use crate::vm::Vm;

/// This node holds 1 once the trial has been passed, so that a restarted Toolstack knows that
/// without the disk.
const CONFIRMED: &str = "status/image-confirmed";

pub struct Trial {
    vm: Arc<Vm>,
    /// When it runs out, unless there is none or it has been passed.
    end: Monitor<Option<Instant>>,
}

impl Trial {
    /// A trial's `length` counts from Xen's start.
    pub fn new(vm: &Arc<Vm>, length: Option<Duration>) -> Result<Self> {
        let mut end = None;
        if let Some(length) = length
            && read_foreign::<u8>(&mut vm.store().connect()?, CONFIRMED)?.is_none()
        {
            let uptime = Duration::from_nanos(vm.xen().host()?.uptime_ns);
            end = Some(Instant::now() + length.saturating_sub(uptime));
        }
        Ok(Self { vm: vm.clone(), end: Monitor::new(end) })
    }

    pub fn left(&self) -> Option<Duration> {
        self.end.lock().map(|end| end.saturating_duration_since(Instant::now()))
    }

    /// Stops both clocks. The disk must already say that the image is good.
    pub fn pass(&self) -> Result<()> {
        if self.left().is_some() {
            self.vm.xen().audit_note(sys::XOAR_AUDIT_confirm, "")?;
            self.vm.store().connect()?.write(CONFIRMED, "1")?;
            self.end.update(|end| *end = None);
        }
        Ok(())
    }

    /// Waits until the trial has been passed or has run out, and says whether it has run out.
    pub fn runs_out(&self) -> bool {
        let Some(end) = *self.end.lock() else { return false };
        self.end.wait_for(end, |end| end.is_none().then_some(())).is_none()
    }
}
