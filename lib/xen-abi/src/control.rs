//! The stock control calls that Xoar uses: domctl, sysctl, memory, FLASK and version.

use crate::{DomId, Errno, Hypercall, Result, Xen, sys, text};

pub type DomainConfig = sys::xen_domctl_createdomain;
type DomctlArgument = sys::xen_domctl__bindgen_ty_1;
type SysctlArgument = sys::xen_sysctl__bindgen_ty_1;

impl<H: Hypercall> Xen<H> {
    /// Returns Xen's answer. None of the commands below takes an address.
    fn domctl(
        &self,
        cmd: u32,
        domain: DomId,
        fill: impl FnOnce(&mut DomctlArgument),
    ) -> Result<sys::xen_domctl> {
        let interface_version = sys::XEN_DOMCTL_INTERFACE_VERSION;
        let mut op = sys::xen_domctl { cmd, interface_version, domain, ..Default::default() };
        fill(&mut op.u);
        // SAFETY: the structure lives across the call and holds no address.
        unsafe { self.raw(sys::__HYPERVISOR_domctl, [&raw mut op as usize, 0, 0]) }?;
        Ok(op)
    }

    /// Creates an empty, paused domain with the id `domid`, or with a free one if that is 0.
    pub fn create_domain(&self, domid: DomId, config: DomainConfig) -> Result<DomId> {
        Ok(self.domctl(sys::XEN_DOMCTL_createdomain, domid, |u| u.createdomain = config)?.domain)
    }

    pub fn destroy(&self, domid: DomId) -> Result<()> {
        self.domctl(sys::XEN_DOMCTL_destroydomain, domid, |_| ()).map(drop)
    }

    pub fn pause(&self, domid: DomId) -> Result<()> {
        self.domctl(sys::XEN_DOMCTL_pausedomain, domid, |_| ()).map(drop)
    }

    pub fn unpause(&self, domid: DomId) -> Result<()> {
        self.domctl(sys::XEN_DOMCTL_unpausedomain, domid, |_| ()).map(drop)
    }

    pub fn max_vcpus(&self, domid: DomId, max: u32) -> Result<()> {
        self.domctl(sys::XEN_DOMCTL_max_vcpus, domid, |u| u.max_vcpus.max = max).map(drop)
    }

    pub fn vcpu_info(&self, domid: DomId, vcpu: u32) -> Result<sys::xen_domctl_getvcpuinfo> {
        let op = self.domctl(sys::XEN_DOMCTL_getvcpuinfo, domid, |u| u.getvcpuinfo.vcpu = vcpu)?;
        // SAFETY: Xen answers in this member of the union.
        Ok(unsafe { op.u.getvcpuinfo })
    }

    /// Presses an HVM guest's ACPI power button.
    pub fn press_power_button(&self, domid: DomId) -> Result<()> {
        let press =
            |u: &mut DomctlArgument| u.sendtrigger.trigger = sys::XEN_DOMCTL_SENDTRIGGER_POWER;
        self.domctl(sys::XEN_DOMCTL_sendtrigger, domid, press).map(drop)
    }

    /// Puts the domain's wall clock and its RTC that far ahead of UTC.
    pub fn set_time_offset(&self, domid: DomId, seconds: i64) -> Result<()> {
        let set = |u: &mut DomctlArgument| u.settimeoffset.time_offset_seconds = seconds;
        self.domctl(sys::XEN_DOMCTL_settimeoffset, domid, set).map(drop)
    }

    /// Sets one of a domain's `HVM_PARAM_*`.
    pub fn set_hvm_param(&self, domid: DomId, index: u32, value: u64) -> Result<()> {
        let mut param = sys::xen_hvm_param { domid, pad: 0, index, value };
        // SAFETY: this is the command's structure, and it holds no address.
        unsafe { self.op(sys::__HYPERVISOR_hvm_op, sys::HVMOP_set_param, &mut param) }.map(drop)
    }

    /// Sets what the domain gets when it asks for its memory map: E820 entries.
    pub fn set_memory_map(&self, domid: DomId, entries: &[[u8; 20]]) -> Result<()> {
        let buffer = sys::__guest_handle_void { p: entries.as_ptr().cast_mut().cast() };
        let map = sys::xen_memory_map { nr_entries: entries.len() as u32, buffer };
        let mut request = sys::xen_foreign_memory_map { domid, map };
        // SAFETY: the one address is that of `entries`, with its length, and Xen only reads it.
        unsafe { self.op(sys::__HYPERVISOR_memory_op, sys::XENMEM_set_memory_map, &mut request) }
            .map(drop)
    }

    pub fn set_paging_mempool_size(&self, domid: DomId, bytes: u64) -> Result<()> {
        let command = sys::XEN_DOMCTL_set_paging_mempool_size;
        self.domctl(command, domid, |u| u.paging_mempool.size = bytes).map(drop)
    }

    /// Puts `2^order` pages at each of `frames`, in order. Returns how many extents it could.
    pub fn populate(&self, domid: DomId, frames: &mut [u64], order: u32) -> Result<usize> {
        self.populate_with(domid, frames, order, 0)
    }

    /// As [`Self::populate`], with `XENMEMF_*` flags.
    pub fn populate_with(
        &self,
        domid: DomId,
        frames: &mut [u64],
        order: u32,
        mem_flags: u32,
    ) -> Result<usize> {
        let mut request = sys::xen_memory_reservation {
            extent_start: sys::__guest_handle_xen_pfn_t { p: frames.as_mut_ptr() },
            nr_extents: frames.len() as u64,
            extent_order: order,
            mem_flags,
            domid,
        };
        // SAFETY: the one address is that of `frames`, with its length.
        unsafe { self.op(sys::__HYPERVISOR_memory_op, sys::XENMEM_populate_physmap, &mut request) }
    }

    /// Takes a page from a domain that is being built.
    pub fn release_frame(&self, domid: DomId, mut frame: u64) -> Result<()> {
        let extent_start = sys::__guest_handle_xen_pfn_t { p: &raw mut frame };
        let mut request = sys::xen_memory_reservation {
            extent_start,
            nr_extents: 1,
            domid,
            ..Default::default()
        };
        // SAFETY: the one address is that of `frame`.
        unsafe {
            self.op(sys::__HYPERVISOR_memory_op, sys::XENMEM_decrease_reservation, &mut request)
        }
        .map(drop)
    }

    /// The number by which FLASK knows a security context such as `system_u:system_r:guest_t`.
    pub fn context_to_sid(&self, context: &str) -> Result<u32> {
        let mut op = sys::xen_flask_op {
            cmd: sys::FLASK_CONTEXT_TO_SID,
            interface_version: sys::XEN_FLASK_INTERFACE_VERSION,
            ..Default::default()
        };
        let (size, p) = (context.len() as u32, context.as_ptr().cast_mut().cast());
        let context = sys::__guest_handle_char { p };
        op.u.sid_context = sys::xen_flask_sid_context { sid: 0, size, context };
        // SAFETY: Xen only reads the text, and answers in the same member of the union.
        unsafe {
            self.raw(sys::__HYPERVISOR_xsm_op, [&raw mut op as usize, 0, 0])?;
            Ok(op.u.sid_context.sid)
        }
    }

    /// # Safety
    /// The addresses in `u` are valid for `cmd`.
    unsafe fn sysctl(&self, cmd: u32, u: SysctlArgument) -> Result<SysctlArgument> {
        let interface_version = sys::XEN_SYSCTL_INTERFACE_VERSION;
        let mut op = sys::xen_sysctl { cmd, interface_version, u };
        // SAFETY: the structure lives across the call; the caller vouches for its content.
        unsafe { self.raw(sys::__HYPERVISOR_sysctl, [&raw mut op as usize, 0, 0]) }.map(|_| op.u)
    }

    pub fn physinfo(&self) -> Result<sys::xen_sysctl_physinfo> {
        // SAFETY: the command takes no address, and answers in this member of the union.
        unsafe { Ok(self.sysctl(sys::XEN_SYSCTL_physinfo, Default::default())?.physinfo) }
    }

    /// Reads Xen's log from `index` (0 at first) and moves that on. Returns the number of bytes.
    pub fn read_console(&self, index: &mut u32, to: &mut [u8]) -> Result<usize> {
        // In Linux, Xen cannot write to a page that the process has not written to yet.
        to.fill(0);
        let readconsole = sys::xen_sysctl_readconsole {
            incremental: 1,
            index: *index,
            buffer: sys::__guest_handle_char { p: to.as_mut_ptr().cast() },
            count: u32::try_from(to.len()).map_err(|_| Errno::E2BIG)?,
            ..Default::default()
        };
        let request = SysctlArgument { readconsole };
        // SAFETY: the one address is that of `to`, with its length; the answer is in this member.
        let answer = unsafe { self.sysctl(sys::XEN_SYSCTL_readconsole, request)?.readconsole };
        *index = answer.index;
        Ok(answer.count as usize)
    }

    /// Xen's major and minor version.
    pub fn version(&self) -> Result<(u16, u16)> {
        let args = [sys::XENVER_version as usize, 0, 0];
        // SAFETY: the command has no argument.
        let version = unsafe { self.raw(sys::__HYPERVISOR_xen_version, args) }?;
        Ok(((version >> 16) as u16, version as u16))
    }

    /// The text of `XENVER_extraversion`, `_capabilities`, `_changeset` or `_commandline`.
    pub fn version_text<'a>(&self, which: u32, to: &'a mut [i8; 1024]) -> Result<&'a str> {
        let texts = [
            sys::XENVER_extraversion,
            sys::XENVER_capabilities,
            sys::XENVER_changeset,
            sys::XENVER_commandline,
        ];
        if !texts.contains(&which) {
            return Err(Errno::EINVAL);
        }
        to.fill(0);
        // SAFETY: each of these commands writes at most 1024 bytes.
        unsafe { self.op(sys::__HYPERVISOR_xen_version, which, to) }?;
        Ok(text::read(to))
    }

    /// One of the caller's own `HVM_PARAM_*`.
    pub fn hvm_param(&self, index: u32) -> Result<u64> {
        let mut param = sys::xen_hvm_param { domid: crate::DOMID_SELF, pad: 0, index, value: 0 };
        // SAFETY: this is the command's structure, and it holds no address.
        unsafe { self.op(sys::__HYPERVISOR_hvm_op, sys::HVMOP_get_param, &mut param) }?;
        Ok(param.value)
    }
}
