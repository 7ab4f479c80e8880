//! The byte rings of XenStore (`io/xs_wire.h`) and the console (`io/console.h`), from either end.
//!
//! The peer controls both indices. Each call reads them once and checks them, and a ring's size
//! is kept in private memory.

use tainted::Tainted;
use xen_abi::{Errno, Result, sys};

use crate::event::Port;
use crate::hypercall::XEN;
use crate::shared::Shared;

/// The words of a XenStore ring's page that follow the data, by their offsets.
pub mod store {
    /// The four indices.
    pub const INDICES: usize = 2048;
    /// Holds a bit for each feature of the store.
    pub const FEATURES: usize = 2064;
    pub const CAN_RECONNECT: u32 = 1;
    pub const REPORTS_ERRORS: u32 = 2;
    /// Holds [`RECONNECT`] from when the client asks for empty rings until it has them.
    pub const CONNECTION: usize = 2068;
    pub const RECONNECT: u32 = 1;
    /// Holds the reason for which the store ignores the ring, or 0.
    pub const ERROR: usize = 2072;
}

/// The indices are further apart than the ring is long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// One direction. This domain either reads it or writes it.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    data: Shared<'a>,
    /// The consumer's, then the producer's.
    indices: Shared<'a>,
}

/// Both directions in one page.
#[derive(Clone, Copy)]
pub struct Rings<'a> {
    pub to_service: Ring<'a>,
    pub to_client: Ring<'a>,
}

impl<'a> Rings<'a> {
    pub fn store(page: Shared<'a>) -> Self {
        Self {
            to_service: Ring::new(page, 0, 1024, store::INDICES),
            to_client: Ring::new(page, 1024, 1024, store::INDICES + 8),
        }
    }

    pub fn console(page: Shared<'a>) -> Self {
        Self {
            to_client: Ring::new(page, 0, 1024, 3072),
            to_service: Ring::new(page, 1024, 2048, 3080),
        }
    }
}

impl<'a> Ring<'a> {
    /// A ring of `size` bytes, a power of two, at `data`, with its two indices at `indices`.
    pub fn new(memory: Shared<'a>, data: usize, size: usize, indices: usize) -> Self {
        assert!(size.is_power_of_two());
        Self { data: memory.part(data, size), indices: memory.part(indices, 8) }
    }

    /// The consumer's index, and how many bytes follow it.
    fn state(&self) -> core::result::Result<(u32, usize), Corrupt> {
        self.indices.load(0).zip(self.indices.load(4)).validate(|(consumer, producer)| {
            let used = producer.wrapping_sub(consumer) as usize;
            if used <= self.data.size() { Ok((consumer, used)) } else { Err(Corrupt) }
        })
    }

    /// How many bytes wait to be read.
    pub fn used(&self) -> core::result::Result<usize, Corrupt> {
        self.state().map(|(_, used)| used)
    }

    /// How many bytes can be written.
    pub fn room(&self) -> core::result::Result<usize, Corrupt> {
        self.used().map(|used| self.data.size() - used)
    }

    /// Drops all that waits to be read, which also mends corrupt indices.
    pub fn discard(&self) {
        self.indices.store(0, self.indices.load(4).token());
    }

    /// The offset of `index`, and how many of `count` bytes lie between it and the ring's end.
    fn split(&self, index: u32, count: usize) -> (usize, usize) {
        let offset = index as usize % self.data.size();
        (offset, count.min(self.data.size() - offset))
    }

    /// Copies as many bytes as there are and as fit in `to`, and gives the index of the first.
    pub fn peek<'b>(
        &self,
        to: &'b mut [u8],
    ) -> core::result::Result<(u32, Tainted<&'b [u8]>), Corrupt> {
        let (consumer, used) = self.state()?;
        let count = used.min(to.len());
        let (offset, first) = self.split(consumer, count);
        let _ = self.data.read(offset, &mut to[..first]);
        let _ = self.data.read(0, &mut to[first..count]);
        Ok((consumer, Tainted::new(&to[..count])))
    }

    /// Drops the bytes before `index`. False if that is not among those that wait.
    pub fn consume_until(&self, index: u32) -> bool {
        let waits = |(consumer, used)| index.wrapping_sub(consumer) as usize <= used;
        let valid = self.state().is_ok_and(waits);
        if valid {
            self.indices.store(0, index);
        }
        valid
    }

    /// Takes as many bytes as there are and as fit in `to`.
    pub fn read<'b>(&self, to: &'b mut [u8]) -> core::result::Result<Tainted<&'b [u8]>, Corrupt> {
        let (consumer, bytes) = self.peek(to)?;
        self.indices.store(0, consumer.wrapping_add(bytes.len() as u32));
        Ok(bytes)
    }

    /// Adds as many bytes as there is room for, and returns how many.
    pub fn write(&self, from: &[u8]) -> core::result::Result<usize, Corrupt> {
        let (consumer, used) = self.state()?;
        let producer = consumer.wrapping_add(used as u32);
        let count = from.len().min(self.data.size() - used);
        let (offset, first) = self.split(producer, count);
        self.data.write(offset, &from[..first]);
        self.data.write(0, &from[first..count]);
        self.indices.store(4, producer.wrapping_add(count as u32));
        Ok(count)
    }
}

/// This domain's own connection to XenStore or the Console. Dropping it leaves the port open.
pub struct Client {
    pub page: Shared<'static>,
    pub rings: Rings<'static>,
    pub port: core::mem::ManuallyDrop<Port>,
}

impl Client {
    /// `ENODEV` if the domain was built without the ring.
    pub fn store() -> Result<Self> {
        Self::open(sys::HVM_PARAM_STORE_PFN, sys::HVM_PARAM_STORE_EVTCHN, Rings::store)
    }

    /// `ENODEV` if the domain was built without the ring.
    pub fn console() -> Result<Self> {
        Self::open(sys::HVM_PARAM_CONSOLE_PFN, sys::HVM_PARAM_CONSOLE_EVTCHN, Rings::console)
    }

    fn open(frame: u32, port: u32, rings: fn(Shared<'static>) -> Rings<'static>) -> Result<Self> {
        let frame = XEN.hvm_param(frame)? as usize;
        if frame == 0 {
            return Err(Errno::ENODEV);
        }
        // SAFETY: the builder reserves this page in the memory map, below 4 GiB.
        let page = unsafe { Shared::at(frame * xen_abi::PAGE_SIZE, 1) };
        let port = core::mem::ManuallyDrop::new(Port::adopt(XEN.hvm_param(port)? as u32)?);
        Ok(Self { page, rings: rings(page), port })
    }

    /// Sends all of `bytes`, waiting for room as long as it takes.
    pub fn send(&self, mut bytes: &[u8]) -> core::result::Result<(), Corrupt> {
        loop {
            bytes = &bytes[self.rings.to_service.write(bytes)?..];
            if bytes.is_empty() {
                self.port.notify();
                return Ok(());
            }
            self.port.notify_and_wait(None);
        }
    }

    /// Fills `to`, waiting as long as it takes.
    pub fn receive<'b>(
        &self,
        to: &'b mut [u8],
    ) -> core::result::Result<Tainted<&'b [u8]>, Corrupt> {
        let mut done = 0;
        while done < to.len() {
            match self.rings.to_client.read(&mut to[done..])?.len() {
                0 => _ = self.port.wait(None),
                count => {
                    done += count;
                    self.port.notify();
                }
            }
        }
        Ok(Tainted::new(to))
    }
}
