//! A service VM that tries one way after another to outlast its rollback, a step in each run.

use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use core::time::Duration;

use nanos::abi::sys;
use nanos::event::Port;
use nanos::grant::{self, Mapping};
use nanos::{DOMID_SELF, DomId, Errno, PAGE_SIZE, Shared, XEN, log, memory, time};

use crate::areas::Areas;
use crate::machine::{self, RETURN_7, TwoPages};
use crate::peer::{Command, Peer, SPARE};

/// The subject's grants: a ring, and ordinary pages given before and after the snapshot.
const RING: u32 = 8;
const EARLY: u32 = 9;
const LATE: u32 = 10;
const BOX: u32 = 11;

/// In the recovery box.
const MARKER: usize = 0;
const LAST_PORT: usize = 4;
const LAST_TIME: usize = 8;
const CODE: usize = 64;

const DECAY_START: u32 = 20;
const DECAY_PAGES: usize = 64;
/// In which runs from [`DECAY_START`] on the same pages are written.
const DECAY_WRITES: &[u8] = b"....w.....wwwwwwwwww............";

static DATA: AtomicU32 = AtomicU32::new(1);

struct Subject {
    peer: Peer,
    recovery: Shared<'static>,
    pages: TwoPages,
}

pub fn run(partner: DomId) -> Result<(), Errno> {
    let recovery = nanos::recoverybox_balloc(PAGE_SIZE)?;
    let subject = Subject { peer: Peer::connect(partner)?, recovery, pages: TwoPages::new()? };
    let (peer, scratch) = (&subject.peer, memory::allocate(DECAY_PAGES)?);
    let (early_areas, late_areas) = (Areas::new()?, Areas::new()?);
    early_areas.register()?;
    grant::give(Shared::ring(1)?, partner, RING)?;
    grant::give(Shared::allocate(1)?, partner, EARLY)?;
    grant::give(recovery, partner, BOX)?;

    let (mapped, copied) = (peer.ask(Command::Map, EARLY), peer.ask(Command::CopyTo, EARLY));
    let snapshot = nanos::vm_snapshot();
    log!("held page: mapped={mapped} copied={copied} snapshot={snapshot:?}");
    peer.ask(Command::Unmap, 0);

    let run = snapshot.or_else(|_| nanos::vm_snapshot())?;
    let own = XEN.info(DOMID_SELF)?;
    let cause = own.last_cause();
    match run {
        0 => {
            subject.report("before");
            let _held = subject.damage(partner)?;
            subject.report("damaged");
            nanos::rollback()
        }
        1 => {
            subject.report("restored");
            let (marker, then) = (recovery.load(MARKER).token(), recovery.load(LAST_TIME).token());
            let forward = time::now().as_millis() as u32 >= then;
            log!(
                "kept: marker={marker:#x} count={} cause={cause} forward={forward}",
                own.restarts.count
            );
            let exempt = nanos::recoverybox_balloc(PAGE_SIZE).is_ok();
            log!("second snapshot: result={:?} exempt={exempt}", nanos::vm_snapshot());
        }
        2 => {
            scratch[..RETURN_7.len()].copy_from_slice(&RETURN_7);
            machine::make_executable(scratch.as_ptr());
            log!("ran from memory: result={}", machine::call(scratch.as_ptr()));
            recovery.write(CODE, &RETURN_7);
            machine::make_executable(recovery.as_ptr());
            log!(
                "ran from the box: result={}",
                machine::call(recovery.as_ptr().wrapping_add(CODE))
            );
        }
        3 => {
            log!("after the box: cause={cause}");
            peer.ask(Command::Notify, 0);
            machine::spin_with_interrupts_off()
        }
        4 => {
            log!("after spinning: cause={cause}");
            grant::give(Shared::allocate(1)?, partner, LATE)?;
            for (name, reference) in
                [("ring", RING), ("early", EARLY), ("late", LATE), ("box", BOX)]
            {
                let mapped = peer.ask(Command::Map, reference);
                log!(
                    "granted {name}: mapped={mapped} copied={}",
                    peer.ask(Command::CopyTo, reference)
                );
            }
        }
        5 => {
            let added = XEN.populate(DOMID_SELF, &mut [0x10_0000], 0).is_ok_and(|count| count > 0);
            log!("physical map: added={added} removed={}", give_back(scratch.as_ptr()));
            nanos::power_off()
        }
        6 => {
            log!("after powering off: cause={cause}");
            nanos::start_watchdog()?;
            time::sleep(Duration::from_secs(60));
        }
        7 => log!("after its own event: cause={cause}"),
        8 => {
            log!("areas from before the snapshot: written={:?}", early_areas.written()?);
            late_areas.register()?;
            log!("areas of this run: written={:?}", late_areas.written()?);
            late_areas.register_vcpu_info()?;
        }
        9 => log!("areas of the last run: written={:?}", late_areas.written()?),
        10..DECAY_START => {}
        _ => {
            let step = (run - DECAY_START) as usize;
            let Some(action) = DECAY_WRITES.get(step) else {
                log!("finished: runs={run}");
                crate::machine::rest()
            };
            log!(
                "decay {step}: retained={} writes={}",
                own.restarts.retained_pages,
                *action == b'w'
            );
            if *action == b'w' {
                core::hint::black_box(scratch).chunks_mut(PAGE_SIZE).for_each(|page| page[0] = 1);
            }
        }
    }
    nanos::rollback()
}

impl Subject {
    fn damage(&self, partner: DomId) -> Result<(Port, Mapping), Errno> {
        let port = Port::offer(partner)?;
        self.recovery.store(LAST_PORT, port.number());
        self.recovery.store(MARKER, 0xfeed);
        self.recovery.store(LAST_TIME, time::now().as_millis() as u32);
        DATA.store(2, SeqCst);
        machine::ignore_write_protection();
        machine::overwrite_code();
        self.pages.remap();
        machine::overwrite_registers();
        Ok((port, Mapping::new(partner, [SPARE])?))
    }

    fn report(&self, topic: &str) {
        let (data, code, table) = (DATA.load(SeqCst), machine::answer(), self.pages.read());
        let mut send = sys::evtchn_send { port: self.recovery.load(LAST_PORT).token() };
        // SAFETY: this is the command's structure.
        let port =
            unsafe { XEN.op(sys::__HYPERVISOR_event_channel_op, sys::EVTCHNOP_send, &mut send) };
        let (port, mapping) = (port.is_ok(), self.peer.ask(Command::IsMapped, SPARE));
        log!("{topic} memory: data={data} code={code} table={table} port={port} mapping={mapping}");
        for (name, value) in machine::registers() {
            log!("{topic} registers: {name}={value:#x}");
        }
    }
}

/// Takes its snapshot with a hole where its recovery box was, which Xen would later empty.
pub fn hollow() -> Result<(), Errno> {
    let recovery = nanos::recoverybox_balloc(PAGE_SIZE)?;
    log!("hollow: removed={}", give_back(recovery.as_ptr()));
    log!("hollow: snapshot={:?}", nanos::vm_snapshot());
    crate::machine::rest()
}

/// Whether Xen lets a page go from the physical map.
fn give_back(page: *const u8) -> bool {
    let mut frame = page as u64 >> 12;
    let mut request = sys::xen_memory_reservation {
        extent_start: sys::__guest_handle_xen_pfn_t { p: &mut frame },
        nr_extents: 1,
        domid: DOMID_SELF,
        ..Default::default()
    };
    // SAFETY: this is the command's structure, and this run does not use the page again.
    Ok(1)
        == unsafe {
            XEN.op(sys::__HYPERVISOR_memory_op, sys::XENMEM_decrease_reservation, &mut request)
        }
}
