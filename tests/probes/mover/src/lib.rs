//! Lets a probe take a Mover's place. A Mover has no command line, no module and no log, so the
//! probe's findings go to the Toolstack as the text of an error.
#![no_std]

extern crate alloc;

use alloc::string::String;

use mover_protocol::{self as protocol, Answer, Error, Outcome, Request, decode, encode};
use nanos::abi::{Class, sys};
use nanos::event::Port;
use nanos::{DOMID_SELF, DomId, Result, Shared, XEN, grant};

/// Returns this VM's Toolstack and its class, if it is a Mover.
pub fn own_place() -> Option<(DomId, Class)> {
    let own = XEN.info(DOMID_SELF).ok()?;
    let is_mover = matches!(own.class(), Class::MoverOut | Class::MoverIn);
    Some((own.owner()?, own.class())).filter(|_| is_mover)
}

/// Answers a move's first request with what `report` says of the domain that is to be moved.
pub fn serve(toolstack: DomId, report: impl Fn(DomId) -> String) -> Result<()> {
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
                Err(Error::CpuLacks(report(own)))
            }
            _ => Err(Error::OutOfOrder),
        };
        pages.write(protocol::MESSAGE, &encode(&outcome));
        pages.store(protocol::ANSWERED, number);
        port.notify();
    }
    Ok(())
}

/// Takes a capture or a restore of `domid` to its next step.
pub fn note(domid: DomId, class: Class, step: u32) -> Result<()> {
    let is_incoming = class == Class::MoverIn;
    let purpose = if is_incoming { sys::XOAR_PURPOSE_restore } else { sys::XOAR_PURPOSE_capture };
    let (step, purpose) = (step as u8, purpose as u8);
    XEN.note_move(sys::xen_xoar_note_move { domid, step, purpose, ..Default::default() })
}
