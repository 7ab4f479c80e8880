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
/// For a hint that changes nothing that a guest could notice.
const ANY: &[&str] = &["*"];

pub const GUEST: &[Unsupported] = &[
    keys(
        "bootloader_args",
        &["", "-q", "--quiet"],
        "GRUB follows the menu on the guest's disk; say it there",
    ),
    keys("bootloader_restrict bootloader_user device_model dm_restrict shadow_memory", ANY, ""),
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
        "vfb vkb sdl opengl spice parallel monitor",
        OFF,
        "use `xoar console`, or an HVM guest and `xoar vncviewer`",
    ),
    keys(
        "vnclisten vncdisplay vncpasswd vncconsole",
        &["0", "", "127.0.0.1", "localhost"],
        "the screen is reached through the API alone; use `xoar vncviewer`",
    ),
    keys("vncunused", ANY, ""),
    keys("keymap", &["en-us"], "use a viewer that sends key codes, such as TigerVNC"),
    keys("videoram", &["4", "8", "16"], "an HVM guest has 16 MiB of it; remove it"),
    keys(
        "usbctrl usbdev usbversion soundhw vsnd vdispl vtpm p9 pvcalls channel virtio",
        OFF,
        "guests have disks, vifs, a console and a screen only; remove it",
    ),
    keys("bios", &["seabios"], "an HVM guest starts in SeaBIOS; remove it"),
    keys("hdtype", &["ide"], "hda is an IDE disk and sda a SCSI disk; remove it"),
    keys("device_model_version", &["qemu-xen"], "a QemuVM runs Debian's QEMU; remove it"),
    keys("device_model_stubdomain_override hpet", &["1"], "it is always on; remove it"),
    keys(
        "timer_mode",
        &["1", "no_delay_for_missed_ticks"],
        "the guest's clock keeps up; remove it",
    ),
    keys(
        "bios_path_override device_model_override device_model_args viridian mmio_hole smbios \
         acpi_firmware acpi_s3 acpi_s4 ms_vm_genid",
        OFF,
        "every HVM guest has the same PC; remove it",
    ),
    keys("pvshim", &["1"], "a PV guest always runs in the shim; remove it"),
    keys("pae acpi apic nx hap", &["1"], "it is always on; remove it"),
    keys(
        "localtime rtc_timeoffset",
        OFF,
        "the guest's clock is in UTC; set the time zone inside the guest",
    ),
    keys(
        "nestedhvm altp2m altp2mhvm cpuid msr_relaxed tsc_mode vpmu nomigrate \
         max_grant_frames max_maptrack_frames max_grant_version \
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
        let harmless = self.group.harmless == ANY || self.group.harmless.contains(&value);
        (!harmless).then(|| refusal(self.key, self.group.advice))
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

/// Every key that is refused by name or has no effect, in a guest's file or in a disk or vif spec.
pub fn unsupported_settings() -> impl Iterator<Item = &'static str> {
    [GUEST, DISK, VIF].into_iter().flat_map(all).map(|setting| setting.key)
}
