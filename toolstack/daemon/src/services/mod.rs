//! Service VMs. Xen decides which ones this Toolstack sees, and which it may act on.

pub mod control;
pub mod logs;
pub mod privileges;
pub mod status;
pub mod upgrade;
