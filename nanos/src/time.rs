//! Xen's clock, which keeps moving forward across rollbacks.

use core::sync::atomic::{Ordering, fence};
use core::time::Duration;

use xen_abi::sys;

use crate::event;
use crate::memory::SHARED_INFO;

/// The time since the host booted.
pub fn now() -> Duration {
    let shared = SHARED_INFO as *const sys::shared_info;
    loop {
        // SAFETY: the page is mapped at boot. Xen makes the version odd while it writes the rest.
        let (clock, tsc) = unsafe {
            let time = &raw const (*shared).vcpu_info[0].time;
            let version = || (&raw const (*time).version).read_volatile();
            let before = version();
            let clock = time.read_volatile();
            fence(Ordering::SeqCst);
            let tsc = core::arch::x86_64::_rdtsc();
            if before & 1 == 1 || before != version() {
                continue;
            }
            (clock, tsc)
        };
        // The stamp wraps below zero when Xen took it before the domain existed.
        let ticks = (tsc.wrapping_sub(clock.tsc_timestamp) as i64).max(0) as u128;
        let elapsed = (ticks * u128::from(clock.tsc_to_system_mul)) >> (32 - clock.tsc_shift);
        return Duration::from_nanos(clock.system_time + elapsed as u64);
    }
}

/// Waits for `duration`, whatever events arrive.
pub fn sleep(duration: Duration) {
    let deadline = now() + duration;
    while now() < deadline {
        event::clear_upcall();
        event::poll(None, &[], Some(deadline));
    }
}
