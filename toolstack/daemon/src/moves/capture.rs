//! Sends a capture of a guest or a service VM.

use mover_protocol::Purpose;
use xen_abi::{Class, DomId, Info};
use xoar_api::JobKind;
use xoar_api::body::Download;
use xoar_guests::domain::mib;

use super::error::Error;
use super::mover::Mover;
use super::parts::Moves;
use crate::error::Result;
use crate::storage::exports::Parts;
use crate::storage::jobs::Running;

impl Moves {
    /// The guest is stopped until the client has read the capture, or has gone.
    pub fn capture_guest(&self, guest: &str) -> Result<Download> {
        let guest = self.guests.describe(guest)?;
        self.capture(&guest.name, guest.domid, None)
    }

    /// The API may need the VM, so the Mover copies all of it and lets it go on before it answers.
    pub fn capture_service(&self, info: &Info) -> Result<Download> {
        if info.class() == Class::Qemu {
            return Err(Error::QemuVm.into());
        }
        let pages = info.identity.memory_pages.max(info.pages);
        self.capture(info.name(), info.domid, Some(mib(pages.into()) as u32))
    }

    fn capture(&self, name: &str, id: DomId, copy_mib: Option<u32>) -> Result<Download> {
        let job = self.jobs.begin(JobKind::Capture, name);
        let memory_mib = mover_protocol::memory_mib(0) + copy_mib.map_or(0, |mib| mib + mib / 32);
        let mover = Mover::build(&self.vm, &self.guests, memory_mib, false)?;
        mover.attach(id)?;
        let bytes = mover.send(id, Purpose::Capture { copy_first: copy_mib.is_some() }, "")?;
        job.expect(bytes.unwrap_or_default());
        let next = move |job: &Running| {
            let piece = mover.read()?;
            job.advance(piece.as_ref().map_or(0, Vec::len) as u64).map(|()| piece)
        };
        Ok(Download::new(bytes, Parts::new(next, (), job)))
    }
}
