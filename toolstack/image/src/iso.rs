//! Puts Xen, the Bootstrapper and the modules that go with them on a GRUB image for CD or USB.

use std::fs;
use std::path::Path;
use std::process::Command;

use xoar_config::Host;

use crate::menu::Menu;
use crate::{Error, Parts};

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
    pub fn write(&self, work: &Path, iso: &Path) -> Result<(), Error> {
        let (root, boot) = (work.join("root"), work.join("root/boot"));
        fs::create_dir_all(boot.join("grub")).map_err(Error::file(&boot))?;
        let microcode = if self.lab { None } else { self.parts.microcode()? };
        let archive_bytes = self.archive.len();
        let menu = Menu { host: self.host, archive_bytes, microcode: microcode.is_some() };
        let menu = if self.lab { menu.for_the_lab() } else { menu.for_any_machine() };
        let files = [
            ("xen.gz", &self.parts.read("xen/xen.gz")?[..]),
            ("bootstrapper", &self.parts.read("bin/bootstrapper")?),
            ("archive", self.archive),
            ("policy", &crate::file::read(self.policy)?),
            ("grub/grub.cfg", menu.as_bytes()),
        ];
        let microcode = microcode.as_deref().map(|content| ("microcode", content));
        for (name, content) in files.into_iter().chain(microcode) {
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
