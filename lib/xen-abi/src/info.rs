//! What Xen says about domains and the host: `xoar.h`'s structures, with typed accessors.

use core::fmt;

use crate::{DOMID_INVALID, DomId, sys, text};

pub type Identity = sys::xen_xoar_identity;
pub type Info = sys::xen_xoar_info;
pub type HostInfo = sys::xen_xoar_host;
pub type Denial = sys::xen_xoar_denial;
pub type Record = sys::xen_xoar_record;
pub type Party = sys::xen_xoar_party;

macro_rules! named {
    ($(#[$doc:meta])* $enum:ident { $($variant:ident = $value:ident, $name:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum $enum { $($variant = sys::$value as u8,)* }

        impl $enum {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn from_raw(raw: u8) -> Option<Self> {
                Self::ALL.iter().copied().find(|value| *value as u8 == raw)
            }

            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|value| value.name() == name)
            }

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl fmt::Display for $enum {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

named! {
    /// What a domain is for.
    Class {
        Guest = XOAR_CLASS_guest, "guest";
        Bootstrapper = XOAR_CLASS_bootstrapper, "bootstrapper";
        PciBack = XOAR_CLASS_pciback, "pciback";
        Builder = XOAR_CLASS_builder, "builder";
        XenstoreLogic = XOAR_CLASS_xenstore_logic, "xenstore-logic";
        XenstoreState = XOAR_CLASS_xenstore_state, "xenstore-state";
        Console = XOAR_CLASS_console, "console";
        NetBack = XOAR_CLASS_netback, "netback";
        BlkBack = XOAR_CLASS_blkback, "blkback";
        Toolstack = XOAR_CLASS_toolstack, "toolstack";
        Qemu = XOAR_CLASS_qemu, "qemu";
        Custom = XOAR_CLASS_custom, "custom";
        MoverOut = XOAR_CLASS_mover_out, "mover-out";
        MoverIn = XOAR_CLASS_mover_in, "mover-in";
        Private = XOAR_CLASS_private, "private";
        Nic = XOAR_CLASS_nic, "nic";
    }
}

impl Class {
    /// Whether its VMs have Linux's drivers, and can be upgraded in place.
    pub fn is_driver(self) -> bool {
        matches!(self, Self::NetBack | Self::BlkBack | Self::Nic)
    }
}

named! {
    /// When Xen rolls a service VM back.
    Policy {
        None = XOAR_POLICY_none, "none";
        Timer = XOAR_POLICY_timer, "timer";
        Event = XOAR_POLICY_event, "event";
    }
}

named! {
    /// Why Xen rolled a service VM back.
    Cause {
        None = XOAR_CAUSE_none, "none";
        Timer = XOAR_CAUSE_timer, "timer";
        Itself = XOAR_CAUSE_self, "self";
        Request = XOAR_CAUSE_request, "request";
        Watchdog = XOAR_CAUSE_watchdog, "watchdog";
        Crash = XOAR_CAUSE_crash, "crash";
        Regroup = XOAR_CAUSE_regroup, "regroup";
        Client = XOAR_CAUSE_client, "client";
        Fallback = XOAR_CAUSE_fallback, "fallback";
    }
}

/// What the Bootstrapper leaves in Xen for the Builder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeptImage {
    Shim,
    GrubPv,
    GrubPvh,
    Hvmloader,
    SeaBios,
    QemuKernel,
    QemuRamdisk,
    /// A QemuVM's image hash, its version in `XOAR_TAG_SIZE` bytes, and its command line.
    QemuDescription,
    Ovmf,
    /// Only Xen reads this one.
    Mover = sys::XOAR_IMAGE_mover as isize,
}

impl Info {
    pub fn name(&self) -> &str {
        text::read(&self.identity.name)
    }

    pub fn version(&self) -> &str {
        text::read(&self.identity.version)
    }

    pub fn class(&self) -> Class {
        Class::from_raw(self.identity.vm_class).unwrap_or(Class::Custom)
    }

    pub fn policy(&self) -> Policy {
        Policy::from_raw(self.identity.policy).unwrap_or(Policy::None)
    }

    pub fn last_cause(&self) -> Cause {
        Cause::from_raw(self.restarts.last_cause as u8).unwrap_or(Cause::None)
    }

    /// The Toolstack of a guest or a QemuVM.
    pub fn owner(&self) -> Option<DomId> {
        Some(self.identity.owner).filter(|owner| *owner != DOMID_INVALID)
    }

    /// Whether this is the Toolstack with the host-wide controls.
    pub fn is_host(&self) -> bool {
        self.identity.flags & sys::XOAR_FLAG_host != 0
    }

    /// Whether any of the `XOAR_STATE_*` bits in `state` is set.
    pub fn is(&self, state: u32) -> bool {
        self.state & state != 0
    }

    /// The constraint group that a backend is serving; "" is that of untagged guests.
    pub fn group(&self) -> Option<&str> {
        self.is(sys::XOAR_STATE_grouped).then(|| text::read(&self.group))
    }

    /// The services that this domain is a client of.
    pub fn links(&self) -> &[DomId] {
        &self.links[..self.nr_links.into()]
    }

    /// The Toolstacks that this service is delegated to.
    pub fn delegates(&self) -> &[DomId] {
        &self.delegates[..self.nr_delegates.into()]
    }

    pub fn devices(&self) -> impl Iterator<Item = Sbdf> {
        self.devices.into_iter().take(self.nr_devices.into()).map(Sbdf)
    }
}

impl Denial {
    pub fn permission(&self) -> &str {
        text::read(&self.permission)
    }
}

/// A PCI address: `segment << 16 | bus << 8 | slot << 3 | function`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sbdf(pub u32);

impl Sbdf {
    pub const fn new(segment: u16, bus: u8, slot: u8, function: u8) -> Self {
        Self((segment as u32) << 16 | (bus as u32) << 8 | (slot << 3 | function) as u32)
    }
}

impl fmt::Display for Sbdf {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [devfn, bus, ..] = self.0.to_le_bytes();
        write!(f, "{:04x}:{bus:02x}:{:02x}.{}", self.0 >> 16, devfn >> 3, devfn & 7)
    }
}
