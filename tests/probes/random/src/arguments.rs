//! Draws the argument of one `xoar_op`: mostly sensible, so that it gets past the first checks,
//! and then often damaged. It spares only the probe's own memory, the real VMs, the time
//! and the power.

use alloc::vec::Vec;
use core::ffi::c_char;

use fastrand::Rng;
use nanos::abi::{Identity, sys};
use nanos::{DomId, PAGE_SIZE, Result, XEN, memory};

use crate::{domains, records};

/// Those of `xoar.h`, and a few that do not exist.
pub const COMMANDS: u32 = 48;
const SCRATCH_PAGES: usize = sys::XOAR_COPY_MAX as usize / PAGE_SIZE + 2;
/// The page tables map nothing from here on.
const UNMAPPED: u64 = 1 << 40;

#[repr(C)]
union Argument {
    bytes: [u8; PAGE_SIZE],
    target: sys::xen_xoar_target,
    describe: sys::xen_xoar_describe,
    copy_in: sys::xen_xoar_copy_in,
    seal: sys::xen_xoar_seal,
    link: sys::xen_xoar_link,
    pci_assign: sys::xen_xoar_pci_assign,
    power: sys::xen_xoar_power,
    exempt: sys::xen_xoar_exempt,
    upgrade: sys::xen_xoar_upgrade,
    audit_read: sys::xen_xoar_audit_read,
    audit_note: sys::xen_xoar_audit_note,
    image: sys::xen_xoar_image,
    set_clock: sys::xen_xoar_set_clock,
    rename: sys::xen_xoar_rename,
    note_guest: sys::xen_xoar_note_guest,
    note_verdict: sys::xen_xoar_note_verdict,
    resize: sys::xen_xoar_resize,
    schedule: sys::xen_xoar_schedule,
    keys: sys::xen_xoar_keys,
    pair: sys::xen_xoar_pair,
    note_move: sys::xen_xoar_note_move,
    run: sys::xen_xoar_run,
    copy_out: sys::xen_xoar_copy_out,
    dirty_log: sys::xen_xoar_dirty_log,
    state: sys::xen_xoar_state,
}

pub struct Arguments {
    /// Memory that Xen may read, write and exempt.
    scratch: u64,
}

impl Arguments {
    pub fn new() -> Result<Self> {
        Ok(Self { scratch: memory::allocate(SCRATCH_PAGES)?.as_mut_ptr() as u64 })
    }

    pub fn call(&self, rng: &mut Rng, command: u32, target: DomId) -> Result<usize> {
        let mut argument = Argument { bytes: [0; _] };
        self.fill(rng, command, target, &mut argument);
        // SAFETY: every member is plain numbers, and all of the bytes are set.
        let bytes = unsafe { &mut argument.bytes };
        match rng.u8(..8) {
            0 => rng.fill(&mut bytes[..256]),
            1 => bytes[rng.usize(..16)] = rng.u8(..),
            2 => bytes[rng.usize(..256)] = rng.u8(..),
            _ => {}
        }
        self.spare(command, &mut argument);
        let address = match rng.u8(..32) {
            0 => rng.u64(..) | UNMAPPED,
            1 => rng.u64(..PAGE_SIZE as u64 - 256),
            _ => &raw mut argument as u64,
        };
        // SAFETY: each address that Xen writes to is the argument, the scratch room, or unmapped.
        unsafe { XEN.raw(sys::__HYPERVISOR_xoar_op, [command as usize, address as usize, 0]) }
    }

    fn fill(&self, rng: &mut Rng, command: u32, domid: DomId, to: &mut Argument) {
        let (small, size) = (edgy(rng) as u32, edgy(rng) as u32);
        let address = if rng.u8(..8) > 0 { self.scratch } else { edgy(rng) };
        match command {
            sys::XOAR_describe => {
                to.describe = sys::xen_xoar_describe { domid, pad: [0; 3], identity: identity(rng) }
            }
            sys::XOAR_copy_in => {
                let (source, guest_address) = (address, edgy(rng));
                to.copy_in = sys::xen_xoar_copy_in { domid, pad: 0, size, source, guest_address }
            }
            sys::XOAR_seal => {
                let [entry, start_info, store_gfn, console_gfn] = [(); 4].map(|()| edgy(rng) as _);
                let rest = sys::xen_xoar_seal { domid, entry, start_info, ..Default::default() };
                to.seal = sys::xen_xoar_seal { store_gfn, console_gfn, ..rest }
            }
            sys::XOAR_delegate | sys::XOAR_link | sys::XOAR_unlink => {
                let (service, flags) = (domains::any(rng), (rng.u8(..16) == 0).into());
                to.link = sys::xen_xoar_link { client: domid, service, flags, group: text(rng) }
            }
            sys::XOAR_pci_assign => {
                to.pci_assign = sys::xen_xoar_pci_assign { domid, flags: 0, sbdf: small }
            }
            sys::XOAR_exempt => {
                to.exempt = sys::xen_xoar_exempt { address, pages: size, kind: rng.u32(..3) }
            }
            sys::XOAR_upgrade => {
                to.upgrade = sys::xen_xoar_upgrade {
                    domid,
                    builder: domains::builder(rng),
                    timeout_ms: small,
                    version: text(rng),
                    image_hash: [rng.u8(..); _],
                }
            }
            sys::XOAR_audit_read => {
                let (acknowledged, records) = (edgy(rng), address);
                to.audit_read =
                    sys::xen_xoar_audit_read { acknowledged, records, capacity: size, pad: 0 }
            }
            sys::XOAR_audit_note => {
                let detail = [rng.i8(0..2); _];
                to.audit_note = sys::xen_xoar_audit_note { kind: rng.u32(..18), detail }
            }
            sys::XOAR_keep_image | sys::XOAR_read_image => {
                let (index, offset) = (rng.u32(..20), small);
                to.image = sys::xen_xoar_image { index, offset, size, pad: 0, buffer: address }
            }
            sys::XOAR_set_clock => to.set_clock.wallclock_ns = edgy(rng),
            sys::XOAR_rename => to.rename = sys::xen_xoar_rename { domid, pad: 0, name: text(rng) },
            sys::XOAR_note_guest => {
                let (kind, hash, detail) = (rng.u16(20..24), [0; _], text(rng));
                to.note_guest = sys::xen_xoar_note_guest { domid, kind, hash, detail }
            }
            sys::XOAR_note_verdict => {
                let (hash, name, detail) = ([0; _], text(rng), text(rng));
                to.note_verdict = sys::xen_xoar_note_verdict { hash, name, detail }
            }
            sys::XOAR_resize => to.resize = sys::xen_xoar_resize { domid, pad: 0, pages: size },
            sys::XOAR_get_schedule | sys::XOAR_set_schedule => {
                let (vcpu, weight, cap) = (rng.u16(..2), small as u16, size as u16);
                let [hard, soft] = [(); 2].map(|()| [edgy(rng); _]);
                to.schedule = sys::xen_xoar_schedule { domid, vcpu, weight, cap, hard, soft }
            }
            sys::XOAR_keep_keys | sys::XOAR_read_keys => {
                to.keys = sys::xen_xoar_keys { toolstack: domid, pad: 0, size, buffer: address }
            }
            sys::XOAR_attach | sys::XOAR_hand_over => {
                to.pair = sys::xen_xoar_pair { domid, mover: domains::any(rng) }
            }
            sys::XOAR_note_move => {
                let (step, purpose) = (rng.u8(..4), rng.u8(..5));
                let (id, hash) = ([rng.u8(..); _], [rng.u8(..); _]);
                to.note_move = sys::xen_xoar_note_move { domid, step, purpose, id, hash }
            }
            sys::XOAR_find_memory => {
                to.run = sys::xen_xoar_run { domid, pad: [0; 3], first: edgy(rng), count: 0 }
            }
            sys::XOAR_copy_out => {
                self.put(&Vec::from_iter((0..size.min(64)).flat_map(|_| edgy(rng).to_le_bytes())));
                let (count, frames, buffer) = (size, address, self.scratch + PAGE_SIZE as u64);
                to.copy_out = sys::xen_xoar_copy_out { domid, pad: 0, count, frames, buffer }
            }
            sys::XOAR_dirty_log => {
                let frames = edgy(rng) << (6 * rng.u32(..2));
                to.dirty_log =
                    sys::xen_xoar_dirty_log { domid, pad: [0; 3], frames, bitmap: address }
            }
            sys::XOAR_get_state | sys::XOAR_set_state => {
                let (record, content) = records::any(rng);
                let is_whole = command == sys::XOAR_set_state && rng.u8(..8) > 0;
                let (size, lacking) = (if is_whole { content.len() as u32 } else { size }, [0; _]);
                self.put(&content);
                to.state = sys::xen_xoar_state { domid, record, size, buffer: address, lacking }
            }
            _ => to.target = sys::xen_xoar_target { domid, pad: 0 },
        }
    }

    fn put(&self, bytes: &[u8]) {
        assert!(bytes.len() <= SCRATCH_PAGES * PAGE_SIZE);
        // SAFETY: the scratch room is that large, and no reference to it exists.
        unsafe { (self.scratch as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Takes out what Xen would rightly obey, to the end of the test.
    fn spare(&self, command: u32, argument: &mut Argument) {
        let confine = |address: &mut u64| {
            if *address & UNMAPPED == 0 {
                *address = self.scratch + *address % PAGE_SIZE as u64;
            }
        };
        // SAFETY: every member is plain numbers, and all of the bytes are set.
        unsafe {
            match command {
                sys::XOAR_power => argument.power.reason |= 1 << 8,
                sys::XOAR_set_clock if argument.set_clock.wallclock_ns.leading_zeros() <= 4 => {
                    argument.set_clock.wallclock_ns = XEN.host().map_or(0, |it| it.wallclock_ns);
                }
                sys::XOAR_exempt => confine(&mut argument.exempt.address),
                sys::XOAR_audit_read => confine(&mut argument.audit_read.records),
                sys::XOAR_read_image => confine(&mut argument.image.buffer),
                sys::XOAR_read_keys => confine(&mut argument.keys.buffer),
                sys::XOAR_copy_out => {
                    confine(&mut argument.copy_out.frames);
                    confine(&mut argument.copy_out.buffer);
                    // Xen refuses more than the limit, and the scratch room has less than that.
                    if argument.copy_out.count <= sys::XOAR_FRAMES_MAX {
                        argument.copy_out.count %= SCRATCH_PAGES as u32 - 1;
                    }
                }
                sys::XOAR_dirty_log => {
                    confine(&mut argument.dirty_log.bitmap);
                    if argument.dirty_log.frames >> 32 == 0 {
                        argument.dirty_log.frames %= 8 * PAGE_SIZE as u64;
                    }
                }
                sys::XOAR_get_state => confine(&mut argument.state.buffer),
                sys::XOAR_rollback | sys::XOAR_hold | sys::XOAR_upgrade
                    if domains::is_real(argument.target.domid) =>
                {
                    argument.target.domid = 0;
                }
                _ => {}
            }
        }
    }
}

/// Mostly a small number, and otherwise one at or beside a power of two.
pub fn edgy(rng: &mut Rng) -> u64 {
    match rng.u8(..8) {
        0 | 1 => 0,
        2..5 => rng.u64(..300),
        5 => rng.u64(..0x2000),
        _ => 1_u64.unbounded_shl(rng.u32(..=64)).wrapping_add_signed(rng.i64(-1..=1)),
    }
}

/// Empty, one of a few words, or with no end.
fn text<const N: usize>(rng: &mut Rng) -> [c_char; N] {
    let length = [0, 1, 1, 1, 1, 1, N - 1, N][rng.usize(..8)];
    let letter = rng.choice(*b"abcdefg\n\xff").unwrap_or_default();
    core::array::from_fn(|at| if at < length { letter.cast_signed() } else { 0 })
}

pub fn identity(rng: &mut Rng) -> Identity {
    let odd = rng.u8(..8) == 0;
    let class = match rng.u8(..8) {
        0..2 => sys::XOAR_CLASS_qemu,
        2 => sys::XOAR_CLASS_private,
        _ => sys::XOAR_CLASS_guest,
    };
    Identity {
        name: text(rng),
        version: text(rng),
        memory_pages: if odd { edgy(rng) as u32 } else { 512 },
        owner: domains::toolstack(rng),
        vm_class: if odd { rng.u8(..16) } else { class as u8 },
        policy: if odd { rng.u8(..4) } else { 0 },
        ..Default::default()
    }
}
