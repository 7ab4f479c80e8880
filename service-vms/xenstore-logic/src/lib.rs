//! XenStore-Logic's end of the mailbox. Trusts XenStore-State, its only peer.
#![no_std]

extern crate alloc;

use alloc::{vec, vec::Vec};
use core::{convert::Infallible, time::Duration};
use nanos::abi::Class;
use nanos::{Errno, Shared, XEN, event::Port, grant::Mapping, time};
use nanos_heap as _;
use xenstore_mailbox::{self as mailbox, Job};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("xoar: cannot boot: XenStore-State is not linked to XenStore-Logic; rebuild the image")]
    NoState,
    #[error("xoar: cannot boot: XenStore-Logic cannot {0}: {1}")]
    Xen(&'static str, Errno),
}

/// Maps the mailbox, as soon as State has granted it, and binds State's port.
fn connect() -> Result<(Shared<'static>, Port), Error> {
    let state = XEN.domains().flatten().find(|it| it.class() == Class::XenstoreState);
    let state = state.ok_or(Error::NoState)?.domid;
    let references = mailbox::FIRST_REFERENCE..mailbox::FIRST_REFERENCE + mailbox::PAGES as u32;
    let pages = loop {
        match Mapping::new(state, references.clone()) {
            Err(Errno::ENOENT) => time::sleep(Duration::from_millis(10)),
            mapped => break mapped.map_err(|errno| Error::Xen("map its mailbox", errno))?.leak(),
        }
    };
    let port = pages.load(mailbox::PORT).validate(|port| Port::bind(state, port));
    Ok((pages, port.map_err(|errno| Error::Xen("bind State's port", errno))?))
}

/// Takes the snapshot and answers jobs with `step`, until State rolls this VM back.
pub fn run(mut step: impl FnMut(&Job, Shared) -> Vec<u8>) -> Result<Infallible, Error> {
    let (pages, port) = connect()?;
    let mut body = vec![0; mailbox::BODY_MAX];
    port.take();
    nanos::vm_snapshot().map_err(|errno| Error::Xen("take its snapshot", errno))?;
    let mut notified = false;
    loop {
        // Until State has notified a fresh Logic, the mailbox holds what the last one left.
        if !notified || !pages.load(mailbox::CONTENT).is(mailbox::JOB) {
            notified = port.wait(None);
            continue;
        }
        let length = pages.load(mailbox::LENGTH).at_most(mailbox::BODY_MAX as u32).unwrap_or(0);
        let job = pages.read(mailbox::BODY, &mut body[..length as usize]);
        let job = job.validate(|body| mailbox::decode(body).ok_or(()));
        let step = job.map(|job| step(&job, pages)).unwrap_or_default();
        pages.write(mailbox::BODY, &step);
        pages.store(mailbox::LENGTH, step.len() as u32);
        pages.store(mailbox::CONTENT, mailbox::STEP);
        notified = port.notify_and_wait(None);
    }
}
