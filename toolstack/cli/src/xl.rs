//! Keeps `xl`'s prefixes, and explains a word that is no command: an ambiguous prefix, or a command
//! that only `xl` has.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Error, anyhow};
use clap::Parser;

use crate::args::{Arguments, Command};

/// The commands that `xl` has too.
const SHARED: &str = "create list console vncviewer shutdown reboot destroy pause unpause domid \
    domname rename vcpu-list top block-attach block-detach block-list network-attach \
    network-detach network-list info dmesg help config-update cd-insert cd-eject \
    mem-set mem-max vcpu-set vcpu-pin sched-credit2 save restore migrate dump-core";

/// `xl`'s other commands, and what there is instead.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("migrate-receive remus", "use `xoar migrate`, or `xoar save -c` for a checkpoint"),
    ("suspend resume", "use `xoar pause` and `xoar unpause`"),
    (
        "pci-attach pci-detach pci-list pci-assignable-add pci-assignable-remove pci-assignable-list",
        "only service VMs get PCI devices, by assign_pci_device; see `xoar service privileges`",
    ),
    (
        "getenforce setenforce loadpolicy",
        "the policy is always enforced, and `xoar image` fixes it",
    ),
    ("uptime vm-list claims sharing", "see `xoar list` and `xoar info`"),
    ("button-press trigger sysrq", "use `xoar shutdown`, `xoar reboot` or `xoar destroy`"),
    ("channel-list qemu-monitor-command", "use `xoar console` or `xoar vncviewer`"),
    (
        "usbctrl-attach usbctrl-detach usbdev-attach usbdev-detach usb-list vtpm-attach vtpm-detach \
         vtpm-list vkb-attach vkb-detach vkb-list vdispl-attach vdispl-detach vdispl-list \
         vsnd-attach vsnd-detach vsnd-list",
        "the only devices are disks and vifs",
    ),
    (
        "sched-rtds cpupool-create cpupool-list cpupool-destroy \
         cpupool-rename cpupool-cpu-add cpupool-cpu-remove cpupool-migrate cpupool-numa-split \
         psr-hwinfo psr-cmt-attach psr-cmt-detach psr-cmt-show psr-cat-set psr-cat-show \
         psr-mba-set psr-mba-show",
        "all CPUs are in one pool; see `xoar sched-credit2` and `xoar vcpu-pin`",
    ),
    ("debug-keys set-parameters", "no Toolstack can change Xen's settings; see `xoar dmesg`"),
    ("devd", "NetBack and BlkBack plug their own devices"),
];

/// `xl` if the program is installed under that name.
pub fn program_name() -> &'static str {
    let path = std::env::args_os().next().unwrap_or_default();
    if Path::new(&path).ends_with("xl") { "xl" } else { "xoar" }
}

/// Reads the command line. A prefix of just one of `xl`'s commands, such as `cr`, means that one,
/// whichever of Xoar's own start the same.
pub fn parse() -> Arguments {
    let mut words = Vec::from_iter(std::env::args_os());
    let arguments = Arguments::parse_from(&words);
    let Command::Other(rest) = &arguments.command else { return arguments };
    let lacking = UNSUPPORTED.iter().flat_map(|(names, _)| names.split_whitespace());
    let mut meant = SHARED.split(' ').chain(lacking).filter(|name| name.starts_with(&rest[0]));
    let (Some(name), None) = (meant.next(), meant.next()) else { return arguments };
    let position = words.len() - rest.len();
    words[position] = OsString::from(name);
    Arguments::parse_from(words)
}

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
