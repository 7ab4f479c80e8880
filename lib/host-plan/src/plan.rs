//! What the Bootstrapper builds: the VMs, their links and the firmware for guests.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use xen_abi::{Class, DomId, Policy};

/// Where an image lies in the archive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

/// Every VM that exists when the host is ready, and PCIBack.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The VM at index `i` becomes domain `i + 1`. At most one has the class `PciBack`.
    pub vms: Vec<Vm>,
    pub links: Vec<Link>,
    /// The FLASK context that the Builder gives guests, such as `system_u:system_r:guest_t`.
    pub guest_context: String,
    /// The same for private applications.
    pub private_context: String,
    pub firmware: Firmware,
    /// Without it the host runs no HVM guest.
    pub qemu: Option<Qemu>,
    pub movers: Movers,
}

/// What runs inside guests before their own kernels.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Firmware {
    pub shim: Blob,
    pub grub_pv: Blob,
    pub grub_pvh: Blob,
    pub hvmloader: Blob,
    pub seabios: Blob,
    pub ovmf: Blob,
}

/// What each Mover is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Movers {
    /// The FLASK contexts of outgoing and of incoming ones.
    pub contexts: [String; 2],
    /// It is laid out as `xoar.h` says.
    pub image: Blob,
    /// Each Toolstack has keys of its own for its Movers.
    pub keys: Vec<(DomId, Vec<u8>)>,
}

/// What each QemuVM is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Qemu {
    pub context: String,
    pub version: String,
    pub image_hash: [u8; 32],
    pub kernel: Blob,
    pub ramdisk: Blob,
    pub command_line: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vm {
    pub name: String,
    #[serde(with = "class")]
    pub class: Class,
    /// Its FLASK context.
    pub context: String,
    pub version: String,
    pub image_hash: [u8; 32],
    pub memory_mib: u32,
    pub vcpus: u32,
    /// An uncompressed PVH ELF.
    pub kernel: Blob,
    pub module: Option<Blob>,
    /// For a Linux VM, the cpio archive of its settings, which is appended to its module.
    pub settings: Vec<u8>,
    /// The Bootstrapper adds to the Builder's what it needs to build guests, and to that of the
    /// host's Toolstack what the boot medium reports.
    pub command_line: String,
    #[serde(with = "policy")]
    pub policy: Policy,
    pub policy_ms: u32,
    /// Whether it is the Toolstack with the host-wide controls.
    pub host: bool,
    /// A Toolstack's limits; 0 for none.
    pub max_guests: u32,
    pub max_guest_mib: u32,
    /// Whether PCIBack will give it any.
    pub devices: bool,
    /// The Toolstacks that it is delegated to.
    pub delegates: Vec<DomId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub client: DomId,
    pub service: DomId,
    /// The client maps the service's grants, and not the reverse.
    pub service_grants: bool,
}

impl Plan {
    /// The VMs with their domain ids.
    pub fn domains(&self) -> impl Iterator<Item = (DomId, &Vm)> + Clone {
        (1..).zip(&self.vms)
    }
}

impl Vm {
    /// Whether it gets a XenStore ring, and a console ring if the host has a Console.
    pub fn has_rings(&self) -> bool {
        use Class::*;
        !matches!(self.class, PciBack | Builder | XenstoreLogic | XenstoreState | Console)
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("plain data always encodes")
}

/// Stores one of `xen_abi`'s enums as the number that Xen knows it by.
macro_rules! as_number {
    ($module:ident, $enum:ident) => {
        mod $module {
            use serde::{Deserialize, Deserializer, Serializer, de::Error};
            use xen_abi::$enum;

            pub fn serialize<S: Serializer>(value: &$enum, to: S) -> Result<S::Ok, S::Error> {
                to.serialize_u8(*value as u8)
            }

            pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<$enum, D::Error> {
                $enum::from_raw(u8::deserialize(from)?).ok_or(D::Error::custom("unknown number"))
            }
        }
    };
}

as_number!(class, Class);
as_number!(policy, Policy);
