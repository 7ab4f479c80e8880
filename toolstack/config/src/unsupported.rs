//! The `xl` settings that Xoar does not carry out, each with the nearest alternative.

use crate::Refusal;

/// Keys that are refused for one reason.
pub struct Unsupported {
    /// Separated by spaces.
    pub keys: &'static str,
    /// The values that ask for what Xoar does anyway.
    harmless: &'static [&'static str],
    advice: &'static str,
}

const fn keys(
    keys: &'static str,
    harmless: &'static [&'static str],
    advice: &'static str,
) -> Unsupported {
    Unsupported { keys, harmless, advice }
}

const OFF: &[&str] = &["0", "none", ""];
const NO_EMULATION: &str = "PVH guests have no emulated devices; remove it";

pub const GUEST: &[Unsupported] = &[
    keys(
        "bootloader bootloader_args bootloader_restrict bootloader_user firmware",
        &[""],
        "import the guest's kernel and initrd as volumes, and set kernel and ramdisk",
    ),
    keys(
        "pci pci_permissive pci_msitranslate pci_power_mgmt pci_seize rdm ioports iomem irqs \
         dtdev passthrough driver_domain e820_host gfx_passthru",
        OFF,
        "only service VMs drive hardware; use assign_pci_device in a serviceVM block",
    ),
    keys(
        "seclabel init_seclabel device_model_stubdomain_seclabel",
        &[],
        "the policy is generated, and all guests have one label; remove it",
    ),
    keys(
        "cpus cpus_soft pool cpu_weight cap period slice latency extratime vnuma",
        &["all"],
        "all guests share all CPUs equally; remove it",
    ),
    keys(
        "vfb vkb vnc vnclisten vncdisplay vncunused vncpasswd vncconsole sdl opengl keymap spice \
         stdvga vga videoram serial parallel monitor",
        OFF,
        "use the text console, with console=hvc0 and `xoar console`",
    ),
    keys(
        "usb usbdevice usbctrl usbdev usbversion soundhw vsnd vdispl vtpm p9 pvcalls channel \
         virtio",
        OFF,
        "guests have disks, vifs and a console only; remove it",
    ),
    keys(
        "boot bios bios_path_override device_model device_model_version device_model_override \
         device_model_args device_model_stubdomain_override dm_restrict hdtype hpet viridian \
         xen_platform_pci mmio_hole smbios acpi_firmware acpi_s3 acpi_s4 ms_vm_genid timer_mode",
        OFF,
        NO_EMULATION,
    ),
    keys("pae acpi apic nx hap", &["1"], "it is always on; remove it"),
    keys(
        "localtime rtc_timeoffset",
        OFF,
        "the guest's clock is in UTC; set the time zone inside the guest",
    ),
    keys(
        "nestedhvm altp2m altp2mhvm pvshim cpuid msr_relaxed tsc_mode vpmu nomigrate \
         shadow_memory max_grant_frames max_maptrack_frames max_grant_version \
         max_event_channels device_tree on_soft_reset",
        OFF,
        "the Builder gives every guest the same virtual machine; remove it",
    ),
    keys("uuid", &[], "a guest is known by its name and serial number; remove it"),
];

pub const DISK: &[Unsupported] = &[
    keys("script", &[], "BlkBack runs no scripts; import the data as a volume"),
    keys("backendtype", &["phy"], "BlkBack serves every disk; remove it"),
    keys("specification", &["xen"], "disks use Xen's block protocol; remove it"),
    keys("discard", &["0", "off"], "volumes are fully allocated; remove it"),
    keys(
        "colo no-colo colo-host colo-port colo-export active-disk hidden-disk",
        &[],
        "disks are not replicated; remove it",
    ),
    keys("untrusted", &[], "boot the guest with xen_blkfront.trusted=0"),
];

pub const VIF: &[Unsupported] = &[
    keys(
        "script gatewaydev netdev",
        &["vif-bridge", "/etc/xen/scripts/vif-bridge"],
        "NetBack runs no scripts; declare a bridge in host.cfg and use bridge=",
    ),
    keys("type model", &["vif"], NO_EMULATION),
    keys("vifname devid", &[], "vifs are numbered in order and have no host-side name; remove it"),
    keys("rate", &[], "NetBack does not limit rates; remove it"),
    keys("mtu", &["1500"], "the MTU is 1500; remove it"),
    keys("vlan", &[], "declare a bridge with that vlan in host.cfg and use bridge="),
    keys("trusted untrusted", &["1"], "boot the guest with xen_netfront.trusted=0"),
];

/// One key of a table.
pub struct Setting {
    key: &'static str,
    group: &'static Unsupported,
}

impl Setting {
    pub fn key(&self) -> &'static str {
        self.key
    }

    pub fn judge(&self, value: &str) -> Option<Refusal> {
        (!self.group.harmless.contains(&value)).then(|| refusal(self.key, self.group.advice))
    }
}

pub fn all(table: &'static [Unsupported]) -> impl Iterator<Item = Setting> {
    table.iter().flat_map(|group| group.keys.split(' ').map(move |key| Setting { key, group }))
}

pub fn find(table: &'static [Unsupported], key: &str) -> Option<Setting> {
    all(table).find(|setting| setting.key == key)
}

pub fn refusal(setting: &str, help: &str) -> Refusal {
    Refusal::new(format!("`{setting}` is not supported"), help)
}

/// Every key that is refused by name, in a guest's file or in a disk or vif spec.
pub fn unsupported_settings() -> impl Iterator<Item = &'static str> {
    [GUEST, DISK, VIF].into_iter().flat_map(all).map(|setting| setting.key)
}
