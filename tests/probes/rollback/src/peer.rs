//! The subject's accomplice, which is never rolled back, and the subject's way to command it.

use core::time::Duration;

use nanos::abi::sys;
use nanos::event::Port;
use nanos::grant::{self, Mapping};
use nanos::{DOMID_SELF, DomId, Errno, Shared, XEN, time};

/// The peer's grants.
const MAILBOX: u32 = 8;
pub const SPARE: u32 = 9;

const PORT: usize = 0;
const COMMAND: usize = 4;
const REFERENCE: usize = 8;
const RESULT: usize = 12;

/// Each gives 1 for yes and 0 for no.
#[derive(Clone, Copy)]
pub enum Command {
    /// Map one of the subject's grants and keep it, in place of the last.
    Map = 1,
    Unmap,
    /// Write to one of the subject's grants with `GNTTABOP_copy`.
    CopyTo,
    /// Whether the subject has mapped one of the peer's grants.
    IsMapped,
    /// Send an event, and give no other answer.
    Notify,
}

pub fn serve(subject: DomId) -> Result<(), Errno> {
    let (mailbox, port) = (Shared::allocate(1)?, Port::offer(subject)?);
    mailbox.store(PORT, port.number());
    grant::give(Shared::allocate(1)?, subject, SPARE)?;
    grant::give(mailbox, subject, MAILBOX)?;
    let mut mapping = None;
    loop {
        port.wait(None);
        let (command, reference) = (mailbox.load(COMMAND).token(), mailbox.load(REFERENCE).token());
        let result = match command {
            _ if command == Command::Map as u32 => {
                mapping = Mapping::new(subject, [reference]).ok();
                mapping.is_some()
            }
            _ if command == Command::Unmap as u32 => mapping.take().is_some(),
            _ if command == Command::CopyTo as u32 => copy(mailbox, subject, reference),
            _ if command == Command::IsMapped as u32 => grant::is_mapped(reference),
            _ if command == Command::Notify as u32 => {
                mailbox.store(COMMAND, 0);
                port.notify();
                continue;
            }
            _ => continue,
        };
        mailbox.store(RESULT, result.into());
        mailbox.store(COMMAND, 0);
    }
}

fn copy(from: Shared, subject: DomId, reference: u32) -> bool {
    let mut copy =
        sys::gnttab_copy { len: 4, flags: sys::GNTCOPY_dest_gref as u16, ..Default::default() };
    (copy.source.domid, copy.source.u.gmfn) = (DOMID_SELF, from.as_ptr() as u64 >> 12);
    (copy.dest.domid, copy.dest.u.ref_) = (subject, reference);
    let args = [sys::GNTTABOP_copy as usize, &raw mut copy as usize, 1];
    // SAFETY: this is the command's structure, and Xen only reads the page.
    unsafe { XEN.raw(sys::__HYPERVISOR_grant_table_op, args) }.is_ok() && copy.status == 0
}

pub struct Peer {
    mailbox: Shared<'static>,
    port: Port,
}

impl Peer {
    pub fn connect(peer: DomId) -> Result<Self, Errno> {
        let mailbox = loop {
            match Mapping::new(peer, [MAILBOX]) {
                Err(Errno::ENOENT) => time::sleep(Duration::from_millis(50)),
                other => break other?.leak(),
            }
        };
        Ok(Self { mailbox, port: Port::bind(peer, mailbox.load(PORT).token())? })
    }

    /// The answer comes with no event, which would start the subject's watchdog.
    pub fn ask(&self, command: Command, reference: u32) -> u32 {
        self.mailbox.store(REFERENCE, reference);
        self.mailbox.store(COMMAND, command as u32);
        self.port.notify();
        while self.mailbox.load(COMMAND).token() != 0 {
            time::sleep(Duration::from_millis(1));
        }
        self.mailbox.load(RESULT).token()
    }
}
