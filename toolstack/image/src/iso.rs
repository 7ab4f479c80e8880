//! Puts Xen, the Bootstrapper, the boot archive and the policy on a GRUB image for CD or USB.

use std::fs;
use std::path::Path;
use std::process::Command;

use xoar_config::{Class, Host};

use crate::{Error, Parts};

/// What the Bootstrapper needs beside the archive.
const BOOTSTRAPPER_MIB: usize = 16;
/// Each Toolstack's share of the audit ring.
const AUDIT_RECORDS: usize = 4096;
/// Cures for QEMU's faults and costs; `docs/lab.md` explains each.
const LAB_OPTIONS: &str = "console=com1 iommu=no-sharept spec-ctrl=no xoar-avoid-cpu0 \
                           bootscrub=0 smt=1 tsc=stable svm-exit-after-irq";
/// The SMBIOS product name of the lab's machine.
pub const LAB_PRODUCT: &str = "xoar-lab";
/// `grub-mkrescue` silently leaves out a platform that is not installed.
const PLATFORMS: [(&str, &str); 2] =
    [("/usr/lib/grub/i386-pc", "grub-pc-bin"), ("/usr/lib/grub/x86_64-efi", "grub-efi-amd64-bin")];
const GRUB_MODULES: &str = "normal configfile multiboot2 gzio iso9660 search part_gpt part_msdos";

pub struct Boot<'a> {
    pub host: &'a Host,
    pub parts: &'a Parts,
    pub policy: &'a Path,
    pub archive: &'a [u8],
    pub lab: bool,
}

impl Boot<'_> {
    /// One that is not for the lab alone has a second entry, which only the lab's machine picks.
    fn menu(&self) -> String {
        let emulated = self.entry(" in the lab", LAB_OPTIONS);
        if self.lab {
            return format!("set timeout=0\n{emulated}");
        }
        format!(
            "set timeout=0\n\
             insmod all_video\n\
             smbios --type 1 --get-string 5 --set product\n\
             if [ \"$product\" = {LAB_PRODUCT} ]; then set default=1; fi\n\
             {}{emulated}",
            self.entry("", "console=com1,vga")
        )
    }

    fn entry(&self, title: &str, machine: &str) -> String {
        let memory = self.archive.len().div_ceil(1 << 20) + BOOTSTRAPPER_MIB;
        format!(
            "menuentry 'Xoar: {name}{title}' {{\n\
             \tmultiboot2 /boot/xen.gz dom0=pvh dom0_max_vcpus=1 dom0_mem={memory}M \
             flask=enforcing conring_size=256k com1=115200,8n1 {machine} {settings} {extra}\n\
             \tmodule2 /boot/bootstrapper\n\
             \tmodule2 /boot/archive\n\
             \tmodule2 /boot/policy\n\
             }}\n",
            name = self.host.name,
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

    pub fn write(&self, work: &Path, iso: &Path) -> Result<(), Error> {
        let (root, boot) = (work.join("root"), work.join("root/boot"));
        fs::create_dir_all(boot.join("grub")).map_err(Error::file(&boot))?;
        for (name, content) in [
            ("xen.gz", &self.parts.read("xen/xen.gz")?[..]),
            ("bootstrapper", &self.parts.read("bin/bootstrapper")?),
            ("archive", self.archive),
            ("policy", &crate::file::read(self.policy)?),
            ("grub/grub.cfg", self.menu().as_bytes()),
        ] {
            let path = boot.join(name);
            fs::write(&path, content).map_err(Error::file(&path))?;
        }

        let folder = iso.parent().filter(|path| *path != Path::new("")).unwrap_or(Path::new("."));
        let hidden = crate::credentials::private_draft(folder).map_err(Error::file(folder))?;
        let draft = hidden.path().join("image.iso");
        let mut grub = Command::new("grub-mkrescue");
        grub.args(["--fonts=", "--locales=", "--themes="]);
        if self.lab {
            grub.arg(format!("--directory={}", PLATFORMS[0].0));
            // Otherwise every installed platform would need these, and GRUB for Xen lacks one.
            grub.arg(format!("--install-modules={GRUB_MODULES}"));
        } else if let Some((_, package)) = PLATFORMS.iter().find(|(at, _)| !Path::new(at).exists())
        {
            return Err(Error::Grub(format!(
                "an image for BIOS and UEFI needs {package}; install it"
            )));
        }
        let output = grub.arg("-o").arg(&draft).arg(root).output().map_err(Error::NoGrub)?;
        if !output.status.success() {
            return Err(Error::Grub(String::from_utf8_lossy(&output.stderr).trim().into()));
        }
        // `grub-mkrescue` gives the file the usual permissions.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o600);
        fs::set_permissions(&draft, private).map_err(Error::file(iso))?;
        fs::rename(draft, iso).map_err(Error::file(iso))
    }
}
