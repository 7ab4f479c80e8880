//! The GRUB script that starts one image, from the medium or as an update, and Xen's options in it.

use host_update::Report;
use xoar_config::{Class, Host};

use crate::edition::Edition;

/// What the Bootstrapper needs beside the archive. Xen adds any holes in the machine's memory.
const BOOTSTRAPPER_MIB: usize = 16;
/// Each Toolstack's share of the audit ring.
const AUDIT_RECORDS: usize = 4096;
/// The boot domain needs none of the firmware's reserved ranges, which can be huge. Xen cannot give
/// its devices to a VT-d of three levels that shares the CPU's tables. No domain handles the NMI of
/// a hardware error, and the host must not run on after one. With Xen's own rate limit, a guest that
/// spins would delay each of a neighbour's disk requests by a millisecond. What one guest gives
/// back, another's balloon may get, so Xen scrubs it.
const OPTIONS: &str = "dom0=pvh dom0_max_vcpus=1 dom0-iommu=map-reserved=0 iommu=no-sharept \
                       nmi=fatal conring_size=256k com1=115200,8n1 sched_ratelimit_us=100 \
                       scrub-domheap";
const SCREEN: &str = "console=com1,vga vga=$video,keep";
/// Cures for QEMU's faults and costs; `docs/lab.md` explains each.
const LAB_OPTIONS: &str = "console=com1 spec-ctrl=no xoar-avoid-cpu0 bootscrub=0 smt=1 \
                           tsc=stable svm-exit-after-irq";
/// The SMBIOS product name of the lab's machine.
pub const LAB_PRODUCT: &str = "xoar-lab";
pub const FIND_PRODUCT: &str = "smbios --type 1 --get-string 5 --set product";
/// With UEFI, Xen would choose the largest mode, which a BMC may not show. It can keep GRUB's only
/// if GRUB has set that through the firmware, and not with a driver of its own.
const VIDEO: &str = r#"if [ "$grub_platform" = pc ]; then
	insmod all_video
	set video=text-80x50
else
	insmod efi_gop
	set video=current
fi"#;

pub struct Start<'a> {
    pub host: &'a Host,
    pub edition: &'a Edition,
    pub archive_bytes: usize,
    pub microcode: bool,
}

impl Start<'_> {
    pub fn for_the_lab(&self) -> String {
        self.trial() + &self.boot(LAB_OPTIONS, false)
    }

    pub fn for_any_machine(&self) -> String {
        let ucode = if self.microcode { " ucode=-1" } else { "" };
        format!(
            "{}{VIDEO}\n{FIND_PRODUCT}\nif [ \"$product\" = {LAB_PRODUCT} ]; then\n{}else\n{}fi\n",
            self.trial(),
            self.boot(LAB_OPTIONS, false),
            self.boot(&format!("{SCREEN}{ucode}"), self.microcode),
        )
    }

    /// Xen gives a Toolstack half as long again as the trial, to end the host in order.
    fn trial(&self) -> String {
        let limit = self.edition.trial_s + self.edition.trial_s / 2;
        format!(
            "set xoar_limit=\n\
             if [ -n \"$xoar_trial\" ]; then set xoar_limit=xoar-trial={limit}; fi\n"
        )
    }

    /// The script ends only if a file does not load.
    fn boot(&self, machine: &str, microcode: bool) -> String {
        let (key, report) = (host_plan::KEY_OPTION, Report::WORDS);
        let mut loads = vec![
            format!("multiboot2 $xoar_files/xen.gz $xoar_limit {}", self.xen_options(machine)),
            format!("module2 $xoar_files/bootstrapper $xoar_task {key}=$xoar_key {report}"),
            "module2 $xoar_files/archive".into(),
            "module2 $xoar_files/policy".into(),
        ];
        loads.extend(microcode.then(|| "module2 $xoar_files/microcode".into()));
        let conditions = String::from_iter(loads.iter().map(|load| format!("if {load}\nthen ")));
        format!("{conditions}boot\n{}", "fi\n".repeat(loads.len()))
    }

    pub fn lab_options(&self) -> String {
        self.xen_options(LAB_OPTIONS)
    }

    fn xen_options(&self, machine: &str) -> String {
        let memory = self.archive_bytes.div_ceil(1 << 20) + BOOTSTRAPPER_MIB;
        let (settings, extra) = (self.settings(), &self.host.xen_extra);
        format!("{OPTIONS} dom0_mem={memory}M {machine} {settings} {extra}")
    }

    /// The options for Xen that follow from the host's folder, and the image's name.
    fn settings(&self) -> String {
        let Host { debug_keys, shared_groups, cpu_baseline, .. } = self.host;
        let records = AUDIT_RECORDS * self.host.of_class(Class::Toolstack).count();
        let name = &self.edition.image.name;
        let mut options = vec![format!("xoar-image={name} xoar-audit-records={records}")];
        options.extend(debug_keys.then(|| "xoar-debug-keys".into()));
        if let Some(words) = cpu_baseline {
            let words = Vec::from_iter(words.iter().map(|word| format!("{word:x}")));
            options.push(format!("xoar-cpu-baseline={}", words.join("-")));
        }
        if !shared_groups.is_empty() {
            options.push(format!("xoar-shared-groups={}", shared_groups.join(",")));
        }
        options.join(" ")
    }
}
