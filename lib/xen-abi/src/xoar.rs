//! The operations of `xoar.h`, one method each. Those of moves are in `moves.rs`.

use crate::sys::{self, xen_xoar_pci_device};
use crate::{
    Denial, DomId, Errno, HostInfo, Hypercall, Identity, Info, KeptImage, Record, Result, Sbdf,
    Xen, text,
};

pub type Schedule = sys::xen_xoar_schedule;
pub type Seal = sys::xen_xoar_seal;

impl<H: Hypercall> Xen<H> {
    /// Not public, because each caller must pair `command` with its own structure.
    pub(crate) fn xoar<T>(&self, command: u32, argument: &mut T) -> Result<usize> {
        // SAFETY: its callers pass the type that xoar.h gives for the command, and the
        // addresses in it are those of buffers that they borrow.
        unsafe { self.op(sys::__HYPERVISOR_xoar_op, command, argument) }
    }

    pub(crate) fn tell<T>(&self, command: u32, mut argument: T) -> Result<()> {
        self.xoar(command, &mut argument).map(drop)
    }

    pub(crate) fn ask<T>(&self, command: u32, mut argument: T) -> Result<T> {
        self.xoar(command, &mut argument).map(|_| argument)
    }

    pub(crate) fn act_on(&self, command: u32, domid: DomId) -> Result<()> {
        self.tell(command, sys::xen_xoar_target { domid, pad: 0 })
    }

    pub fn describe(&self, domid: DomId, identity: &Identity) -> Result<()> {
        let identity = *identity;
        self.tell(sys::XOAR_describe, sys::xen_xoar_describe { domid, pad: [0; 3], identity })
    }

    /// Writes `bytes`, of any length, at a physical address of a domain that is not sealed.
    pub fn copy_in(&self, domid: DomId, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the slice is readable.
        unsafe { self.copy_in_raw(domid, address, bytes.as_ptr(), bytes.len()) }
    }

    /// As [`Self::copy_in`], from memory that another domain may be writing.
    ///
    /// # Safety
    /// `size` bytes at `source` may be disclosed to the domain.
    pub unsafe fn copy_in_raw(
        &self,
        domid: DomId,
        address: u64,
        source: *const u8,
        size: usize,
    ) -> Result<()> {
        let most = sys::XOAR_COPY_MAX as usize;
        (0..size).step_by(most).try_for_each(|done| {
            let copy = sys::xen_xoar_copy_in {
                domid,
                pad: 0,
                size: most.min(size - done) as u32,
                source: source as u64 + done as u64,
                guest_address: address + done as u64,
            };
            self.tell(sys::XOAR_copy_in, copy)
        })
    }

    pub fn keep_image(&self, image: KeptImage, bytes: &[u8]) -> Result<()> {
        let size = bytes.len().try_into().map_err(|_| Errno::E2BIG)?;
        let (index, buffer) = (image as u32, bytes.as_ptr() as u64);
        self.tell(
            sys::XOAR_keep_image,
            sys::xen_xoar_image { index, offset: 0, size, pad: 0, buffer },
        )
    }

    /// Fills `to`, and returns the size of the whole image.
    pub fn read_image(&self, image: KeptImage, offset: u32, to: &mut [u8]) -> Result<usize> {
        let size = to.len().try_into().map_err(|_| Errno::E2BIG)?;
        let (index, buffer) = (image as u32, to.as_mut_ptr() as u64);
        let mut read = sys::xen_xoar_image { index, offset, size, pad: 0, buffer };
        self.xoar(sys::XOAR_read_image, &mut read)
    }

    pub fn seal(&self, seal: Seal) -> Result<()> {
        self.tell(sys::XOAR_seal, seal)
    }

    pub fn delegate(&self, service: DomId, toolstack: DomId) -> Result<()> {
        self.tell(sys::XOAR_delegate, sys::xen_xoar_delegate { service, toolstack })
    }

    /// `flags` is 0 or `XOAR_LINK_service_grants`; `group` is "" for an untagged client.
    pub fn link(&self, client: DomId, service: DomId, flags: u32, group: &str) -> Result<()> {
        let group = text::field(group)?;
        self.tell(sys::XOAR_link, sys::xen_xoar_link { client, service, flags, group })
    }

    pub fn unlink(&self, client: DomId, service: DomId) -> Result<()> {
        self.tell(sys::XOAR_unlink, sys::xen_xoar_link { client, service, ..Default::default() })
    }

    pub fn rename(&self, domid: DomId, name: &str) -> Result<()> {
        let name = text::field(name)?;
        self.tell(sys::XOAR_rename, sys::xen_xoar_rename { domid, pad: 0, name })
    }

    /// Has Xen record its owner's word on a guest. `kind` is `XOAR_AUDIT_manifest` or `_verdict`.
    pub fn note_guest(&self, domid: DomId, kind: u32, detail: &str, hash: [u8; 32]) -> Result<()> {
        let (kind, detail) = (kind as u16, text::field(detail)?);
        self.tell(sys::XOAR_note_guest, sys::xen_xoar_note_guest { domid, kind, hash, detail })
    }

    /// Has Xen record a Toolstack's verdict on a guest of its own that has ended.
    pub fn note_verdict(&self, guest: &str, detail: &str, hash: [u8; 32]) -> Result<()> {
        let (name, detail) = (text::field(guest)?, text::field(detail)?);
        self.tell(sys::XOAR_note_verdict, sys::xen_xoar_note_verdict { hash, name, detail })
    }

    pub fn resize(&self, domid: DomId, pages: u32) -> Result<()> {
        self.tell(sys::XOAR_resize, sys::xen_xoar_resize { domid, pad: 0, pages })
    }

    pub fn schedule(&self, domid: DomId, vcpu: u16) -> Result<Schedule> {
        self.ask(sys::XOAR_get_schedule, Schedule { domid, vcpu, ..Default::default() })
    }

    pub fn set_schedule(&self, schedule: Schedule) -> Result<()> {
        self.tell(sys::XOAR_set_schedule, schedule)
    }

    pub fn info(&self, domid: DomId) -> Result<Info> {
        self.ask(sys::XOAR_info, Info { domid, ..Default::default() })
    }

    /// The first domain in the caller's view whose id is `domid` or higher.
    pub fn next(&self, domid: DomId) -> Result<Option<Info>> {
        match self.ask(sys::XOAR_next, Info { domid, ..Default::default() }) {
            Err(Errno::ESRCH | Errno::ENOENT) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Every domain in the caller's view, itself included, by rising id. Ends after an error.
    pub fn domains(&self) -> impl Iterator<Item = Result<Info>> {
        let mut from = Some(0);
        core::iter::from_fn(move || {
            let found = self.next(from.take()?).transpose()?;
            let after = found.as_ref().ok().map(|info| info.domid + 1);
            from = after.filter(|domid| *domid < crate::DOMID_FIRST_RESERVED);
            Some(found)
        })
    }

    /// The domains that `VIRQ_DOM_EXC` was raised for since the last call. Ends after an error.
    pub fn take_changed(&self) -> impl Iterator<Item = Result<DomId>> {
        let (mut batch, mut given, mut more) = (sys::xen_xoar_changed::default(), 0, true);
        core::iter::from_fn(move || {
            if given == batch.nr && core::mem::take(&mut more) {
                batch = match self.ask(sys::XOAR_changed, batch) {
                    Ok(batch) => batch,
                    Err(errno) => return Some(Err(errno)),
                };
                (given, more) = (0, usize::from(batch.nr) == batch.domids.len());
            }
            let domid = *batch.domids[..batch.nr.into()].get(usize::from(given))?;
            given += 1;
            Some(Ok(domid))
        })
    }

    /// Whether one of two clients of a backend is the other's QemuVM.
    pub fn are_one_machine(&self, a: DomId, b: DomId) -> bool {
        let uses = |guest, qemu| self.info(guest).is_ok_and(|info| info.links().contains(&qemu));
        uses(a, b) || uses(b, a)
    }

    pub fn denials(&self, domid: DomId) -> Result<impl Iterator<Item = Denial> + use<H>> {
        let query = sys::xen_xoar_denials { domid, ..Default::default() };
        let answer = self.ask(sys::XOAR_denials, query)?;
        Ok(answer.denials.into_iter().take(answer.nr.into()))
    }

    pub fn host(&self) -> Result<HostInfo> {
        self.ask(sys::XOAR_host, HostInfo::default())
    }

    pub fn pci_device(&self, index: u32) -> Result<Option<xen_xoar_pci_device>> {
        match self.ask(sys::XOAR_pci_list, xen_xoar_pci_device { index, ..Default::default() }) {
            Err(Errno::ENOENT) => Ok(None),
            other => other.map(Some),
        }
    }

    /// `flags` are `XOAR_PCI_*`.
    pub fn pci_assign(&self, domid: DomId, device: Sbdf, flags: u32) -> Result<()> {
        let (flags, sbdf) = (flags as u16, device.0);
        self.tell(sys::XOAR_pci_assign, sys::xen_xoar_pci_assign { domid, flags, sbdf })
    }

    /// Takes the two sleep types of ACPI's `\_S5`. Returns only on failure.
    pub fn retire(&self, s5: Option<[u8; 2]>) -> Result<()> {
        let ([s5_type_a, s5_type_b], has_s5) = (s5.unwrap_or_default(), s5.is_some().into());
        self.tell(sys::XOAR_retire, sys::xen_xoar_retire { has_s5, s5_type_a, s5_type_b, pad: 0 })
    }

    /// Takes `SHUTDOWN_poweroff` or `SHUTDOWN_reboot`. Returns only on failure.
    pub fn power(&self, reason: u32) -> Result<()> {
        self.tell(sys::XOAR_power, sys::xen_xoar_power { reason })
    }

    pub fn set_clock(&self, wallclock_ns: u64) -> Result<()> {
        self.tell(sys::XOAR_set_clock, sys::xen_xoar_set_clock { wallclock_ns })
    }

    /// Exempts pages from rollback, as `XOAR_EXEMPT_*`.
    ///
    /// # Safety
    /// Nothing relies on those pages agreeing with the rest of memory after a rollback.
    pub unsafe fn exempt(&self, address: *const u8, pages: u32, kind: u32) -> Result<()> {
        self.tell(sys::XOAR_exempt, sys::xen_xoar_exempt { address: address as u64, pages, kind })
    }

    /// Returns 0, and again with the restart count after each rollback.
    pub fn snapshot(&self) -> Result<u32> {
        // SAFETY: the operation has no argument.
        unsafe { self.raw(sys::__HYPERVISOR_xoar_op, [sys::XOAR_snapshot as usize, 0, 0]) }
            .map(|count| count as u32)
    }

    pub fn rollback(&self, domid: DomId) -> Result<()> {
        self.act_on(sys::XOAR_rollback, domid)
    }

    pub fn hold(&self, domid: DomId) -> Result<()> {
        self.act_on(sys::XOAR_hold, domid)
    }

    pub fn release(&self, domid: DomId) -> Result<()> {
        self.act_on(sys::XOAR_release, domid)
    }

    pub fn store_ack(&self, domid: DomId) -> Result<()> {
        self.act_on(sys::XOAR_store_ack, domid)
    }

    pub fn upgrade(&self, upgrade: sys::xen_xoar_upgrade) -> Result<()> {
        self.tell(sys::XOAR_upgrade, upgrade)
    }

    pub fn commit(&self, domid: DomId) -> Result<()> {
        self.act_on(sys::XOAR_commit, domid)
    }

    /// Lets Xen forget the records up to `acknowledged`, and reads the oldest that remain.
    pub fn audit_read<'a>(&self, acknowledged: u64, to: &'a mut [Record]) -> Result<&'a [Record]> {
        // In Linux, Xen cannot write to a page that the process has not written to yet.
        to.fill(Record::default());
        let (records, capacity) = (to.as_mut_ptr() as u64, to.len() as u32);
        let mut read = sys::xen_xoar_audit_read { acknowledged, records, capacity, pad: 0 };
        Ok(&to[..self.xoar(sys::XOAR_audit_read, &mut read)?])
    }

    pub fn audit_note(&self, kind: u32, detail: &str) -> Result<()> {
        let detail = text::field(detail)?;
        self.tell(sys::XOAR_audit_note, sys::xen_xoar_audit_note { kind, detail })
    }
}
