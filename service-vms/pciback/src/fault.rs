//! Why a VM gets no device, and what cures it. Xen breaks a line of more than 250 bytes.

use alloc::string::String;
use core::fmt;

use xen_abi::{Errno, Sbdf};

/// Each starts with the VM's name.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error(
        "{0} is to have PCI device {1}, which this machine lacks or has given away; correct its assign_pci_device"
    )]
    Address(String, Sbdf),
    #[error(
        "{0} needs a {1} controller, and this machine has no free one; add one or remove that VM"
    )]
    Class(String, &'static str),
    #[error(
        "{0} cannot have PCI device {1}: Xoar has no driver for it; choose another with assign_pci_device"
    )]
    NoDriver(String, Sbdf),
    #[error(
        "{0} cannot have PCI device {1}: its image lacks the driver; add '{2}' to `drivers` in its file"
    )]
    DriverLeftOut(String, Sbdf, String),
    #[error("{0} cannot have PCI device {1}: {refusal}", refusal = Refusal(*.2))]
    Refused(String, Sbdf, Errno),
}

/// What `XOAR_pci_assign` means by an error.
struct Refusal(Errno);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self.0 {
            Errno::EOPNOTSUPP => "it has neither MSI nor MSI-X; choose another with assign_pci_device",
            Errno::ENOTTY => "it cannot be reset; remove the VM's restart_policy and nic_vm, or use another slot",
            Errno::ETIMEDOUT => "it did not come back from a reset; update its firmware, or give it more than 60 seconds with xen_extra = 'xoar-reset-timeout=SECONDS' in host.cfg",
            Errno::EISCONN => "firmware reserves memory for it, which no rollback restores; turn that off in the firmware, or list the device in allow_reserved_memory in host.cfg",
            Errno::EXDEV => "the IOMMU cannot keep it apart from another VM's device of its group; use another slot, turn ACS on in the firmware, or list both in allow_shared_group in host.cfg",
            Errno::ERANGE => "a BAR has no address above the VM's memory; lower its `memory`, or turn decoding above 4 GiB on in the firmware",
            Errno::EADDRINUSE => "a BAR shares a page with another device; use another slot",
            Errno::EADDRNOTAVAIL => "a BAR covers memory or registers of the host's; use another slot, or update the firmware",
            Errno::EBUSY => "Xen could not set it up, and says why on the serial line; choose another with assign_pci_device",
            errno => return errno.fmt(f),
        })
    }
}
