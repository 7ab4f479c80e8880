//! Service VMs that are rolled back many times. `xoar service restart` starts a batch.

use nanos::abi::Cause;
use nanos::event::Port;
use nanos::grant::Mapping;
use nanos::{DOMID_SELF, DomId, Errno, PAGE_SIZE, Shared, XEN, log, memory};

use crate::peer::SPARE;

const CHURN_BATCH: u32 = 1000;
const COST_PAGES: [usize; 4] = [0, 16, 64, 256];
/// For each number of pages: runs that let the retained copies settle, and runs that count.
const COST_WARM_UP: u32 = 10;
const COST_RUNS: u32 = 40;

/// In the recovery box.
const FIRST_RUN: usize = 0;
const SUM: usize = 4;
const PAGES: usize = 8;
const TOLD: usize = 12;

/// Takes the snapshot, and returns in each of a batch's `runs` with its number.
fn batch(recovery: Shared, runs: u32) -> Result<u32, Errno> {
    let count = nanos::vm_snapshot()?;
    if XEN.info(DOMID_SELF)?.last_cause() == Cause::Request {
        recovery.store(FIRST_RUN, count);
    }
    let first = recovery.load(FIRST_RUN).token();
    if first == 0 || count - first >= runs {
        log!("resting: restarts={count}");
        crate::machine::rest();
    }
    Ok(count - first)
}

fn dirty(pages: &mut [u8]) {
    pages.chunks_mut(PAGE_SIZE).for_each(|page| page[PAGE_SIZE / 2] = 1);
    core::hint::black_box(pages);
}

/// Leaves a port, a mapping and ever different dirty pages for each rollback to clean up.
pub fn churn(partner: DomId) -> Result<(), Errno> {
    let (recovery, scratch) = (nanos::recoverybox_balloc(PAGE_SIZE)?, memory::allocate(128)?);
    let run = batch(recovery, CHURN_BATCH)? as usize;
    dirty(&mut scratch[run % 32 * 4 * PAGE_SIZE..][..4 * PAGE_SIZE]);
    let _held = (Port::offer(partner)?, Mapping::new(partner, [SPARE])?);
    nanos::rollback()
}

/// Logs the mean time for which Xen stops this VM, against the pages that it dirties.
pub fn measure() -> Result<(), Errno> {
    let (recovery, scratch) = (nanos::recoverybox_balloc(PAGE_SIZE)?, memory::allocate(256)?);
    let each = COST_WARM_UP + COST_RUNS;
    let run = batch(recovery, each * COST_PAGES.len() as u32)?;
    let (pages, step) = (COST_PAGES[(run / each) as usize], run % each);
    let last = XEN.info(DOMID_SELF)?.restarts;
    for (offset, value) in [(SUM, (last.last_ns / 1000) as u32), (PAGES, last.last_pages)] {
        let so_far = if step > COST_WARM_UP { recovery.load(offset).token() } else { 0 };
        recovery.store(offset, so_far + value);
    }
    if step == each - 1 {
        let [time, restored] = [SUM, PAGES].map(|offset| recovery.load(offset).token() / COST_RUNS);
        log!("cost {pages}: microseconds={time} restored={restored}");
    }
    dirty(&mut scratch[..pages * PAGE_SIZE]);
    nanos::rollback()
}

/// Says when six runs are due to end, and never lets go of the CPU in three. Then it rests.
/// It counts them itself, because on a busy host a run can end before it has had the CPU.
pub fn spin() -> Result<(), Errno> {
    let recovery = nanos::recoverybox_balloc(PAGE_SIZE)?;
    let run = nanos::vm_snapshot()?;
    let told = recovery.load(TOLD).token();
    if told < 6 {
        let (own, now) = (XEN.info(DOMID_SELF)?, XEN.host()?.uptime_ns);
        log!("run {run}: cause={} now={now} due={}", own.last_cause(), own.restarts.due_ns);
        if told == 5 {
            log!("finished: runs={run}");
        }
        recovery.store(TOLD, told + 1);
    }
    if told < 3 {
        crate::machine::spin_with_interrupts_off();
    }
    crate::machine::rest()
}
