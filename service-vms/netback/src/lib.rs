//! NetBack: an Ethernet switch between Xen network frontends and a NIC, or a bond of NICs.
//!
//! [`switch`] and the modules below it need no hypervisor. [`NetBack`] joins them to Xen,
//! XenStore and the NICs. It trusts its settings, and each Toolstack with that Toolstack's vifs.

pub mod addresses;
mod announcement;
mod backlog;
mod checksum;
mod control;
mod copier;
mod counts;
mod dhcp;
mod drain;
pub mod filter;
pub mod frame;
pub mod guard;
mod keeper;
mod manager;
mod manifests;
mod neighbour;
pub mod netif;
mod nic_vm;
mod nics;
pub mod offload;
mod orders;
mod queue;
pub mod segments;
mod service;
mod shared;
mod switch;
mod uplink;
mod vif;
pub mod violation;
mod worker;

pub use service::NetBack;
