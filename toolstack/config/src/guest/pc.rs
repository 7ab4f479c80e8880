//! An HVM guest's emulated PC.

use vm_settings::qemu::{BootDevice, Pc, Vga};

use super::reader::Reader;
use crate::syntax::Value;
use crate::unsupported::Verdict;
use crate::{Diagnostic, GuestType, Located, settings};

impl Reader {
    /// Another type of guest may name these keys only to turn them off.
    pub(super) fn pc(&mut self) -> Result<(), Diagnostic> {
        let mut pc = Pc::default();
        for key in
            ["boot", "stdvga", "vga", "vnc", "serial", "usb", "usbdevice", "xen_platform_pci"]
        {
            let Some(Located { value: word, span }) = self.one_word(key)? else { continue };
            let help = match self.guest.kind {
                GuestType::Hvm => set(&mut pc, key, &word).err(),
                _ if ["0", "none", ""].contains(&&*word) => None,
                _ => Some("only a guest with type = \"hvm\" has emulated devices; remove it"),
            };
            if let Some(help) = help {
                // The guest would boot something else, or lack a device of the host's.
                let vital = self.guest.kind == GuestType::Hvm
                    && (key == "boot" || key == "usbdevice" && word.contains(':'));
                let verdict = if vital { Verdict::refused } else { Verdict::passed_over };
                self.note(verdict(&format!("{key} = \"{word}\""), help), &span);
            }
        }
        self.guest.pc = (self.guest.kind == GuestType::Hvm).then_some(pc);
        Ok(())
    }

    /// `xl` also takes a list of serial ports or USB devices.
    fn one_word(&mut self, key: &'static str) -> Result<Option<Located<String>>, Diagnostic> {
        let Some(Located { value, span }) = self.settings.value(key) else { return Ok(None) };
        let words = match value {
            Value::Text(text) => vec![text],
            Value::List(items) => {
                let words = items.into_iter().map(|item| Ok(settings::text(key, item)?.value));
                words.collect::<Result<_, Diagnostic>>()?
            }
        };
        Ok(Some(span.holds(words.join(" ").trim().to_ascii_lowercase())))
    }
}

/// The error says what would do.
fn set(pc: &mut Pc, key: &str, word: &str) -> Result<(), &'static str> {
    let flag = || word.parse::<u32>().map(|number| number != 0).map_err(|_| "write 0 or 1");
    match (key, word) {
        ("boot", _) => pc.boot = boot_order(word).ok_or("use c for the disk and d for the CD")?,
        ("stdvga", _) => pc.vga = if flag()? { Vga::Stdvga } else { Vga::Cirrus },
        ("vga", "cirrus") => pc.vga = Vga::Cirrus,
        ("vga", "stdvga") => pc.vga = Vga::Stdvga,
        ("vga", "none") => pc.vga = Vga::None,
        ("vga", _) => return Err("use cirrus, stdvga or none"),
        ("vnc", _) => pc.vnc = flag()?,
        ("serial", "pty" | "none" | "") => pc.serial = word == "pty",
        ("serial", _) => return Err("write serial = \"pty\", and use `xoar console`"),
        ("usbdevice", "tablet" | "none" | "") => pc.tablet = word == "tablet",
        ("usbdevice", _) => return Err("the one USB device is the tablet"),
        ("xen_platform_pci", _) => pc.platform_pci = flag()?,
        // The USB controller comes with the tablet.
        _ => drop(flag()?),
    }
    Ok(())
}

/// There is never a floppy, so `a` is passed over as on a PC with an empty drive. So is the
/// network as the last resort.
fn boot_order(letters: &str) -> Option<Vec<BootDevice>> {
    let mut order = Vec::new();
    for letter in letters.trim_end_matches('n').chars().filter(|letter| *letter != 'a') {
        let device = match letter {
            'c' => BootDevice::Disk,
            'd' => BootDevice::Cdrom,
            _ => return None,
        };
        if !order.contains(&device) {
            order.push(device);
        }
    }
    (!order.is_empty()).then_some(order)
}
