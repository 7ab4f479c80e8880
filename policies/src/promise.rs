//! The promises that no host's configuration may break. `hypercalls.txt` puts permissions under
//! them, and each becomes a `neverallow` rule.

#[derive(Debug)]
pub struct Promise {
    pub key: &'static str,
    /// The kinds of VM that may have the permission.
    pub except: &'static [&'static str],
    pub text: &'static str,
}

/// Of the rules in `base.te`, this is the one that a permit can break.
pub const LOGIC: &str = "XenStore-Logic reaches no guest";

pub const PROMISES: &[Promise] = &[
    Promise {
        key: "boot",
        except: &["bootstrapper", "pciback"],
        text: "only the boot VMs wire the host together, and they do not outlive the boot",
    },
    Promise {
        key: "build",
        except: &["bootstrapper", "builder"],
        text: "after boot only the Builder makes and fills domains",
    },
    Promise {
        key: "fill",
        except: &["bootstrapper", "builder", "mover_in"],
        text: "after boot only the Builder makes and fills domains, or a Mover a guest that arrives",
    },
    Promise {
        key: "populate",
        except: &["bootstrapper", "builder", "qemu", "mover_in"],
        text: "after boot only the Builder or a Mover gives a guest memory, and its QemuVM video memory",
    },
    Promise {
        key: "move",
        except: &["mover"],
        text: "only a Mover gets the keys of moves, and records one",
    },
    Promise {
        key: "read",
        except: &["mover_out"],
        text: "a VM's memory leaves the host only through a Mover",
    },
    Promise {
        key: "emulate",
        except: &["qemu"],
        text: "nobody but its QemuVM reaches a guest's memory without a grant",
    },
    Promise {
        key: "memory",
        except: &[],
        text: "nobody reaches another domain's memory or state, or Xen's, without a grant",
    },
    Promise {
        key: "host",
        except: &["host"],
        text: "host-wide controls belong to the one Toolstack that host.cfg names",
    },
    Promise {
        key: "serial",
        except: &["console"],
        text: "only the Console reads what is typed on the serial line",
    },
    Promise {
        key: "manage",
        except: &["bootstrapper", "toolstack"],
        text: "only a Toolstack manages guests and service VMs",
    },
    Promise {
        key: "destroy",
        except: &["bootstrapper", "builder", "toolstack"],
        text: "only its Toolstack destroys a guest, or the Builder a half-built one",
    },
    Promise {
        key: "restart",
        except: &["toolstack", "xenstore_state"],
        text: "only a Toolstack restarts another service VM, or XenStore-State its Logic",
    },
    Promise {
        key: "store",
        except: &["xenstore_state"],
        text: "only XenStore-State lets a rolled-back VM back into XenStore",
    },
    Promise {
        key: "device",
        except: &[],
        text: "hardware comes from assign_pci_device and assign_pci_class alone, behind the IOMMU",
    },
    Promise {
        key: "policy",
        except: &[],
        text: "nobody changes the policy or turns its enforcement off",
    },
];
