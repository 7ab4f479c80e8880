//! Why a domain was not built. Each error is a code and one number, so that it fits a message.

use core::fmt;

use xen_abi::Errno;

use crate::platform::{MAX_COMMAND_LINE, MAX_GROWTH, MAX_MEMORY_MIB, MAX_VCPUS};

macro_rules! errors {
    ($($code:literal $name:ident $(($detail:ident: $type:ty))? => $text:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Error { $(#[doc = $text] $name $(($type))?,)* }

        impl Error {
            pub fn encode(self) -> (u32, u32) {
                match self { $(Self::$name $(($detail))? => ($code, 0 $(+ u32::from($detail))?),)* }
            }

            pub fn decode(code: u32, detail: u32) -> Option<Self> {
                match code { $($code => Some(Self::$name $((<$type>::from(detail)))?),)* _ => None }
            }
        }

        impl fmt::Display for Error {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                match self { $(Self::$name $(($detail))? => write!(f, $text),)* }
            }
        }
    };
}

errors! {
    1 NotElf => "the file is not a kernel; use a Linux vmlinuz or an ELF file with a PVH entry point",
    2 NotX86 => "the kernel is not a little-endian x86 executable",
    3 Truncated => "the kernel file is cut short; import it again",
    4 BadSegment(index: u32) => "the kernel is damaged: segment {index} overlaps another, has more content than room, or ends above 1 GiB",
    5 TooManySegments => "the kernel has more than 32 program headers; link it with fewer",
    6 NotPvh => "the kernel has no PVH entry point; for Linux, build it with CONFIG_XEN_PVH",
    7 BadEntry => "the kernel is damaged: its PVH entry point is outside its content",
    8 TooLittleMemory(mib: u32) => "too little memory: the kernel and ramdisk alone need {mib} MiB; raise `memory`",
    9 TooMuchMemory => "a domain has at most {MAX_MEMORY_MIB} MiB of memory; lower `memory`",
    10 ModuleTooLarge => "the kernel and ramdisk do not fit below 3 GiB; use a smaller ramdisk",
    11 Vcpus => "a domain has 1 to {MAX_VCPUS} vCPUs; change `vcpus`",
    12 CommandLine => "the kernel's command line has a NUL or more than {MAX_COMMAND_LINE} bytes",
    13 Name => "a name has 1 to 63 bytes and no control characters",
    14 HostMemory(mib: u32) => "not enough free memory on the host: a domain can have about {mib} MiB; lower `memory` or destroy a guest",
    15 NameTaken => "a guest of that name exists already; destroy it or choose another name",
    16 OverLimit => "the Toolstack has reached its limit of guests or memory; destroy a guest or raise the limit",
    17 AuditFull => "the audit ring is full, so nothing new may start; bring the audit database back",
    18 Create(errno: Errno) => "Xen refused to create the domain: {errno}",
    19 Load(errno: Errno) => "Xen refused to fill the domain's memory: {errno}",
    20 Seal(errno: Errno) => "Xen refused to seal the domain: {errno}",
    21 NotUpgrading => "that service VM is not waiting for a new image from this Toolstack",
    22 BadRequest => "the Builder did not understand the request; build the host image again",
    23 Stalled => "the Toolstack stopped sending the kernel, so the Builder gave up; try again",
    24 Interrupted => "the Builder was restarted during the build; try again",
    25 NoFirmware => "this host's image lacks the firmware for that type of guest; build it again",
    30 TooMuchHeadroom => "`maxmem` is more than {MAX_GROWTH} times `memory`; lower it",
}

impl core::error::Error for Error {}
