//! Makes one hypercall with arguments that are good enough to reach its permission check, and
//! harmless beyond it. The offsets are those of the structures in Xen's public headers.
#![allow(unsafe_code)]

use nanos::abi::{DOMID_SELF, sys};
use nanos::{DomId, Errno, Result, XEN};

const PLATFORM_INTERFACE_VERSION: u32 = 0x0300_0001;
/// A frame above the probe's memory.
const HOLE: u64 = 0xf_0000;
/// More than the security ids that any host's policy hands out.
const SIDS: u32 = 128;
/// Valid for no operation that takes a kind or a reason.
const NONSENSE: u32 = 99;

/// A line of the module: `NAME HYPERCALL COMMAND`.
pub struct Operation {
    pub name: &'static str,
    hypercall: u32,
    command: u32,
}

#[derive(Clone, Copy)]
pub struct Outcome {
    pub result: Result<()>,
    pub has_target: bool,
}

impl Outcome {
    pub fn passes(self) -> bool {
        let refusals = [Errno::EPERM, Errno::EACCES, Errno::ESRCH, Errno::ENOSYS];
        !self.result.is_err_and(|errno| refusals.contains(&errno))
    }
}

/// A hypercall's structure, followed by room for whatever its pointers name.
#[repr(C, align(4096))]
struct Argument {
    bytes: [u8; 8192],
    target: DomId,
    has_target: bool,
}

const SCRATCH: usize = 4096;

impl Argument {
    fn new(target: DomId) -> Self {
        Self { bytes: [0; 8192], target, has_target: false }
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) -> &mut Self {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn u16(&mut self, offset: usize, value: u16) -> &mut Self {
        self.put(offset, &value.to_le_bytes())
    }

    fn u32(&mut self, offset: usize, value: u32) -> &mut Self {
        self.put(offset, &value.to_le_bytes())
    }

    fn u64(&mut self, offset: usize, value: u64) -> &mut Self {
        self.put(offset, &value.to_le_bytes())
    }

    /// Points to the scratch room, `skip` bytes in.
    fn pointer(&mut self, offset: usize, skip: usize) -> &mut Self {
        let address = self.address() + SCRATCH + skip;
        self.u64(offset, address as u64)
    }

    fn target(&mut self, offset: usize) -> &mut Self {
        self.has_target = true;
        self.u16(offset, self.target)
    }

    fn address(&mut self) -> usize {
        self.bytes.as_mut_ptr().expose_provenance()
    }

    fn read16(&self, offset: usize) -> u16 {
        u16::from_le_bytes([self.bytes[offset], self.bytes[offset + 1]])
    }

    /// Some calls answer for the next domain that the caller sees.
    fn names_target(&self, offset: usize) -> Result<()> {
        if self.read16(offset) == self.target { Ok(()) } else { Err(Errno::ESRCH) }
    }
}

fn call(hypercall: u32, arguments: [usize; 3]) -> Result<()> {
    // SAFETY: every address is inside an `Argument`, whose scratch room has a page for Xen to fill.
    unsafe { XEN.raw(hypercall, arguments) }.map(drop)
}

/// For the calls that Xen turns down with another error, before it asks FLASK.
fn refused_with(refusal: Errno, result: Result<()>) -> Result<()> {
    result.map_err(|errno| if errno == refusal { Errno::EPERM } else { errno })
}

/// From Xen's CPUID leaf for HVM, which needs no right.
pub fn own_id() -> DomId {
    core::arch::x86_64::__cpuid_count(0x4000_0004, 0).ecx as DomId
}

/// `RUNSTATE_offline`'s total, from `VCPUOP_get_runstate_info`.
pub fn time_paused() -> u64 {
    let mut info = [0_u64; 6];
    call(sys::__HYPERVISOR_vcpu_op, [4, 0, info.as_mut_ptr().expose_provenance()])
        .expect("runstate");
    info[5]
}

impl Operation {
    pub fn parse(line: &'static str) -> Self {
        let mut words = line.split(' ');
        let name = words.next().expect("a name");
        let mut number = || words.next().and_then(|word| word.parse().ok()).expect("a number");
        Self { name, hypercall: number(), command: number() }
    }

    pub fn attempt(&self, target: DomId) -> Outcome {
        let (family, name) = self.name.split_once('.').unwrap_or((self.name, ""));
        let by_number =
            matches!(family, "domctl" | "sysctl" | "arch_1") || self.name == "xoar_op.next";
        let target = if by_number && target == DOMID_SELF { own_id() } else { target };
        let mut argument = Argument::new(target);
        let a = &mut argument;
        let result = match family {
            "domctl" => self.domctl(name, a),
            "sysctl" => self.sysctl(name, a),
            "platform_op" => self.versioned(PLATFORM_INTERFACE_VERSION, a),
            "xsm_op" => self.flask(name, a),
            "memory_op" => self.memory(name, a),
            "grant_table_op" => self.grant(name, a),
            "event_channel_op" => self.event(name, a),
            "xoar_op" => self.xoar(name, a),
            "xen_version" => self.plain(a).and(if a.bytes.starts_with(b"<denied>") {
                Err(Errno::EACCES)
            } else {
                Ok(())
            }),
            "hvm_op" | "sched_op" => match name {
                "set_param" | "get_param" | "get_mem_type" | "remote_shutdown" => {
                    self.plain(a.target(0))
                }
                _ => self.plain(a),
            },
            "physdev_op" if name.ends_with("map_pirq") => self.plain(a.target(0)),
            "physdev_op" => self.plain(a),
            // It continues a `shadow_op` that was allowed and preempted, and there is none.
            "arch_1" => {
                let shadow_op = Self { command: 10, ..*self };
                refused_with(Errno::EBUSY, shadow_op.domctl("shadow_op", a))
            }
            "dm_op" => {
                let buffers = a.pointer(0, 0).u64(8, 64).target(16).address();
                call(self.hypercall, [target.into(), 1, buffers])
            }
            _ => call(self.hypercall, [self.command as usize, 0, 0]),
        };
        Outcome { result, has_target: argument.has_target }
    }

    fn plain(&self, a: &mut Argument) -> Result<()> {
        call(self.hypercall, [self.command as usize, a.address(), 1])
    }

    fn versioned(&self, version: u32, a: &mut Argument) -> Result<()> {
        call(self.hypercall, [a.u32(0, self.command).u32(4, version).address(), 0, 0])
    }

    fn domctl(&self, name: &str, a: &mut Argument) -> Result<()> {
        let domctl = |a: &mut Argument| self.versioned(sys::XEN_DOMCTL_INTERFACE_VERSION, a);
        if name == "createdomain" {
            let mut results = (0..SIDS).map(|sid| domctl(a.u32(16, sid)));
            let passed =
                results.find(|result| !matches!(*result, Err(Errno::EACCES | Errno::EPERM)));
            return passed.unwrap_or(Err(Errno::EACCES));
        }
        a.target(8);
        match name {
            "getdomaininfo" => return domctl(a).and_then(|()| a.names_target(8)),
            // Only a domain that has a device has an IOMMU.
            "assign_device" | "deassign_device" | "test_assign_device" | "get_device_group" => {
                return refused_with(Errno::EOPNOTSUPP, domctl(a));
            }
            // No domain may do these to itself.
            "set_target" | "shadow_op" if a.target == own_id() => {
                return refused_with(Errno::EINVAL, domctl(a.u16(16, own_id())));
            }
            // The timer's line, 0, has no interrupt to give.
            "gsi_permission" => a.u32(16, 9),
            "ioport_permission" => a.u32(20, 1),
            "iomem_permission" | "ioport_mapping" => a.u64(24, 1),
            "memory_mapping" => a.u64(16, HOLE).u64(32, 1),
            "set_target" => a.u16(16, own_id()),
            _ => a,
        };
        domctl(a)
    }

    fn sysctl(&self, name: &str, a: &mut Argument) -> Result<()> {
        let sysctl = |a: &mut Argument| self.versioned(sys::XEN_SYSCTL_INTERFACE_VERSION, a);
        match name {
            "getdomaininfolist" => {
                sysctl(a.target(8).u32(12, 1).pointer(16, 0))?;
                if a.read16(24) == 0 { Err(Errno::ESRCH) } else { a.names_target(SCRATCH) }
            }
            "cpu_hotplug" => sysctl(a.u32(8, NONSENSE)),
            _ => sysctl(a),
        }
    }

    fn flask(&self, name: &str, a: &mut Argument) -> Result<()> {
        if name == "relabel_domain" {
            a.target(8).u32(12, 1);
        }
        // Zero asks to turn enforcement off, or for a new threshold.
        self.versioned(sys::XEN_FLASK_INTERFACE_VERSION, a)
    }

    fn memory(&self, name: &str, a: &mut Argument) -> Result<()> {
        match name {
            "increase_reservation" | "decrease_reservation" | "populate_physmap" => {
                // These report how many extents they did, and no error.
                a.pointer(0, 0).u64(SCRATCH, HOLE).u64(8, 1).target(24);
                if a.target == DOMID_SELF {
                    return self.reserve_own(name, a);
                }
                // Every target has a page at frame 0 to lose.
                let frame = if name == "decrease_reservation" { 0 } else { HOLE };
                return self.extents(self.command, a.u64(SCRATCH, frame));
            }
            // Xen has no such domain to claim for.
            "claim_pages" => return refused_with(Errno::EINVAL, self.plain(a.target(24))),
            "exchange" => a.pointer(0, 0).u64(8, 1).target(24).pointer(32, 8).u64(40, 1).target(56),
            // There is no second page of shared info.
            "add_to_physmap" => {
                a.target(0).u32(4, sys::XENMAPSPACE_shared_info).u64(8, 1).u64(16, HOLE + 2)
            }
            "add_to_physmap_batch" => {
                // The foreign map: the target's first frame, into this domain.
                a.u16(0, DOMID_SELF)
                    .u16(2, sys::XENMAPSPACE_gmfn_foreign as u16)
                    .u16(4, 1)
                    .target(6);
                a.pointer(8, 0).pointer(16, 8).pointer(24, 16).u64(SCRATCH + 8, HOLE);
                self.plain(a)?;
                return match (a.read16(SCRATCH + 16) as i16).unsigned_abs() {
                    0 => Ok(()),
                    errno => Err(Errno(errno.into())),
                };
            }
            "remove_from_physmap" => a.target(0).u64(8, HOLE + 1),
            "set_pod_target" | "get_pod_target" => a.target(32),
            "access_op" | "paging_op" | "sharing_op" => a.target(2),
            "current_reservation"
            | "maximum_reservation"
            | "maximum_gpfn"
            | "set_memory_map"
            | "acquire_resource"
            | "get_vnumainfo" => a.target(0),
            _ => a,
        };
        self.plain(a)
    }

    fn extents(&self, command: u32, a: &mut Argument) -> Result<()> {
        // SAFETY: as in `call`.
        match unsafe { XEN.raw(self.hypercall, [command as usize, a.address(), 0]) }? {
            0 => Err(Errno::EPERM),
            _ => Ok(()),
        }
    }

    /// A domain is at its limit, so it gives a spare page up before it asks for one.
    fn reserve_own(&self, name: &str, a: &mut Argument) -> Result<()> {
        const DECREASE: u32 = 1;
        let spare = nanos::memory::allocate(1)?.as_ptr() as u64 / 4096;
        self.extents(DECREASE, a.u64(SCRATCH, spare))?;
        if name == "decrease_reservation" { Ok(()) } else { self.extents(self.command, a) }
    }

    fn grant(&self, name: &str, a: &mut Argument) -> Result<()> {
        let status = match name {
            "map_grant_ref" => {
                a.u64(0, HOLE * 4096).u32(8, sys::GNTMAP_host_map).target(16);
                18
            }
            "copy" => {
                let frame = (a.address() + SCRATCH) as u64 / 4096;
                a.target(8).u64(16, frame).u16(24, DOMID_SELF).u16(32, 1);
                a.u16(34, sys::GNTCOPY_source_gref as u16);
                36
            }
            "setup_table" => {
                a.target(0);
                8
            }
            "query_size" => {
                a.target(0);
                12
            }
            "get_version" => return self.plain(a.target(0)),
            _ => return self.plain(a),
        };
        self.plain(a)?;
        match (a.read16(status) as i16).into() {
            0 => Ok(()),
            sys::GNTST_permission_denied => Err(Errno::EPERM),
            sys::GNTST_bad_domain => Err(Errno::ESRCH),
            _ => Err(Errno::EINVAL),
        }
    }

    fn event(&self, name: &str, a: &mut Argument) -> Result<()> {
        match name {
            "alloc_unbound" => self.plain(a.u16(0, DOMID_SELF).target(2)),
            // Port 1 is a ring's, and was not offered to the caller.
            "bind_interdomain" => refused_with(Errno::EINVAL, self.plain(a.target(0).u32(4, 1))),
            "status" => self.plain(a.target(0).u32(4, 1)),
            // On itself it would close the channel that carries this log.
            "reset" if a.target(0).target == DOMID_SELF => Err(Errno::EPERM),
            _ => self.plain(a),
        }
    }

    fn xoar(&self, name: &str, a: &mut Argument) -> Result<()> {
        match name {
            "next" => return self.plain(a.target(0)).and_then(|()| a.names_target(0)),
            "link" | "unlink" => a.u16(0, DOMID_SELF).target(2),
            "copy_in" => a.target(0).u32(4, 1).pointer(8, 0),
            "power" | "audit_note" => a.u32(0, NONSENSE),
            "host" | "pci_list" | "retire" | "exempt" | "snapshot" | "audit_read" => a,
            "keep_image" | "read_image" | "set_clock" | "changed" => a,
            "keep_keys" | "read_keys" | "note_verdict" => a,
            _ => a.target(0),
        };
        self.plain(a)
    }
}
