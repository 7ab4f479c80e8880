//! The hypercalls that make a domain: create it, give it memory, load it, seal it.

use core::ops::Range;

use tainted::Tainted;
use xen_abi::{Class, DomId, DomainConfig, Errno, Hypercall, Identity, Seal, Xen, sys};

use crate::{Error, Kernel, Layout, MAX_VCPUS, PAGE, PAGES_PER_MIB, Platform, acpi, hvm};

/// Xen lets a domain other than the boot domain ask for 2 MiB at a time.
const LARGE_ORDER: u32 = 9;
/// Xen does not clear the memory that it hands out.
static ZEROES: [u8; 0x1_0000] = [0; _];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Kernel,
    Module,
    /// Only beside a first.
    SecondModule,
}

const MODULES: [Part; 2] = [Part::Module, Part::SecondModule];

/// Where a kernel and its modules come from. No call reaches past the end of one.
pub trait Images {
    fn size(&self, part: Part) -> u64;
    /// Fills `to`, which has at most 8 KiB.
    fn read_kernel<'a>(
        &mut self,
        offset: u64,
        to: &'a mut [u8],
    ) -> Result<Tainted<&'a [u8]>, Error>;
    /// Copies the bytes in `range` to `address` in the domain.
    fn copy_in(
        &mut self,
        part: Part,
        range: Range<u64>,
        domid: DomId,
        address: u64,
    ) -> Result<(), Error>;
}

/// What a domain is created as.
pub struct Machine {
    /// The id that it must have, or 0 for any.
    pub domid: DomId,
    /// Its FLASK security id.
    pub sid: u32,
    pub identity: Identity,
    pub vcpus: u32,
    pub platform: Platform,
    /// Whether PCI devices will be assigned to it.
    pub devices: bool,
}

#[derive(Clone, Copy)]
pub struct Rings {
    pub store: bool,
    pub console: bool,
}

/// Creates and describes a paused domain with no memory. On failure nothing is left.
pub fn create(xen: &Xen<impl Hypercall>, machine: &Machine) -> Result<DomId, Error> {
    let Machine { identity, vcpus, platform, devices, .. } = *machine;
    if !(1..=MAX_VCPUS).contains(&vcpus) {
        return Err(Error::Vcpus);
    }
    let is = |class: Class| identity.vm_class == class as u8;
    // Enough to map every page singly, twice over, and the grants in its holes. A QemuVM also maps
    // its guest, which is up to 64 times its size.
    let pages_per_table = if is(Class::Qemu) { 7 } else { 256 };
    let pool = 256 + 16 * u64::from(vcpus) + u64::from(identity.memory_pages) / pages_per_table;
    let free = xen.host().map_err(Error::Create)?.free_pages;
    if free < u64::from(identity.memory_pages) + pool {
        return Err(host_memory(free));
    }
    let guest = is(Class::Guest) || is(Class::Qemu);
    let if_devices = |flag| if devices { flag } else { 0 };
    let emulation_flags = match platform {
        Platform::Hvm => sys::XEN_X86_EMU_ALL & !sys::XEN_X86_EMU_VPCI,
        _ => sys::XEN_X86_EMU_LAPIC | if_devices(sys::XEN_X86_EMU_VPCI),
    };
    let config = DomainConfig {
        ssidref: machine.sid,
        flags: sys::XEN_DOMCTL_CDF_hvm
            | sys::XEN_DOMCTL_CDF_hap
            | if_devices(sys::XEN_DOMCTL_CDF_iommu),
        max_vcpus: vcpus,
        max_evtchn_port: if guest { 1023 } else { 4095 },
        max_grant_frames: 64,
        max_maptrack_frames: if guest { 1 } else { 1024 },
        grant_opts: 1, // The highest version of the grant table.
        arch: sys::xen_arch_domainconfig { emulation_flags, misc_flags: 0 },
        ..Default::default()
    };
    let refusal = |errno| match errno {
        Errno::ENOMEM => host_memory(free),
        Errno::EEXIST => Error::NameTaken,
        Errno::EDQUOT => Error::OverLimit,
        Errno::ENOBUFS => Error::AuditFull,
        _ => Error::Create(errno),
    };
    let domid = xen.create_domain(machine.domid, config).map_err(refusal)?;
    xen.describe(domid, &identity)
        .and_then(|()| xen.set_paging_mempool_size(domid, pool * PAGE))
        .and_then(|()| xen.max_vcpus(domid, vcpus))
        .inspect_err(|_| _ = xen.destroy(domid))
        .map_err(refusal)?;
    Ok(domid)
}

fn host_memory(free_pages: u64) -> Error {
    let usable = (free_pages - free_pages / 256).saturating_sub(512);
    Error::HostMemory((usable / u64::from(PAGES_PER_MIB)) as u32)
}

/// A domain's content, checked before any domain exists.
pub struct Blueprint {
    pub kernel: Kernel,
    pub layout: Layout,
    start_info: [u8; PAGE as usize],
    vcpus: u32,
}

impl Blueprint {
    pub fn new(
        images: &mut impl Images,
        platform: Platform,
        memory_mib: u32,
        vcpus: u32,
        command_line: &[u8],
    ) -> Result<Self, Error> {
        if !(1..=MAX_VCPUS).contains(&vcpus) {
            return Err(Error::Vcpus);
        }
        let kernel = Kernel::read(images, platform)?;
        let modules = MODULES.map(|part| images.size(part));
        let layout = Layout::new(platform, memory_mib, kernel.end(), modules)?;
        Ok(Self { start_info: layout.start_info_page(command_line)?, kernel, layout, vcpus })
    }

    /// Gives a new domain its memory and empty rings: in large pages while the host has them.
    pub fn populate(&self, xen: &Xen<impl Hypercall>, domid: DomId) -> Result<(), Error> {
        let free = xen.host().map_err(Error::Load)?.free_pages;
        for ram in self.layout.memory() {
            let (mut next, end) = (ram.start / PAGE, ram.end / PAGE);
            for order in [LARGE_ORDER, 0] {
                loop {
                    let mut frames: [u64; 512] =
                        core::array::from_fn(|i| next + ((i as u64) << order));
                    let frames = &mut frames[..((end - next) >> order).min(512) as usize];
                    if frames.is_empty() {
                        break;
                    }
                    let done = xen.populate(domid, frames, order).map_err(Error::Load)?;
                    next += (done as u64) << order;
                    if done < frames.len() {
                        break;
                    }
                }
            }
            if next < end {
                return Err(host_memory(free));
            }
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
            Platform::Hvm => xen.copy_in(domid, hvm::ADDRESS, &hvm::info_table(layout, self.vcpus)),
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
