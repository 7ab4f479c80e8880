//! Builds one VM of the plan. Trusts the plan and the archive.

use alloc::format;
use core::ops::Range;

use domain_builder::{Blueprint, Images, Machine, PAGES_PER_MIB, Part, Platform, Rings};
use host_plan::{Archive, Class, Vm};
use nanos::{DomId, Tainted, XEN};
use xen_abi::{DOMID_INVALID, Identity, sys, text};

use crate::error::{Error, cannot};

pub fn create(domid: DomId, vm: &Vm) -> Result<(), Error> {
    let identity = Identity {
        name: text::field(&vm.name).map_err(cannot("name", &vm.name))?,
        version: text::field(&vm.version).map_err(cannot("record the version of", &vm.name))?,
        image_hash: vm.image_hash,
        memory_pages: vm.memory_mib.saturating_mul(PAGES_PER_MIB),
        policy_ms: vm.policy_ms,
        max_guest_pages: vm.max_guest_mib.saturating_mul(PAGES_PER_MIB),
        max_guests: vm.max_guests,
        owner: DOMID_INVALID,
        vm_class: vm.class as u8,
        policy: vm.policy as u8,
        flags: if vm.host { sys::XOAR_FLAG_host } else { 0 },
    };
    let machine = Machine {
        uuid: [0; 16],
        domid,
        sid: sid(&vm.context)?,
        identity,
        vcpus: vm.vcpus,
        platform: Platform::Pvh,
        devices: vm.devices,
    };
    domain_builder::create(&XEN, &machine)
        .map(drop)
        .map_err(|error| Error::Build(vm.name.clone(), error))
}

/// Gives the VM its memory and content, and seals it.
pub fn fill(archive: &Archive, domid: DomId, vm: &Vm) -> Result<(), Error> {
    let plan = &archive.plan;
    let has = |class| plan.vms.iter().any(|vm| vm.class == class);
    let command_line = match vm.class {
        Class::Builder => {
            let (guest, console) = (sid(&plan.guest_context)?, u8::from(has(Class::Console)));
            let qemu = plan.qemu.as_ref().map(|qemu| sid(&qemu.context)).transpose()?;
            let qemu = qemu.map(|sid| format!(" qemu_sid={sid}")).unwrap_or_default();
            let [outgoing, incoming] = plan.movers.contexts.each_ref().map(|context| sid(context));
            let movers = format!("mover_out_sid={} mover_in_sid={}", outgoing?, incoming?);
            let guests = format!("guest_sid={guest} private_sid={}", sid(&plan.private_context)?);
            format!("{} {guests}{qemu} {movers} console={console}", vm.command_line)
        }
        _ => vm.command_line.clone(),
    };
    let module = match vm.module {
        Some(module) => archive.image(module)?,
        None => &[],
    };
    let mut images = InMemory { kernel: archive.image(vm.kernel)?, module, settings: &vm.settings };
    let rings = Rings {
        store: vm.has_rings() && has(Class::XenstoreState),
        console: vm.has_rings() && has(Class::Console),
    };
    Blueprint::new(&mut images, Platform::Pvh, vm.memory_mib, vm.vcpus, command_line.as_bytes())
        .and_then(|blueprint| {
            blueprint.populate(&XEN, domid)?;
            blueprint.load(&XEN, domid, &mut images)?;
            blueprint.seal(&XEN, domid, rings)
        })
        .map_err(|error| Error::Build(vm.name.clone(), error))
}

fn sid(context: &str) -> Result<u32, Error> {
    XEN.context_to_sid(context).map_err(cannot("find in the FLASK policy the context", context))
}

struct InMemory<'a> {
    kernel: &'a [u8],
    module: &'a [u8],
    settings: &'a [u8],
}

impl InMemory<'_> {
    /// Returns the pieces that make up a part, in their order.
    fn pieces(&self, part: Part) -> [&[u8]; 2] {
        [[self.kernel, &[]], [self.module, self.settings], [&[], &[]]][part as usize]
    }
}

impl Images for InMemory<'_> {
    fn size(&self, part: Part) -> u64 {
        self.pieces(part).iter().map(|piece| piece.len() as u64).sum()
    }

    fn read_kernel<'a>(
        &mut self,
        offset: u64,
        to: &'a mut [u8],
    ) -> Result<Tainted<&'a [u8]>, domain_builder::Error> {
        to.copy_from_slice(&self.kernel[offset as usize..][..to.len()]);
        Ok(Tainted::new(to))
    }

    fn copy_in(
        &mut self,
        part: Part,
        range: Range<u64>,
        domid: DomId,
        address: u64,
    ) -> Result<(), domain_builder::Error> {
        let mut start = 0;
        for piece in self.pieces(part) {
            let end = start + piece.len() as u64;
            let (from, to) = (range.start.max(start), range.end.min(end));
            if from < to {
                let bytes = &piece[(from - start) as usize..(to - start) as usize];
                XEN.copy_in(domid, address + (from - range.start), bytes)
                    .map_err(domain_builder::Error::Load)?;
            }
            start = end;
        }
        Ok(())
    }
}
