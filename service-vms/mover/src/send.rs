//! Sends a guest in rounds. The first has all of its memory, and each later one what it has written
//! since. The last is that of a suspended guest, and ends with its vCPUs.

use alloc::{vec, vec::Vec};

use age_stream::Encryptor;
use mover_protocol::{Error, WINDOW_SIZE};
use xen_abi::{PAGE_SIZE, sys};
use xl_stream::{FRAME_KIND, write};

use crate::Hypervisor;
use crate::bitmap::Bitmap;
use crate::subject::{BATCH, Subject};

pub struct Sender<H: Hypervisor> {
    guest: Subject<H>,
    out: Encryptor,
    buffer: Vec<u8>,
    unsent: Bitmap,
    /// This round has passed the frames below this one.
    position: u64,
    /// The guest has had no memory from this frame on.
    top: u64,
    is_logging: bool,
    phase: Phase,
}

enum Phase {
    Live,
    /// Holds the records that follow the memory.
    Last(Vec<u8>),
    Ended,
}

impl<H: Hypervisor> Sender<H> {
    pub fn new(guest: Subject<H>, mut out: Encryptor, config: &[u8]) -> Result<Self, Error> {
        let to = &mut |bytes: &[u8]| out.write(bytes);
        write::config(config, to);
        write::start(guest.xen.version()?, to);
        for kind in [sys::XOAR_RECORD_cpuid, sys::XOAR_RECORD_msrs] {
            write::record(kind, &guest.state(kind)?, to);
        }
        write::end_of_static_data(to);
        let (buffer, unsent, phase) = (vec![0; BATCH * PAGE_SIZE], Bitmap::default(), Phase::Live);
        Ok(Self { guest, out, buffer, unsent, position: 0, top: 0, is_logging: false, phase })
    }

    pub fn round(&mut self, is_last: bool) -> Result<(), Error> {
        let Self { guest, unsent, phase: phase @ Phase::Live, .. } = self else {
            return Err(Error::OutOfOrder);
        };
        if is_last {
            // Xen refuses this unless the guest has suspended, and lets no guest resume while a
            // Mover reads it. So the memory that follows is from the same instant.
            let mut records = Vec::new();
            for kind in [sys::XOAR_RECORD_tsc, sys::XOAR_RECORD_context, sys::XOAR_RECORD_params] {
                write::record(kind, &guest.state(kind)?, &mut |it| records.extend_from_slice(it));
            }
            *phase = Phase::Last(records);
        } else if !self.is_logging {
            guest.xen.dirty_log(guest.id, &mut [0])?;
            self.is_logging = true;
        }
        guest.find_memory(self.top, |mut run| {
            self.top = run.end;
            run.try_for_each(|frame| unsent.insert(frame))
        })?;
        if self.is_logging {
            let mut dirty = Vec::new();
            dirty.try_reserve_exact(unsent.0.len()).map_err(|_| Error::TooSparse)?;
            dirty.resize(unsent.0.len(), 0);
            guest.xen.dirty_log(guest.id, &mut dirty)?;
            unsent.0.iter_mut().zip(dirty).for_each(|(word, more)| *word |= more);
        }
        self.position = 0;
        Ok(())
    }

    /// Returns no bytes at the end of a round.
    pub fn read(&mut self) -> Result<&[u8], Error> {
        while self.out.ready() < WINDOW_SIZE && self.produce()? {}
        Ok(self.out.take(WINDOW_SIZE))
    }

    /// Says whether there was anything left of the round.
    fn produce(&mut self) -> Result<bool, Error> {
        let Self { guest, out, .. } = self;
        if let Some(mut frames) = self.unsent.take_batch(self.position) {
            let pages = guest.xen.copy_out(guest.id, &mut frames, &mut self.buffer)?;
            write::pages(&frames, pages, &mut |bytes| out.write(bytes));
            self.position = frames[0] & !FRAME_KIND;
            return Ok(true);
        }
        if let Phase::Last(records) = &self.phase {
            out.write(records);
            write::end(&mut |bytes| out.write(bytes));
            out.finish();
            self.phase = Phase::Ended;
            guest.note(sys::XOAR_MOVE_done, [0; 32])?;
        }
        Ok(false)
    }
}
