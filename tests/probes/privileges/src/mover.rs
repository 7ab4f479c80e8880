//! In a Mover's place: tries every operation on every domain, with a move under way.
//!
//! A Mover has no command line, no module and no log. So the test writes the operations into this
//! program's file, and the findings go to the Toolstack as the text of an error.

use alloc::string::String;
use alloc::{format, vec};

use mover_protocol::{self as protocol, Answer, Error, Outcome, Request, decode, encode};
use nanos::abi::{Class, sys};
use nanos::event::Port;
use nanos::{DOMID_SELF, DomId, PAGE_SIZE, Result, Shared, XEN, grant};

use crate::attempt::{self, Operation};

const ROOM: usize = 24 << 10;
static OPERATIONS: [u8; ROOM] = [b'%'; ROOM];

pub fn serve(toolstack: DomId, class: Class) -> Result<()> {
    let (pages, port) = (Shared::allocate(protocol::CHANNEL_PAGES)?, Port::offer(toolstack)?);
    pages.store(protocol::PORT, port.number());
    pages.store(protocol::MAGIC, protocol::OPEN);
    grant::give(pages, toolstack, protocol::grant_references().start)?;
    for number in 1.. {
        while !pages.load(protocol::POSTED).is(number) {
            port.wait(None);
        }
        let mut message = [0; protocol::MESSAGE_SIZE];
        let request = decode(pages.read(protocol::MESSAGE, &mut message).opaque());
        let outcome: Outcome = match request.expect("a request") {
            // The window holds the file that is to be restored, which is a config.
            Request::Write => Ok(Answer::Config),
            Request::Send(own, _) | Request::Fill { guest: own, .. } => {
                Err(Error::CpuLacks(report(own, class)))
            }
            _ => Err(Error::OutOfOrder),
        };
        pages.write(protocol::MESSAGE, &encode(&outcome));
        pages.store(protocol::ANSWERED, number);
        port.notify();
    }
    Ok(())
}

/// Says whether it reaches its domain's memory before, in and after its move, and what passes in it.
fn report(own: DomId, class: Class) -> String {
    let is_incoming = class == Class::MoverIn;
    let purpose = if is_incoming { sys::XOAR_PURPOSE_restore } else { sys::XOAR_PURPOSE_capture };
    let note = |step: u32| {
        let (step, purpose) = (step as u8, purpose as u8);
        XEN.note_move(sys::xen_xoar_note_move { domid: own, step, purpose, ..Default::default() })
    };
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

pub fn own_place() -> Option<(DomId, Class)> {
    let own = XEN.info(DOMID_SELF).ok()?;
    let is_mover = matches!(own.class(), Class::MoverOut | Class::MoverIn);
    Some((own.owner()?, own.class())).filter(|_| is_mover)
}
