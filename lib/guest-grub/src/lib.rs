//! What a guest's config tells its GRUB, whose scripts are in `../scripts`.
//!
//! The Builder writes it into that guest's copy of GRUB, as `settings.cfg`. The values are a
//! tenant's, and they stay text in the script.

/// What pygrub takes on its command line. Its paths are on the guest's disk.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings<'a> {
    /// Started in place of a menu.
    pub kernel: Option<&'a str>,
    pub ramdisk: Option<&'a str>,
    /// The title or the number of an entry, which is started in place of the menu's default.
    pub entry: Option<&'a str>,
    /// Added to the kernel's command line.
    pub arguments: &'a str,
}

/// GRUB's name for the disk with that vdev.
pub fn device(vdev: &str) -> String {
    format!("xen/{vdev}")
}

impl Settings<'_> {
    /// `devices` are GRUB's names for the guest's disks, in the order in which it searches them.
    pub fn script(&self, devices: impl IntoIterator<Item = String>) -> String {
        let devices = Vec::from_iter(devices).join(" ");
        let kernel = self.kernel.map(|path| format!("/{}", path.trim_start_matches('/')));
        let mut script = String::new();
        for (name, value) in [
            ("disks", Some(&*devices)),
            ("kernel", kernel.as_deref()),
            ("ramdisk", self.ramdisk),
            ("entry", self.entry),
        ] {
            script.extend(value.map(|value| format!("set xoar_{name}={}\n", quoted(value))));
        }
        let words = Vec::from_iter(words(self.arguments).map(|word| quoted(&word))).join(" ");
        script + &format!("function xoar_load_with_arguments {{ Linux \"$@\" {words}; }}\n")
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace(char::is_control, " ").replace('\'', r"'\''"))
}

/// Splits a command line as Linux does. GRUB puts quotes around a word with a space again.
fn words(line: &str) -> impl Iterator<Item = String> {
    let mut in_quotes = false;
    let words = line.split(move |c: char| {
        in_quotes ^= c == '"';
        c.is_ascii_whitespace() && !in_quotes
    });
    words.filter(|word| !word.is_empty()).map(|word| word.replace('"', ""))
}
