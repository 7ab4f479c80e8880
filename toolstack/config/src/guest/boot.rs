//! What a guest starts: a kernel from a volume, GRUB, or an HVM guest's BIOS.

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
        let mut is_pygrub = false;
        for key in ["bootloader", "firmware"] {
            match self.path(key)? {
                Some(path) if is_grub(&path) => {
                    self.guest.bootloader = true;
                    is_pygrub |= key == "bootloader";
                }
                Some(path) if hvm && key == "firmware" && BIOSES.contains(&&**path) => {}
                Some(path) if hvm && key == "bootloader" => {
                    let help = "as in xl, an HVM guest starts in its BIOS; remove it";
                    self.note(Verdict::passed_over(key, help), &path.span);
                }
                Some(path) => {
                    let help = match hvm {
                        true => "an HVM guest starts in SeaBIOS; remove it",
                        false => "write bootloader = \"pygrub\", or name a kernel",
                    };
                    let setting = format!("{key} = \"{}\"", *path);
                    self.note(Verdict::refused(&setting, help), &path.span);
                }
                None => {}
            }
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
