//! NetBack: an Ethernet switch between Xen network frontends and one NIC.
//!
//! [`switch`] and the modules below it need no hypervisor. [`NetBack`] joins them to Xen,
//! XenStore and the NIC. It trusts its settings, and each Toolstack with that Toolstack's vifs.

mod control;
mod drain;
mod filter;
mod frame;
mod netif;
mod offload;
mod service;
mod switch;
mod uplink;
mod vif;

pub use service::NetBack;
