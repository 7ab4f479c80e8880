//! GRUB's menu, and Xen's options in it.

use xoar_config::{Class, Host};

/// What the Bootstrapper needs beside the archive. Xen adds any holes in the machine's memory.
const BOOTSTRAPPER_MIB: usize = 16;
/// Each Toolstack's share of the audit ring.
const AUDIT_RECORDS: usize = 4096;
/// The boot domain needs none of the firmware's reserved ranges, which can be huge. Xen cannot give
/// its devices to a VT-d of three levels that shares the CPU's tables. No domain handles the NMI of
/// a hardware error, and the host must not run on after one. With Xen's own rate limit, a guest that
/// spins would delay each of a neighbour's disk requests by a millisecond. What one guest
/// gives back, another's balloon may get, so Xen scrubs it.
const OPTIONS: &str = "dom0=pvh dom0_max_vcpus=1 dom0-iommu=map-reserved=0 iommu=no-sharept \
                       nmi=fatal conring_size=256k com1=115200,8n1 sched_ratelimit_us=100 \
                       scrub-domheap";
const SCREEN: &str = "console=com1,vga vga=$video,keep";
/// Cures for QEMU's faults and costs; `docs/lab.md` explains each.
const LAB_OPTIONS: &str = "console=com1 spec-ctrl=no xoar-avoid-cpu0 bootscrub=0 smt=1 \
                           tsc=stable svm-exit-after-irq";
/// The SMBIOS product name of the lab's machine.
pub const LAB_PRODUCT: &str = "xoar-lab";
/// With UEFI, Xen would choose the largest mode, which a BMC may not show. It can keep GRUB's only
/// if GRUB has set that through the firmware, and not with a driver of its own.
const VIDEO: &str = r#"if [ "$grub_platform" = pc ]; then
	insmod all_video
	set video=text-80x50
else
	insmod efi_gop
	set video=current
fi"#;
/// UEFI firmware copies the menu to the serial line by itself, if it is set to.
const SERIAL_MENU: &str = r#"if [ "$grub_platform" = pc ]; then
	if serial --unit=0 --speed=115200; then
		terminal_input --append serial
		terminal_output --append serial
	fi
fi"#;

pub struct Menu<'a> {
    pub host: &'a Host,
    pub archive_bytes: usize,
    pub microcode: bool,
}

impl Menu<'_> {
    pub fn for_the_lab(&self) -> String {
        format!("set timeout=0\n{}", self.lab_entry())
    }

    /// The lab's machine picks its own entry at once, and no other is offered it.
    pub fn for_any_machine(&self) -> String {
        let (ucode, microcode) =
            if self.microcode { (" ucode=-1", "\tmodule2 /boot/microcode\n") } else { ("", "") };
        let options = format!("{SCREEN}{ucode}");
        let host = self.entry(&format!("'Xoar: {}'", self.host.name), &options, "", microcode);
        let report =
            self.entry("'Hardware report' --hotkey=r", &options, host_plan::REPORT, microcode);
        format!(
            "{VIDEO}\n\
             smbios --type 1 --get-string 5 --set product\n\
             if [ \"$product\" = {LAB_PRODUCT} ]; then\n{}else\n\
             {SERIAL_MENU}\nset timeout=3\n{host}{report}fi\n",
            self.for_the_lab()
        )
    }

    fn lab_entry(&self) -> String {
        self.entry(&format!("'Xoar: {} in the lab'", self.host.name), LAB_OPTIONS, "", "")
    }

    /// `task` is the Bootstrapper's command line.
    fn entry(&self, heading: &str, machine: &str, task: &str, more_modules: &str) -> String {
        let memory = self.archive_bytes.div_ceil(1 << 20) + BOOTSTRAPPER_MIB;
        format!(
            "menuentry {heading} {{\n\
             \tmultiboot2 /boot/xen.gz {OPTIONS} dom0_mem={memory}M {machine} {settings} {extra}\n\
             \tmodule2 /boot/bootstrapper {task}\n\
             \tmodule2 /boot/archive\n\
             \tmodule2 /boot/policy\n\
             {more_modules}}}\n",
            settings = self.settings(),
            extra = self.host.xen_extra,
        )
    }

    /// The options for Xen that follow from the host's folder.
    fn settings(&self) -> String {
        let Host { debug_keys, shared_groups, .. } = self.host;
        let records = AUDIT_RECORDS * self.host.of_class(Class::Toolstack).count();
        let mut options = vec![format!("xoar-audit-records={records}")];
        options.extend(debug_keys.then(|| "xoar-debug-keys".into()));
        if !shared_groups.is_empty() {
            options.push(format!("xoar-shared-groups={}", shared_groups.join(",")));
        }
        options.join(" ")
    }
}
