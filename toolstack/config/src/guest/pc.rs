//! An HVM guest's emulated PC.

use vm_settings::qemu::{BootDevice, Pc, Vga};

use super::reader::Reader;
use super::viridian;
use crate::syntax::Value;
use crate::unsupported::Verdict;
use crate::{Diagnostic, GuestType, Located, quoted, quoted_list, settings};

const KEYS: [&str; 9] =
    ["boot", "stdvga", "vga", "vnc", "serial", "usb", "usbdevice", "xen_platform_pci", "hdtype"];

/// Returns the keys and values that read as that PC.
pub fn settings(pc: &Pc) -> Vec<(&'static str, String)> {
    let either = |on, word| quoted(if on { word } else { "none" });
    let vga = match pc.vga {
        Vga::Cirrus => "cirrus",
        Vga::Stdvga => "stdvga",
        Vga::None => "none",
    };
    let mut settings = Vec::from_iter((!pc.uefi).then(|| ("boot", quoted(&pc.boot_letters()))));
    settings.extend([
        ("vga", quoted(vga)),
        ("vnc", u8::from(pc.vnc).to_string()),
        ("serial", either(pc.serial, "pty")),
        ("usbdevice", either(pc.tablet, "tablet")),
        ("xen_platform_pci", u8::from(pc.platform_pci).to_string()),
    ]);
    settings.extend(pc.uefi.then(|| ("bios", quoted("ovmf"))));
    settings.extend(pc.ahci.then(|| ("hdtype", quoted("ahci"))));
    settings.extend((pc.viridian != 0).then(|| ("viridian", quoted_list(&viridian::groups(pc)))));
    settings
}

impl Reader {
    /// Another type of guest may name these keys only to turn them off.
    pub(super) fn pc(&mut self) -> Result<(), Diagnostic> {
        let viridian = self.viridian()?;
        let mut pc = Pc { viridian, ..self.guest.pc.take().unwrap_or_default() };
        for key in KEYS {
            let Some(Located { value: word, span }) = self.one_word(key)? else { continue };
            let help = match self.guest.kind {
                GuestType::Hvm if key == "boot" && pc.uefi => {
                    let help = match word.contains('n') {
                        true => "UEFI cannot boot from the network; use bios = \"seabios\"",
                        false => "UEFI follows its boot entries, and tries every drive; remove it",
                    };
                    self.note(Verdict::passed_over(key, help), &span);
                    None
                }
                GuestType::Hvm => set(&mut pc, key, &word).err(),
                _ if ["0", "none", "", "ide"].contains(&&*word) => None,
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
        match self.settings.text("nvram")?.filter(|path| !path.is_empty()) {
            Some(path) if self.guest.nvram().is_some() => self.guest.nvram = Some(path.value),
            Some(path) => {
                self.note(Verdict::passed_over("nvram", "add bios = \"ovmf\""), &path.span)
            }
            None => {}
        }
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
        ("boot", _) => pc.boot = boot_order(word).ok_or("use c, d and n: disk, CD and network")?,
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
        ("hdtype", "ide" | "ahci") => pc.ahci = word == "ahci",
        ("hdtype", _) => return Err("use ide or ahci"),
        // The USB controller comes with the tablet.
        _ => drop(flag()?),
    }
    Ok(())
}

/// There is never a floppy, so `a` is passed over as on a PC with an empty drive.
fn boot_order(letters: &str) -> Option<Vec<BootDevice>> {
    let mut order = Vec::new();
    for letter in letters.chars().filter(|letter| *letter != 'a') {
        let device = match letter {
            'c' => BootDevice::Disk,
            'd' => BootDevice::Cdrom,
            'n' => BootDevice::Network,
            _ => return None,
        };
        if !order.contains(&device) {
            order.push(device);
        }
    }
    (!order.is_empty()).then_some(order)
}
