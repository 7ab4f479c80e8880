//! What a boot medium needs in order to start its host's updates. None of it is secret.

use crate::{Error, Image, Label, SigningKey};

/// The script that boots an update if there is one, and otherwise returns.
pub const SCRIPT: &str = "/boot/updates/updates.cfg";
/// The modules of GRUB that it uses.
pub const GRUB_MODULES: &str =
    "echo test probe minicmd gzio loopback loadenv newc pgp gcry_rsa gcry_sha256";

/// Returns the files for the medium, by their paths there.
pub fn files(key: &SigningKey, label: &Label) -> Result<[(&'static str, Vec<u8>); 3], Error> {
    Ok([
        (SCRIPT, include_bytes!("../grub/updates.cfg").into()),
        ("/boot/updates/key.pgp", key.public().packet()),
        ("/boot/updates/label.sig", key.sign(&label.0)?),
    ])
}

/// Returns the lines that tell [`SCRIPT`] of the medium, which has its own `image` of `host`.
pub fn variables(host: &str, image: &Image) -> String {
    let Image { name, formats } = image;
    format!("set xoar_host='{host}'\nset xoar_medium={name}\nset xoar_formats={}\n", formats.0)
}
