//! A block frontend that makes one request at a time. It trusts BlkBack, which has the disks anyway.

use alloc::format;
use alloc::string::ToString;
use core::cell::Cell;

use nanos::event::Port;
use nanos::{PAGE_SIZE, Shared, grant};
use nanos_store::Store;
use xen_io::ring::{self, FIRST_SLOT, REQ_EVENT, REQ_PROD, RSP_EVENT, RSP_PROD, WORD};
use xenstore_client::xenbus::State;

pub const SECTOR: usize = 512;
/// This is the number of `xvda`. Those of the next disks follow in steps of 16.
const FIRST_DEVICE: u32 = 202 << 8;
const DATA_PAGES: usize = 8;
/// A recorder's vif has the grants before this one.
const FIRST_REFERENCE: u32 = grant::FIRST_REFERENCE + 256;
/// The layouts are those of `io/blkif.h` for 64 bits.
const SLOT: usize = 112;
const READ: u8 = 0;
const WRITE: u8 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] xenstore_client::Error),
    #[error("cannot share a ring with BlkBack: {0}")]
    Xen(#[from] nanos::Errno),
    #[error("a disk is missing, or BlkBack has closed it")]
    NoDisk,
    #[error("BlkBack has failed a request")]
    Io,
    #[error("the scratch volume has no job")]
    NoJob,
    #[error(transparent)]
    Vif(#[from] nanos_net::Error),
    #[error("the vif is missing")]
    NoVif,
}

pub struct Vbd {
    ring: Shared<'static>,
    data: Shared<'static>,
    /// This is the ring's grant, and those of the data follow it.
    reference: u32,
    port: Port,
    requests: Cell<u32>,
    bytes: u64,
}

impl Vbd {
    pub fn connect(store: &mut Store, index: u32) -> Result<Self, Error> {
        let node = |name| format!("device/vbd/{}/{name}", FIRST_DEVICE + 16 * index);
        let backend = store.read_text(&node("backend"))?.ok_or(Error::NoDisk)?;
        let peer = store.read_as(&node("backend-id"))?.ok_or(Error::NoDisk)?;
        let pages = Shared::allocate(1 + DATA_PAGES)?;
        let reference = FIRST_REFERENCE + index * (1 + DATA_PAGES as u32);
        let (ring, data) =
            (pages.part(0, PAGE_SIZE), pages.part(PAGE_SIZE, DATA_PAGES * PAGE_SIZE));
        ring.store(REQ_EVENT * WORD, 1);
        grant::give(pages, peer, reference)?;
        let port = Port::offer(peer)?;

        let state = format!("{backend}/state");
        store.watch(&state, "vbd")?;
        store.write(&node("ring-ref"), reference.to_string())?;
        store.write(&node("event-channel"), port.number().to_string())?;
        store.write(&node("state"), State::Connected.to_string())?;
        loop {
            store.wait_event()?;
            match store.read_as(&state)? {
                Some(State::Connected) => break,
                Some(State::Initialising | State::InitWait) => {}
                _ => return Err(Error::NoDisk),
            }
        }
        let sectors: u64 = store.read_as(&format!("{backend}/sectors"))?.ok_or(Error::NoDisk)?;
        Ok(Self { ring, data, reference, port, requests: 0.into(), bytes: sectors * SECTOR as u64 })
    }

    /// Moves whole sectors between the disk and the start of the data pages.
    fn request(&self, operation: u8, offset: u64, length: usize) -> Result<(), Error> {
        let mut slot = [0; SLOT];
        (slot[0], slot[1]) = (operation, length.div_ceil(PAGE_SIZE) as u8);
        slot[16..24].copy_from_slice(&(offset / SECTOR as u64).to_le_bytes());
        for (page, start) in (0..length).step_by(PAGE_SIZE).enumerate() {
            let segment = &mut slot[24 + 8 * page..];
            segment[..4].copy_from_slice(&(self.reference + 1 + page as u32).to_le_bytes());
            segment[5] = ((length - start).min(PAGE_SIZE) / SECTOR - 1) as u8;
        }
        let index = self.requests.get() % ring::slots(PAGE_SIZE / WORD, SLOT / WORD);
        let (place, count) =
            (FIRST_SLOT * WORD + index as usize * SLOT, self.requests.get().wrapping_add(1));
        self.requests.set(count);
        self.ring.write(place, &slot);
        self.ring.store(RSP_EVENT * WORD, count);
        self.ring.store(REQ_PROD * WORD, count);
        self.port.notify_and_wait(None);
        while !self.ring.load(RSP_PROD * WORD).is(count) {
            self.port.wait(None);
        }
        // The reply's third word has its status in the upper half.
        if self.ring.load(place + 8).map(|word| word >> 16).is(0) { Ok(()) } else { Err(Error::Io) }
    }

    /// Takes an event that has come after its reply was seen, which would end every wait at once.
    pub fn clear_event(&self) {
        self.port.take();
    }

    pub fn read_all(&self, offset: u64, to: &mut [u8]) -> Result<(), Error> {
        let size = self.data.size();
        for (offset, piece) in (offset..).step_by(size).zip(to.chunks_mut(size)) {
            self.request(READ, offset, piece.len())?;
            let _ = self.data.read(0, piece);
        }
        Ok(())
    }

    /// Writes whole sectors.
    pub fn write_all(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let size = self.data.size();
        for (offset, piece) in (offset..).step_by(size).zip(bytes.chunks(size)) {
            self.data.write(0, piece);
            self.request(WRITE, offset, piece.len())?;
        }
        Ok(())
    }
}

impl inspector::Disk for Vbd {
    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn read(&self, offset: u64, to: &mut [u8]) -> Result<(), inspector::Error> {
        self.read_all(offset, to).map_err(|_| inspector::Error::Io)
    }
}
