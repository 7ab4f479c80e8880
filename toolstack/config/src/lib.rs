//! The config language: guest files in `xl.cfg` syntax, service VM files and host folders.
//!
//! Files come from the user who runs `xoar`. A guest's file also travels over the API, and the
//! Toolstack reads it again and relies on no earlier check.

mod baseline;
mod block;
mod bridge;
mod check;
mod diagnostic;
mod disk;
mod disk_options;
mod file;
mod guest;
mod host;
mod local;
mod network;
mod nic_vm;
mod overrides;
mod service;
mod settings;
mod size;
mod source;
mod spec;
mod spelling;
mod syntax;
mod unsupported;
mod vdev;
mod vif;
mod wiring;

pub use block::{Device, DeviceClass, Restart};
pub use bridge::{BridgeSite, BridgeSpec};
pub use check::{Report, check};
pub use diagnostic::{Checked, Diagnostic, Refusal, Severity};
pub use disk::{Disk, Format};
pub use disk_options::DiskOptions;
pub use guest::transaction;
pub use guest::{Action, Guest, GuestType, MAX_DEVICES, Pygrub, QEMU_PREFIX, check_name};
pub use guest::{Affinity, CpuSet, Schedule};
pub use guest::{Application, MAX_PRIVATE, PRIVATE_PREFIX, PRIVATE_ROLE, split_private_name};
pub use guest::{Clock, Cloud, Secrets, StaticIp};
pub use guest::{GATE_PREFIX, GateNetwork, allow_entries, read_rule, rule_refusal};
pub use guest::{SPARE_PREFIX, Spares};
pub use host::{Audit, HOST_FILE, Host};
pub use local::with_local_files;
pub use overrides::{add_override, hide_secrets, override_as_line, quoted, quoted_list};
pub use service::Service;
pub use size::{parse_size, show_size};
pub use source::{Located, Source, Span};
pub use unsupported::unsupported_settings;
pub use vif::{Mac, Vif};
pub use xen_abi::Class;
