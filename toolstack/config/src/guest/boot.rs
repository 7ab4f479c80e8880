//! What a guest starts: a kernel from a volume, GRUB, or an HVM guest's BIOS.

use super::reader::Reader;
use crate::spec::file_name;
use crate::unsupported::Verdict;
use crate::{Diagnostic, GuestType, Located, Refusal};

/// Each of these reads a boot menu on the guest's own disk, as Xoar's GRUB does.
const GRUBS: [&str; 6] = [
    "pygrub",
    "pvgrub64",
    "pv-grub-x86_64.gz",
    "pv-grub-x86_64",
    "grub-x86_64-xen.bin",
    "grub-i386-xen_pvh.bin",
];

impl Reader {
    fn path(&mut self, key: &'static str) -> Result<Option<Located<String>>, Diagnostic> {
        Ok(self.settings.text(key)?.filter(|path| !path.is_empty()))
    }

    pub(super) fn boot(&mut self) -> Result<(), Diagnostic> {
        let hvm = self.guest.kind == GuestType::Hvm;
        let is_grub = |path: &str| !hvm && GRUBS.contains(&file_name(path));
        for key in ["bootloader", "firmware"] {
            match self.path(key)? {
                Some(path) if is_grub(&path) => self.guest.bootloader = true,
                Some(path)
                    if hvm && key == "firmware" && ["bios", "seabios"].contains(&&**path) => {}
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

        if !hvm && !self.guest.bootloader {
            [self.guest.kernel, self.guest.ramdisk, self.guest.cmdline] =
                [kernel, ramdisk, cmdline].map(|text| text.map(|text| text.value));
            return Ok(());
        }
        let help = "this guest boots by the menu on its own disk; say it there";
        for (key, path) in [("kernel", kernel), ("ramdisk", ramdisk)] {
            path.inspect(|path| self.note(Verdict::refused(key, help), &path.span));
        }
        if let Some(cmdline) = cmdline {
            self.warn([Refusal::new("this command line has no effect", help)], &cmdline.span);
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
