//! Emulates a range of an HVM guest's physical addresses, beside QEMU: Xen's I/O request server.
//!
//! Only a QemuVM may do this, and only for its own guest. Xen writes the requests and keeps each
//! within the range. The guest chooses their addresses, sizes and data.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use xen_abi::{PAGE_SIZE, sys};
use zerocopy::{FromBytes, IntoBytes};

use crate::memory::Mapping;
use crate::{EmulatedGuest, EventChannel, Poller, SharedPages, device};

const MMAP_RESOURCE: u64 = device::request(b'P', 7, 32);
/// The frame of a server's resource that has a request for each vCPU.
const REQUESTS_FRAME: u64 = 1;

/// `struct ioreq`, whose bit fields are in `flags`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Request {
    address: u64,
    data: u64,
    count: u32,
    size: u32,
    port: u32,
    flags: u32,
}

const STATE: u32 = 0xf << 16;
/// `data` is an address in the guest's memory, as for a string instruction.
const DATA_IS_ADDRESS: u32 = 1 << 20;
const IS_READ: u32 = 1 << 21;
const DESCENDS: u32 = 1 << 22;
const TYPE_SHIFT: u32 = 24;

/// What answers for the range. Offsets count from its start, and lie within it.
pub trait MemoryDevice {
    fn read(&mut self, offset: usize) -> u8;
    fn write(&mut self, offset: usize, byte: u8) -> Result<()>;
}

pub struct IoServer {
    guest: EmulatedGuest,
    range: Range<u64>,
    requests: SharedPages,
    /// There is one for each of the guest's vCPUs.
    ports: Vec<EventChannel>,
}

impl IoServer {
    /// From here on, a vCPU that touches the range waits for [`Self::serve`].
    pub fn claim(guest: EmulatedGuest, range: Range<u64>) -> Result<Self> {
        let create = sys::xen_dm_op_create_ioreq_server::default();
        let id = guest.dm_op(sys::XEN_DMOP_create_ioreq_server, create)?.id;

        let mapping = Mapping::of_device(&guest.privcmd, 0, 1)?;
        // struct privcmd_mmap_resource: domain, type, server, first frame, count and address.
        let mut resource = [
            u64::from(guest.id) | u64::from(sys::XENMEM_resource_ioreq_server) << 32,
            u64::from(id) | REQUESTS_FRAME << 32,
            1,
            mapping.start as u64,
        ];
        // SAFETY: the request fills the one page of the mapping, to which nothing refers yet.
        unsafe { device::ioctl(&guest.privcmd, MMAP_RESOURCE, &mut resource) }
            .context("cannot map the guest's I/O requests")?;
        let requests = SharedPages { mapping };

        let (type_, start, end) = (sys::XEN_DMOP_IO_RANGE_MEMORY, range.start, range.end - 1);
        let claimed = sys::xen_dm_op_ioreq_server_range { id, pad: 0, type_, start, end };
        guest.dm_op(sys::XEN_DMOP_map_io_range_to_ioreq_server, claimed)?;
        let enabled = sys::xen_dm_op_set_ioreq_server_state { id, enabled: 1, pad: 0 };
        guest.dm_op(sys::XEN_DMOP_set_ioreq_server_state, enabled)?;

        let offered = (0..PAGE_SIZE / size_of::<Request>()).map(|vcpu| read(&requests, vcpu).port);
        let ports = offered.take_while(|port| *port != 0);
        let ports = ports.map(|port| EventChannel::bind(guest.id, port)).collect::<Result<_>>()?;
        Ok(Self { guest, range, requests, ports })
    }

    pub fn serve(&self, device: &Mutex<impl MemoryDevice>) -> Result<Infallible> {
        let poller = Poller::new()?;
        (0..).zip(&self.ports).try_for_each(|(vcpu, port)| poller.add(port, vcpu))?;
        loop {
            for vcpu in poller.wait(None)? {
                self.answer(
                    vcpu as usize,
                    &mut *device.lock().unwrap_or_else(PoisonError::into_inner),
                )?;
            }
        }
    }

    fn answer(&self, vcpu: usize, device: &mut impl MemoryDevice) -> Result<()> {
        let (port, slot) = (&self.ports[vcpu], vcpu * size_of::<Request>());
        let flags_at = slot + std::mem::offset_of!(Request, flags);
        port.clear()?;
        if self.requests.load_u32(flags_at).token() & STATE != sys::STATE_IOREQ_READY << 16 {
            return Ok(());
        }
        let request = read(&self.requests, vcpu);
        // Xen also tells every server when the guest gives memory back, and none is mapped here.
        if request.flags >> TYPE_SHIFT == sys::IOREQ_TYPE_COPY {
            let data = self.access(request, device)?;
            self.requests.write(slot + std::mem::offset_of!(Request, data), &data.to_le_bytes());
        }
        self.requests.store_u32(flags_at, request.flags & !STATE | sys::STATE_IORESP_READY << 16);
        Ok(port.notify()?)
    }

    /// Returns the request's new `data`.
    fn access(&self, request: Request, device: &mut impl MemoryDevice) -> Result<u64> {
        let Request { address, data, count, size, flags, .. } = request;
        let length = u64::from(count) * u64::from(size);
        let below = if flags & DESCENDS != 0 { length.saturating_sub(size.into()) } else { 0 };
        let (first, room) = (address.wrapping_sub(below), self.range.end - self.range.start);
        let offset = first.wrapping_sub(self.range.start);
        ensure!(offset <= room && length <= room - offset, "an I/O request is out of range");
        let (offsets, is_read) = (offset as usize.., flags & IS_READ != 0);
        let mut transfer = |bytes: &mut [u8]| {
            bytes.iter_mut().zip(offsets.clone()).try_for_each(|(byte, offset)| match is_read {
                true => {
                    *byte = device.read(offset);
                    Ok(())
                }
                false => device.write(offset, *byte),
            })
        };

        if flags & DATA_IS_ADDRESS == 0 {
            // A write may repeat its value, as `rep stos` does.
            let mut value = data.to_le_bytes();
            let size = value.len().min(size as usize);
            let mut bytes = value[..size].repeat(count as usize);
            transfer(&mut bytes)?;
            value.iter_mut().zip(bytes).for_each(|(byte, new)| *byte = new);
            return Ok(u64::from_le_bytes(value));
        }
        let (start, mut bytes) = (data.wrapping_sub(below), vec![0; length as usize]);
        // As on a PC, an access to where the guest has no memory has no effect.
        if let Ok(pages) = self.guest.map(start, bytes.len()) {
            pages.copy_out(start as usize % PAGE_SIZE, &mut bytes);
            transfer(&mut bytes)?;
            if is_read {
                self.guest.write(start, &bytes)?;
            }
        }
        Ok(data)
    }
}

fn read(requests: &SharedPages, vcpu: usize) -> Request {
    let mut bytes = [0; size_of::<Request>()];
    requests.copy_out(vcpu * bytes.len(), &mut bytes);
    zerocopy::transmute!(bytes)
}
