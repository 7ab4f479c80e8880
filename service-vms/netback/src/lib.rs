//! NetBack: an Ethernet switch between Xen network frontends and one NIC.
//!
//! [`switch`] and the modules below it need no hypervisor. [`NetBack`] joins them to Xen,
//! XenStore and the NIC. It trusts its settings, and each Toolstack with that Toolstack's vifs.

pub mod addresses;
mod checksum;
mod control;
mod dhcp;
mod drain;
pub mod filter;
pub mod frame;
mod keeper;
mod neighbour;
pub mod netif;
pub mod offload;
pub mod segments;
mod service;
mod switch;
mod uplink;
mod vif;
pub mod violation;

pub use service::NetBack;
