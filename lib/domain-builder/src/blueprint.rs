//! Gives a domain its memory and its content, and seals it. Trusts a checked [`Kernel`].

use core::ops::Range;

use xen_abi::{DomId, Errno, Hypercall, Seal, Xen, sys};

use crate::elf::Kernel;
use crate::error::Error;
use crate::images::{Images, Part};
use crate::layout::Layout;
use crate::machine::{check_size, host_memory, pool_pages, populate};
use crate::platform::{Headroom, PAGE, Platform};
use crate::{acpi, hvm};

/// Xen does not clear the memory that it hands out.
static ZEROES: [u8; 0x1_0000] = [0; _];

const MODULES: [Part; 2] = [Part::Module, Part::SecondModule];

#[derive(Clone, Copy)]
pub struct Rings {
    pub store: bool,
    pub console: bool,
}

/// A domain's content, checked before any domain exists.
pub struct Blueprint {
    pub kernel: Kernel,
    pub layout: Layout,
    start_info: [u8; PAGE as usize],
    vcpus: u32,
    headroom: Headroom,
}

impl Blueprint {
    pub fn new(
        images: &mut impl Images,
        platform: Platform,
        memory_mib: u32,
        vcpus: u32,
        command_line: &[u8],
    ) -> Result<Self, Error> {
        Self::with_headroom(images, platform, memory_mib, vcpus, Headroom::default(), command_line)
    }

    /// `vcpus` includes the headroom, and `memory_mib` does not.
    pub fn with_headroom(
        images: &mut impl Images,
        platform: Platform,
        memory_mib: u32,
        vcpus: u32,
        headroom: Headroom,
        command_line: &[u8],
    ) -> Result<Self, Error> {
        check_size(memory_mib, vcpus, headroom)?;
        let kernel = Kernel::read(images, platform)?;
        let modules = MODULES.map(|part| images.size(part));
        // The content must fit in the memory that it has.
        Layout::new(platform, memory_mib, kernel.end(), modules)?;
        let layout =
            Layout::new(platform, memory_mib + headroom.memory_mib, kernel.end(), modules)?;
        let start_info = layout.start_info_page(command_line)?;
        Ok(Self { start_info, kernel, layout, vcpus, headroom })
    }

    /// Gives a new domain its memory and empty rings.
    pub fn populate(&self, xen: &Xen<impl Hypercall>, domid: DomId) -> Result<(), Error> {
        let free = xen.host().map_err(Error::Load)?.free_pages;
        let mut flags = 0;
        if self.headroom.memory_mib > 0 {
            let bytes: u64 = self.layout.memory().iter().map(|ram| ram.end - ram.start).sum();
            let pool = pool_pages(bytes / PAGE, self.vcpus, false);
            xen.set_paging_mempool_size(domid, pool * PAGE).map_err(|_| host_memory(free))?;
            flags = sys::XENMEMF_populate_on_demand;
        }
        for ram in self.layout.memory() {
            populate(xen, domid, ram.start / PAGE..ram.end / PAGE, flags, free)?;
        }
        zero(xen, domid, self.layout.store..self.layout.console + PAGE)
    }

    /// For boot loaders and firmware, which ask Xen and do not read the start info.
    pub fn set_memory_map(&self, xen: &Xen<impl Hypercall>, domid: DomId) -> Result<(), Error> {
        let (entries, count) = self.layout.memory_map();
        xen.set_memory_map(domid, &entries[..count]).map_err(Error::Load)
    }

    /// Writes the kernel, its modules, the start info and the tables that describe the machine.
    pub fn load(
        &self,
        xen: &Xen<impl Hypercall>,
        domid: DomId,
        images: &mut impl Images,
    ) -> Result<(), Error> {
        let layout = &self.layout;
        for segment in self.kernel.segments() {
            let (address, size) = (segment.address, segment.file_size);
            if size > 0 {
                images.copy_in(
                    Part::Kernel,
                    segment.offset..segment.offset + size,
                    domid,
                    address,
                )?;
            }
            zero(xen, domid, address + size..address + segment.memory_size)?;
        }
        for (part, place) in MODULES.into_iter().zip(&layout.modules) {
            images.copy_in(part, 0..images.size(part), domid, place.start)?;
        }
        xen.copy_in(domid, layout.start_info, &self.start_info).map_err(Error::Load)?;
        match layout.platform {
            Platform::Hvm => xen.copy_in(
                domid,
                hvm::ADDRESS,
                &hvm::info_table(layout, self.vcpus, self.headroom.vcpus),
            ),
            _ => xen.copy_in(domid, layout.acpi, &acpi::tables(layout.acpi, self.vcpus)),
        }
        .map_err(Error::Load)
    }

    pub fn seal(&self, xen: &Xen<impl Hypercall>, domid: DomId, rings: Rings) -> Result<(), Error> {
        let frame = |wanted: bool, address: u64| if wanted { (address / PAGE) as u32 } else { 0 };
        let seal = Seal {
            domid,
            entry: self.kernel.entry,
            start_info: self.layout.start_info as u32,
            store_gfn: frame(rings.store, self.layout.store),
            console_gfn: frame(rings.console, self.layout.console),
            ..Default::default()
        };
        xen.seal(seal).map_err(|errno| match errno {
            Errno::ENOBUFS => Error::AuditFull,
            _ => Error::Seal(errno),
        })
    }
}

fn zero(xen: &Xen<impl Hypercall>, domid: DomId, range: Range<u64>) -> Result<(), Error> {
    range.clone().step_by(ZEROES.len()).try_for_each(|address| {
        let size = ZEROES.len().min((range.end - address) as usize);
        xen.copy_in(domid, address, &ZEROES[..size]).map_err(Error::Load)
    })
}
