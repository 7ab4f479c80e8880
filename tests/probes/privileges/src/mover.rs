//! In a Mover's place: tries every operation on every domain, with a move under way.
//!
//! A Mover has no module, so the test writes the operations into this program's file.

use alloc::string::String;
use alloc::{format, vec};

use nanos::abi::{Class, sys};
use nanos::{DomId, PAGE_SIZE, XEN};

use crate::attempt::{self, Operation};

const ROOM: usize = 24 << 10;
static OPERATIONS: [u8; ROOM] = [b'%'; ROOM];

/// Says whether it reaches its domain's memory before, in and after its move, and what passes in it.
pub fn report(own: DomId, class: Class) -> String {
    let is_incoming = class == Class::MoverIn;
    let note = |step| probe_mover::note(own, class, step);
    let reaches = || match is_incoming {
        true => XEN.populate(own, &mut [0], 0).and_then(|_| XEN.copy_in(own, 0, b"x")).is_ok(),
        false => XEN.copy_out(own, &mut [0], &mut vec![0; PAGE_SIZE]).is_ok(),
    };
    let before = reaches();
    note(sys::XOAR_MOVE_begin).expect("beginning");
    let (during, passed) = (reaches(), sweep(own));
    note(sys::XOAR_MOVE_done).expect("ending");
    format!("<{:?}{passed}>", [before, during, reaches()])
}

fn sweep(own: DomId) -> String {
    let text = core::str::from_utf8(core::hint::black_box(&OPERATIONS)).expect("operations");
    let (mut passed, mut tried) = (String::new(), 0);
    for operation in text.trim_end_matches('%').lines().map(Operation::parse) {
        for domid in (0..own.max(attempt::own_id()) + 2).filter(|id| *id != attempt::own_id()) {
            let outcome = operation.attempt(domid);
            if !outcome.has_target {
                break;
            } else if outcome.passes() {
                passed += &format!(" {}", operation.name.rsplit('.').next().unwrap_or_default());
                passed.extend((domid != own).then(|| format!("={domid}")));
            }
        }
        tried += 1;
    }
    format!(" {tried}{passed}")
}
