//! Explains a word that is no command: an ambiguous prefix, or a command that only `xl` has.

use anyhow::{Error, anyhow};

/// `xl`'s other commands, and what there is instead.
const UNSUPPORTED: &[(&str, &str)] = &[
    (
        "save restore migrate migrate-receive remus dump-core",
        "no service VM can read a guest's memory",
    ),
    ("suspend resume", "use `xoar pause` and `xoar unpause`"),
    (
        "mem-set mem-max vcpu-set config-update rename",
        "change the config and create the guest again",
    ),
    (
        "pci-attach pci-detach pci-list pci-assignable-add pci-assignable-remove pci-assignable-list",
        "only service VMs get PCI devices, by assign_pci_device; see `xoar service privileges`",
    ),
    (
        "getenforce setenforce loadpolicy",
        "the policy is always enforced, and `xoar image` fixes it",
    ),
    ("top uptime vm-list vcpu-list claims sharing", "see `xoar list` and `xoar info`"),
    ("cd-insert cd-eject", "use `xoar block-attach` and `xoar block-detach`"),
    ("button-press trigger sysrq", "use `xoar shutdown`, `xoar reboot` or `xoar destroy`"),
    ("channel-list qemu-monitor-command", "use `xoar console` or `xoar vncviewer`"),
    (
        "usbctrl-attach usbctrl-detach usbdev-attach usbdev-detach usb-list vtpm-attach vtpm-detach \
         vtpm-list vkb-attach vkb-detach vkb-list vdispl-attach vdispl-detach vdispl-list \
         vsnd-attach vsnd-detach vsnd-list",
        "the only devices are disks and vifs",
    ),
    (
        "vcpu-pin sched-credit sched-credit2 sched-rtds cpupool-create cpupool-list cpupool-destroy \
         cpupool-rename cpupool-cpu-add cpupool-cpu-remove cpupool-migrate cpupool-numa-split \
         psr-hwinfo psr-cmt-attach psr-cmt-detach psr-cmt-show psr-cat-set psr-cat-show \
         psr-mba-set psr-mba-show",
        "no Toolstack controls how CPUs are shared",
    ),
    ("debug-keys set-parameters", "no Toolstack can change Xen's settings; see `xoar dmesg`"),
    ("devd", "NetBack and BlkBack plug their own devices"),
];

pub fn explain(word: &str, program: &clap::Command) -> Error {
    let shown = word.escape_debug();
    let names = program.get_subcommands().map(clap::Command::get_name);
    let candidates: Vec<_> = names.filter(|name| name.starts_with(word)).collect();
    if candidates.len() > 1 {
        return anyhow!("'{shown}' is ambiguous: {}", candidates.join(", "));
    }
    let unsupported: Vec<_> = UNSUPPORTED
        .iter()
        .flat_map(|(names, instead)| names.split_whitespace().map(move |name| (name, instead)))
        .filter(|(name, _)| name.starts_with(word))
        .collect();
    let only = unsupported.first().filter(|_| unsupported.len() == 1);
    match unsupported.iter().find(|(name, _)| *name == word).or(only) {
        Some((name, instead)) => anyhow!("Xoar does not support xl's '{name}'; {instead}"),
        None => anyhow!("there is no command '{shown}'; `xoar help` lists them"),
    }
}
