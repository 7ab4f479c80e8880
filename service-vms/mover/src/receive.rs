//! Fills a new guest from a stream, and seals it only if the stream was whole and genuine.
//!
//! Anybody can encrypt a stream to a host, so nothing in one is trusted. It harms its own guest
//! at most, and Xen checks the vCPUs' state.

use alloc::vec::Vec;

use age_stream::{Decryptor, Identity, Recipient};
use mover_protocol::{Error, MoveId};
use xen_abi::{DomId, PAGE_SIZE, Seal, sys};
use xl_stream::Error::Damaged;
use xl_stream::{FRAME_KIND, HOLE, Item, Parser};

use crate::Hypervisor;
use crate::bitmap::Bitmap;
use crate::subject::{BATCH, Subject};

static ZEROS: [u8; 16 * PAGE_SIZE] = [0; _];

pub struct Receiver<H: Hypervisor> {
    key: Recipient,
    /// This is `None` for a restore.
    migration: Option<MoveId>,
    decryptor: Decryptor,
    parser: Parser,
    /// What has been decrypted and not yet used.
    plain: Vec<u8>,
    config: Vec<u8>,
    guest: Option<Guest<H>>,
}

struct Guest<H: Hypervisor> {
    domain: Subject<H>,
    on_demand: bool,
    populated: Bitmap,
    /// Xen takes the vCPUs last.
    context: Vec<u8>,
    /// The shim dies if its rings move, so these frames come from the stream.
    store: u64,
    console: u64,
}

impl<H: Hypervisor> Receiver<H> {
    pub fn new(identity: Identity, migration: Option<MoveId>) -> Self {
        let (key, (parser, config)) = (identity.recipient(), Default::default());
        // The heap has no room to double this for one of stock Xen's records.
        let plain = Vec::with_capacity(xl_stream::MAX_RECORD + 2 * mover_protocol::WINDOW_SIZE);
        Self {
            key,
            migration,
            decryptor: Decryptor::new(identity),
            parser,
            plain,
            config,
            guest: None,
        }
    }

    /// Returns the config when it has just read that, and has no guest yet.
    pub fn write(&mut self, bytes: &[u8]) -> Result<Option<&[u8]>, Error> {
        if self.guest.is_none() && self.parser != Parser::default() {
            return Err(Error::OutOfOrder);
        }
        self.decryptor.write(bytes, &mut self.plain)?;
        if self.guest.is_some() {
            return self.apply().map(|()| None);
        }
        let Some((Item::Config { bytes, .. }, length)) = self.parser.next(&self.plain)? else {
            return Ok(None);
        };
        self.config = bytes.into();
        self.plain.drain(..length);
        Ok(Some(&self.config))
    }

    pub fn fill(&mut self, xen: H, domid: DomId, on_demand: bool) -> Result<(), Error> {
        let purpose = match (self.migration, self.decryptor.id(), &self.guest) {
            (Some(id), _, None) => (sys::XOAR_PURPOSE_migrate, id),
            (None, Some(id), None) => (sys::XOAR_PURPOSE_restore, id),
            _ => return Err(Error::OutOfOrder),
        };
        let domain = Subject::begin(xen, domid, purpose, &[self.key])?;
        let (populated, context) = Default::default();
        self.guest = Some(Guest { domain, on_demand, populated, context, store: 0, console: 0 });
        self.apply()
    }

    pub fn seal(&mut self) -> Result<(), Error> {
        self.decryptor.finish(&mut self.plain)?;
        if self.guest.is_none() {
            // No guest is as short as one chunk.
            return Err(self
                .parser
                .next(&self.plain)
                .err()
                .unwrap_or(xl_stream::Error::CutShort)
                .into());
        }
        self.apply()?;
        self.parser.finish()?;
        self.guest.take().ok_or(Error::OutOfOrder)?.seal()
    }

    fn apply(&mut self) -> Result<(), Error> {
        let (guest, mut used) = (self.guest.as_mut().ok_or(Error::OutOfOrder)?, 0);
        while let Some((item, length)) = self.parser.next(&self.plain[used..])? {
            match item {
                Item::Pages { frames, pages } => guest.store_pages(&frames, pages)?,
                Item::State(record, body) => guest.store_state(record, body)?,
                Item::Config { .. } | Item::Framing => {}
            }
            used += length;
        }
        self.plain.drain(..used);
        Ok(())
    }
}

impl<H: Hypervisor> Guest<H> {
    fn store_state(&mut self, record: u32, body: &[u8]) -> Result<(), Error> {
        match record {
            sys::XOAR_RECORD_cpuid | sys::XOAR_RECORD_msrs | sys::XOAR_RECORD_tsc => {
                self.domain.xen.set_state(self.domain.id, record, body)?;
            }
            sys::XOAR_RECORD_context => self.context = body.into(),
            // A count is followed by pairs of an index and a value.
            sys::XOAR_RECORD_params => {
                for pair in body.get(8..).ok_or(Damaged)?.as_chunks::<8>().0.as_chunks::<2>().0 {
                    let [index, value] = pair.map(u64::from_le_bytes);
                    match u32::try_from(index) {
                        Ok(sys::HVM_PARAM_STORE_PFN) => self.store = value,
                        Ok(sys::HVM_PARAM_CONSOLE_PFN) => self.console = value,
                        _ => {}
                    }
                }
            }
            _ => return Err(Damaged.into()),
        }
        Ok(())
    }

    fn store_pages(&mut self, frames: &[u64], mut pages: &[u8]) -> Result<(), Error> {
        let Subject { xen, id, .. } = &self.domain;
        let (mut missing, mut deferred, mut written) = (Vec::new(), Vec::new(), Vec::new());
        for &entry in frames {
            let (kind, frame) = (entry & FRAME_KIND, entry & !FRAME_KIND);
            if kind == HOLE {
                if self.populated.remove(frame) {
                    xen.release_frame(*id, frame)?;
                }
                continue;
            }
            let is_new = !self.populated.contains(frame);
            self.populated.insert(frame)?;
            if is_new && kind != 0 && self.on_demand {
                deferred.push(frame);
            } else {
                missing.extend(is_new.then_some(frame));
                written.push(entry);
            }
        }
        self.populate(&mut missing, 0)?;
        self.populate(&mut deferred, sys::XENMEMF_populate_on_demand)?;
        for run in written.chunk_by(|a, b| a + 1 == *b) {
            let (start, size) = (address(run[0] & !FRAME_KIND), run.len() * PAGE_SIZE);
            match run[0] & FRAME_KIND {
                0 => xen.copy_in(*id, start, pages.split_off(..size).ok_or(Damaged)?)?,
                _ => (0..size).step_by(ZEROS.len()).try_for_each(|done| {
                    xen.copy_in(*id, start + done as u64, &ZEROS[..ZEROS.len().min(size - done)])
                })?,
            }
        }
        Ok(())
    }

    /// Uses a large page where all of one comes at once, and the host has one.
    fn populate(&self, frames: &mut [u64], flags: u32) -> Result<(), Error> {
        let Subject { xen, id, .. } = &self.domain;
        for run in frames.chunk_by_mut(|a, b| a + 1 == *b && !b.is_multiple_of(BATCH as u64)) {
            let is_done =
                run.len() == BATCH && xen.populate(*id, &mut [run[0]], BATCH.ilog2(), flags)? == 1;
            if !is_done && xen.populate(*id, run, 0, flags)? < run.len() {
                return Err(Error::TooMuchMemory);
            }
        }
        Ok(())
    }

    fn seal(self) -> Result<(), Error> {
        let Subject { xen, id, .. } = &self.domain;
        // XenStore and the Console may map these pages, and find nothing of the guest's in them.
        let ring = |frame: u64| -> Result<u32, Error> {
            let number = frame.try_into().ok().filter(|_| self.populated.contains(frame));
            let number = number.ok_or(Damaged)?;
            Ok(xen.copy_in(*id, address(frame), &ZEROS[..PAGE_SIZE]).map(|()| number)?)
        };
        if self.store == 0 || self.store == self.console {
            return Err(Damaged.into());
        }
        let (store_gfn, console_gfn) =
            (ring(self.store)?, if self.console == 0 { 0 } else { ring(self.console)? });
        xen.set_state(*id, sys::XOAR_RECORD_context, &self.context)?;
        xen.seal(Seal { domid: *id, store_gfn, console_gfn, ..Seal::default() })?;
        self.domain.note(sys::XOAR_MOVE_done, [0; 32])
    }
}

/// The frame is in a [`Bitmap`], and so is far too small to overflow.
fn address(frame: u64) -> u64 {
    frame * PAGE_SIZE as u64
}
