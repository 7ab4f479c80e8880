//! What a guest starts: a kernel from a volume, GRUB, or an HVM guest's firmware.

use vm_settings::qemu::Pc;

use super::reader::Reader;
use crate::spec::file_name;
use crate::unsupported::Verdict;
use crate::{Diagnostic, GuestType, Located, Pygrub, Refusal};

/// Each of these reads a boot menu on the guest's own disk, as Xoar's GRUB does.
const GRUBS: [&str; 8] = [
    "pygrub",
    "pvgrub64",
    "pv-grub-x86_64.gz",
    "pv-grub-x86_64",
    "grub-x86_64-xen.bin",
    "grub-i386-xen_pvh.bin",
    "grub.xen",
    "grub.xen_pvh",
];
/// The ends of the paths of their kin for 32-bit PV guests, whose kernels Xoar's GRUB cannot start.
const SMALL_GRUBS: [&str; 4] =
    ["pv-grub-x86_32.gz", "pv-grub-x86_32", "grub-i386-xen.bin", "i386-xen/grub.xen"];
const BIOSES: [&str; 3] = ["bios", "seabios", "rombios"];
const UEFIS: [&str; 2] = ["uefi", "ovmf"];
/// Distributions have these in the names of their builds of OVMF with Secure Boot.
const SECURE: [&str; 4] = ["secboot", "smm", ".ms.", "-ms"];

fn is_small_grub(path: &str) -> bool {
    SMALL_GRUBS.iter().any(|end| path.ends_with(end))
}

impl Reader {
    fn path(&mut self, key: &'static str) -> Result<Option<Located<String>>, Diagnostic> {
        Ok(self.settings.text(key)?.filter(|path| !path.is_empty()))
    }

    pub(super) fn boot(&mut self) -> Result<(), Diagnostic> {
        let hvm = self.guest.kind == GuestType::Hvm;
        let is_grub = |path: &str| !hvm && GRUBS.contains(&file_name(path)) && !is_small_grub(path);
        let (mut is_pygrub, mut firmwares) = (false, Vec::new());
        let is_one = |names: &[&str], word: &str| names.contains(&&*word.to_ascii_lowercase());
        for key in ["bootloader", "firmware", "bios"] {
            match self.path(key)? {
                Some(name) if key == "bios" && !hvm && is_one(&BIOSES, &name) => {}
                Some(path) if key != "bios" && is_grub(&path) => {
                    self.guest.bootloader = true;
                    is_pygrub |= key == "bootloader";
                }
                Some(path) if hvm && key == "bootloader" => {
                    let help = "as in xl, an HVM guest starts in its firmware; remove it";
                    self.note(Verdict::passed_over(key, help), &path.span);
                }
                Some(name) if hvm && (is_one(&BIOSES, &name) || is_one(&UEFIS, &name)) => {
                    firmwares.push(name.span.holds(is_one(&UEFIS, &name)));
                }
                Some(path) => {
                    let help = match hvm {
                        true => "an HVM guest starts in the host's seabios or ovmf; name one",
                        false => "write bootloader = \"pygrub\", or name a kernel",
                    };
                    let setting = format!("{key} = \"{}\"", *path);
                    self.note(Verdict::refused(&setting, help), &path.span);
                }
                None => {}
            }
        }
        if hvm {
            self.firmware(&firmwares)?;
        }
        let mut kernel = self.path("kernel")?;
        self.guest.bootloader |= kernel.take_if(|path| is_grub(path)).is_some();
        kernel.take_if(|path| hvm && file_name(path) == "hvmloader");
        let ramdisk = self.path("ramdisk")?;
        let cmdline = self.command_line()?;

        if let Some(path) = kernel.as_ref().filter(|path| is_small_grub(path)) {
            let message = "the host has no GRUB for 32-bit PV guests";
            self.warn([Refusal::new(message, "import this one as a volume")], &path.span);
        }

        if is_pygrub || !hvm && !self.guest.bootloader {
            let [kernel, ramdisk, cmdline] =
                [kernel, ramdisk, cmdline].map(|text| text.map(|text| text.value));
            self.guest.cmdline = cmdline;
            match is_pygrub {
                true => self.guest.pygrub = Pygrub { kernel, ramdisk, entry: None },
                false => (self.guest.kernel, self.guest.ramdisk) = (kernel, ramdisk),
            }
            return self.bootloader_args(is_pygrub);
        }
        let help = "this guest boots by the menu on its own disk; say it there";
        for (key, path) in [("kernel", kernel), ("ramdisk", ramdisk)] {
            path.inspect(|path| self.note(Verdict::refused(key, help), &path.span));
        }
        if let Some(cmdline) = cmdline {
            self.warn([Refusal::new("this command line has no effect", help)], &cmdline.span);
        }
        self.bootloader_args(false)
    }

    /// Gives an HVM guest its PC. `choices` say whether `firmware` and `bios` ask for UEFI.
    fn firmware(&mut self, choices: &[Located<bool>]) -> Result<(), Diagnostic> {
        if let [firmware, bios] = choices
            && firmware.value != bios.value
        {
            let error = bios.span.error("`bios` contradicts `firmware`", "remove one");
            return Err(error.against(&firmware.span));
        }
        let uefi = choices.iter().any(|choice| choice.value);
        self.guest.pc = Some(Pc { uefi, ..Pc::default() });
        let key = "bios_path_override";
        if uefi && let Some(path) = self.path(key)? {
            let name = file_name(&path).to_ascii_lowercase();
            let is_plain = name.contains("ovmf") && !SECURE.iter().any(|it| name.contains(it));
            let verdict = if is_plain { Verdict::passed_over } else { Verdict::refused };
            let help = "the guest starts in the host's OVMF, which has no Secure Boot; remove it";
            self.note(verdict(key, help), &path.span);
        }
        Ok(())
    }

    fn command_line(&mut self) -> Result<Option<Located<String>>, Diagnostic> {
        let root = self.settings.text("root")?.map(|r| r.span.holds(format!("root={}", *r)));
        let parts: Vec<_> = [root, self.settings.text("extra")?].into_iter().flatten().collect();
        let Some(cmdline) = self.settings.text("cmdline")? else {
            return Ok(parts.into_iter().reduce(|a, b| a.span.holds(format!("{} {}", *a, *b))));
        };
        for part in &parts {
            let unused = Refusal::new("`cmdline` overrides this", "move it into cmdline");
            self.warn([unused], &part.span);
        }
        Ok(Some(cmdline))
    }
}
