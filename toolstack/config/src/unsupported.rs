//! The `xl` settings that Xoar does not carry out, each with the nearest alternative.
//!
//! One is refused if doing without it would drop a protection, lose data or start another system
//! than the one meant. Any other is passed over with a warning.

use crate::Refusal;

/// Keys that are not carried out, for one reason.
pub struct Unsupported {
    /// Separated by spaces. One that ends in `*` stands for all that start as it does.
    keys: &'static str,
    /// The values that ask for what Xoar does anyway.
    harmless: Values,
    advice: &'static str,
    refused: bool,
}

type Values = &'static [&'static str];

const fn refuse(keys: &'static str, harmless: Values, advice: &'static str) -> Unsupported {
    Unsupported { keys, harmless, advice, refused: true }
}

const fn warn(keys: &'static str, harmless: Values, advice: &'static str) -> Unsupported {
    Unsupported { keys, harmless, advice, refused: false }
}

const OFF: Values = &["0", "none", ""];
/// For a hint that changes nothing that a guest could notice.
const ANY: Values = &["*"];
const HARDWARE: &str =
    "only service VMs drive hardware; use assign_pci_device in a serviceVM block";
const DEVICES: &str = "guests have disks, vifs, a console and a screen only; remove it";
const ONE_PC: &str = "every HVM guest has the same PC; remove it";
const ONE_MACHINE: &str = "the Builder gives every guest the same virtual machine; remove it";
const ONE_POOL: &str = "all guests share all CPUs equally; remove it";

pub const GUEST: &[Unsupported] = &[
    refuse("pci ioports iomem irqs dtdev driver_domain gfx_passthru", OFF, HARDWARE),
    refuse(
        "seclabel init_seclabel device_model_stubdomain_seclabel",
        &[],
        "the policy is generated, and all guests have one label; remove it",
    ),
    refuse("pool llc_colors", &["Pool-0"], ONE_POOL),
    refuse("usbdev vtpm p9 pvcalls virtio tee", OFF, DEVICES),
    refuse("bios", &["seabios", "rombios"], "an HVM guest starts in SeaBIOS; remove it"),
    refuse(
        "bios_path_override firmware_override acpi_firmware smbios_firmware device_model_args \
         device_model_args_hvm device_model_args_pv",
        OFF,
        ONE_PC,
    ),
    refuse("altp2m altp2mhvm device_tree", &["0", "disabled", ""], ONE_MACHINE),
    warn(
        "bootloader_restrict bootloader_user device_model device_model_user dm_restrict nographic \
         oos shadow_memory vncunused vpt_align",
        ANY,
        "",
    ),
    warn(
        "pci_permissive pci_msitranslate pci_power_mgmt pci_seize rdm rdm_mem_boundary \
         passthrough e820_host",
        &["0", "none", "", "default", "disabled"],
        HARDWARE,
    ),
    warn("cpus cpus_soft cpu_weight period slice latency extratime vnuma", &["all"], ONE_POOL),
    warn("cap", OFF, ONE_POOL),
    warn(
        "vfb vkb vkb_device sdl opengl display xauthority parallel monitor spice spicehost \
         spiceport spicetls_port spicedisable_ticketing spicepasswd spiceagent_mouse spicevdagent \
         spice_clipboard_sharing spiceusbredirection spice_image_compression spice_streaming_video",
        OFF,
        "use `xoar console`, or an HVM guest and `xoar vncviewer`",
    ),
    warn(
        "vnclisten vncdisplay vncpasswd vncconsole vncviewer",
        &["0", "", "127.0.0.1", "localhost"],
        "the screen is reached through the API alone; use `xoar vncviewer`",
    ),
    warn("keymap", &["en-us"], "use a viewer that sends key codes, such as TigerVNC"),
    warn("videoram", &["4", "8", "16"], "an HVM guest has 16 MiB of it; remove it"),
    warn("usbctrl usbversion soundhw vsnd vdispl channel vif2", OFF, DEVICES),
    warn("hdtype", &["ide"], "hda is an IDE disk and sda a SCSI disk; remove it"),
    warn("device_model_version", &["qemu-xen"], "a QemuVM runs Debian's QEMU; remove it"),
    warn(
        "stubdomain_kernel stubdomain_ramdisk stubdomain_cmdline stubdomain_memory",
        &[""],
        "the host's qemu.cfg says what every QemuVM is; remove it",
    ),
    warn(
        "timer_mode",
        &["1", "no_delay_for_missed_ticks"],
        "the guest's clock keeps up; remove it",
    ),
    warn(
        "device_model_override viridian mmio_hole smbios acpi_s3 acpi_s4 ms_vm_genid \
         acpi_laptop_slate vendor_device hvm_pirq",
        OFF,
        ONE_PC,
    ),
    warn("pvshim", &["1"], "a PV guest always runs in the shim; remove it"),
    warn(
        "pvshim_path pvshim_cmdline pvshim_extra",
        &[""],
        "every PV guest has the host's shim; remove it",
    ),
    warn("gic_version vuart nr_spis sve", OFF, "it is for Arm, as in xl; remove it"),
    warn(
        "pae acpi apic nx hap hpet device_model_stubdomain_override",
        &["1"],
        "it is always on; remove it",
    ),
    warn(
        "localtime rtc_timeoffset",
        OFF,
        "the guest's clock is in UTC; set the time zone inside the guest",
    ),
    warn(
        "nestedhvm cpuid msr_relaxed tsc_mode vpmu nomigrate max_grant_frames \
         max_maptrack_frames max_grant_version max_event_channels on_soft_reset mca_caps \
         vmtrace_buf_kb xend_suspend_evtchn_compat",
        &["0", "none", "", "default"],
        ONE_MACHINE,
    ),
    warn("uuid", &[], "a guest is known by its name and serial number; remove it"),
];

pub const DISK: &[Unsupported] = &[
    refuse(
        "script",
        &["block", "/etc/xen/scripts/block"],
        "BlkBack runs no scripts; import the data as a volume",
    ),
    refuse(
        "colo colo-host colo-port colo-export active-disk hidden-disk",
        &[],
        "disks are not replicated; remove it",
    ),
    refuse("untrusted", &[], "boot the guest with xen_blkfront.trusted=0"),
    refuse("specification", &["xen"], "disks use Xen's block protocol; remove it"),
    warn("backendtype", &["phy"], "BlkBack serves every disk; remove it"),
    warn("grant_usage", ANY, ""),
];

const NO_SCRIPTS: &str = "NetBack runs no scripts; declare a bridge in host.cfg and use bridge=";
const DISTRUST: &str = "boot the guest with xen_netfront.trusted=0";

pub const VIF: &[Unsupported] = &[
    // A routed guest would land on a bridge that it was kept off.
    refuse("script", &["vif-bridge", "/etc/xen/scripts/vif-bridge"], NO_SCRIPTS),
    refuse("vlan", &[], "use the bridge= that has that vlan; `xoar bridge add` makes one"),
    refuse("forwarddev colo_*", &[], "vifs are not replicated; remove it"),
    refuse("trusted", &["", "1"], DISTRUST),
    refuse("untrusted", &["0"], DISTRUST),
    warn("gatewaydev netdev", &[], NO_SCRIPTS),
    warn("vifname devid", &[], "vifs are numbered in order and have no host-side name; remove it"),
    warn("accel", ANY, ""),
];

/// What becomes of a setting that is not carried out.
pub enum Verdict {
    Refused(Refusal),
    PassedOver(Refusal),
}

impl Verdict {
    pub fn refused(setting: &str, help: &str) -> Self {
        Self::Refused(Refusal::new(format!("`{setting}` is not supported"), help))
    }

    pub fn passed_over(setting: &str, help: &str) -> Self {
        Self::PassedOver(Refusal::new(format!("`{setting}` has no effect"), help))
    }

    /// Adds it to the one list or the other.
    pub fn add_to(self, refused: &mut Vec<Refusal>, remarks: &mut Vec<Refusal>) {
        match self {
            Self::Refused(refusal) => refused.push(refusal),
            Self::PassedOver(remark) => remarks.push(remark),
        }
    }
}

/// One key of a table.
pub struct Setting {
    key: &'static str,
    group: &'static Unsupported,
}

impl Setting {
    pub fn key(&self) -> &'static str {
        self.key
    }

    pub fn judge(&self, value: &str) -> Option<Verdict> {
        let Unsupported { harmless, advice, refused, .. } = *self.group;
        let verdict = if refused { Verdict::refused } else { Verdict::passed_over };
        (harmless != ANY && !harmless.contains(&value)).then(|| verdict(self.key, advice))
    }
}

pub fn all(table: &'static [Unsupported]) -> impl Iterator<Item = Setting> {
    table.iter().flat_map(|group| group.keys.split(' ').map(move |key| Setting { key, group }))
}

pub fn find(table: &'static [Unsupported], key: &str) -> Option<Setting> {
    let is =
        |name: &str| name.strip_suffix('*').map_or(name == key, |start| key.starts_with(start));
    all(table).find(|setting| is(setting.key))
}

/// Every key that is not carried out, in a guest's file or in a disk or vif spec, and whether it
/// is refused.
pub fn unsupported_settings() -> impl Iterator<Item = (&'static str, bool)> {
    [GUEST, DISK, VIF].into_iter().flat_map(all).map(|setting| (setting.key, setting.group.refused))
}
