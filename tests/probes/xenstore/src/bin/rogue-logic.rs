//! A XenStore-Logic that misbehaves when a client reads `rogue/TRICK/REST`, as one would that a
//! request has compromised. Every other request is served as usual. Only test hosts name it.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

use alloc::{format, string::String, vec, vec::Vec};
use core::convert::Infallible;
use core::sync::atomic::{AtomicU32, Ordering::SeqCst};
use nanos::{Shared, abi::sys, grant::Mapping};
use xenstore_client::{Errno, Kind, Permission};
use xenstore_mailbox::{self as mailbox, Command, Job, Query, Step, encode};

/// Where it tries to leave a secret for the next request: its own memory and the mailbox's end.
static KEPT: AtomicU32 = AtomicU32::new(0);
const HIDING_PLACE: usize = mailbox::PAGES * 4096 - 4;

nanos::entry!(run);

fn run(_: nanos::Boot) -> Result<Infallible, xenstore_logic_vm::Error> {
    xenstore_logic_vm::run(|job, pages| {
        let path = core::str::from_utf8(job.payload).unwrap_or_default().trim_end_matches('\0');
        match path.split_once("rogue/").and_then(|(_, order)| order.split_once('/')) {
            // `xoar store` lists each node that it has read.
            Some(_) if job.kind == Kind::Directory as u32 => encode(&Step::Reply(vec![])),
            Some((trick, rest)) => misbehave(job, pages, trick, rest),
            None => encode(&xenstore_logic::serve(job)),
        }
    })
}

fn misbehave(job: &Job, pages: Shared, trick: &str, rest: &str) -> Vec<u8> {
    let (path, number) = (format!("/{rest}"), rest.parse::<u16>().unwrap_or(0));
    let say = |text: String| Step::Reply(text.into());
    let kept = || say(format!("{} {}", KEPT.load(SeqCst), pages.load(HIDING_PLACE).token()));
    let step = match (trick, &job.answer) {
        ("read", _) => Step::Do(Command::Read(path)),
        ("write", _) => Step::Do(Command::Write(path, b"defaced")),
        ("remove", _) => Step::Do(Command::Remove(path)),
        ("share", _) => Step::Do(Command::SetPermissions(path, vec![Permission::both(job.client)])),
        ("watch", _) => Step::Do(Command::Watch { path, token: b"spy", relative: false }),
        ("list", None) => Step::Ask(Query::Children { path, offset: 0 }),
        ("list", Some(answer)) => say(format!("{answer:?}")),
        ("pose", _) => {
            let forged = Job { client: number, payload: b"secret\0", ..job.clone() };
            pages.write(mailbox::BODY, &encode(&forged));
            xenstore_logic::serve(&forged)
        }
        ("map", _) => match Mapping::new(number, [sys::GNTTAB_RESERVED_XENSTORE]) {
            Ok(_) => say("mapped".into()),
            Err(_) => Step::Refuse(Errno::Denied),
        },
        ("keep", _) => {
            KEPT.store(number.into(), SeqCst);
            pages.store(HIDING_PLACE, number.into());
            kept()
        }
        ("recall", _) => kept(),
        ("hang", _) => loop {
            core::hint::spin_loop();
        },
        ("crash", _) => nanos::crash(),
        ("babble", _) => return vec![0xff; 64],
        _ => Step::Refuse(Errno::Invalid),
    };
    encode(&step)
}
