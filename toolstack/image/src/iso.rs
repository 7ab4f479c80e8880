//! Puts a boot medium's files on a GRUB image for CD or USB.

use std::fs;
use std::path::Path;
use std::process::Command;

use host_update::medium;

use crate::Error;

/// `grub-mkrescue` silently leaves out a platform that is not installed.
const PLATFORMS: [(&str, &str); 2] =
    [("/usr/lib/grub/i386-pc", "grub-pc-bin"), ("/usr/lib/grub/x86_64-efi", "grub-efi-amd64-bin")];
const GRUB_MODULES: &str = "normal configfile multiboot2 gzio iso9660 search part_gpt part_msdos";

/// Each of the `files` has its absolute path on the medium.
pub fn write(files: &[(String, Vec<u8>)], lab: bool, work: &Path, iso: &Path) -> Result<(), Error> {
    let root = work.join("root");
    for (path, content) in files {
        let path = root.join(path.trim_start_matches('/'));
        let folder = fs::create_dir_all(path.parent().unwrap_or(&root));
        folder.and_then(|()| fs::write(&path, content)).map_err(Error::file(&path))?;
    }

    let folder = iso.parent().filter(|path| *path != Path::new("")).unwrap_or(Path::new("."));
    let hidden = crate::credentials::private_draft(folder).map_err(Error::file(folder))?;
    let draft = hidden.path().join("image.iso");
    let mut grub = Command::new("grub-mkrescue");
    grub.args(["--fonts=", "--locales=", "--themes="]);
    if lab {
        grub.arg(format!("--directory={}", PLATFORMS[0].0));
        // Otherwise every installed platform would need these, and GRUB for Xen lacks one.
        grub.arg(format!("--install-modules={GRUB_MODULES} {}", medium::GRUB_MODULES));
    } else if let Some((_, package)) = PLATFORMS.iter().find(|(at, _)| !Path::new(at).exists()) {
        return Err(Error::Grub(format!("an image for BIOS and UEFI needs {package}; install it")));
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
