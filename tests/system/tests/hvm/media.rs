//! Disks and CDs that boot in a moment, and say on the serial port which of them it was.

use std::process::Command;

use system_harness::{Output, Xoar};

/// A boot sector that writes `from PLACE under NAME` and halts. NAME has the first four letters of
/// the hypervisor that CPUID shows first.
pub fn boot_sector(place: &str) -> Vec<u8> {
    let text = |text: &str| Vec::from_iter(text.bytes().flat_map(|byte| [0xb0, byte, 0xee]));
    let mut code = vec![0x66, 0xb8, 0, 0, 0, 0x40, 0x0f, 0xa2]; // mov eax, 0x40000000; cpuid
    code.extend([0xba, 0xf8, 0x03]); // mov dx, 0x3f8
    code.extend(text(&format!("from {place} under "))); // mov al, byte; out dx, al
    code.extend([0x88, 0xd8, 0xee, 0x66, 0xc1, 0xeb, 8].repeat(4)); // mov al, bl; out; shr ebx, 8
    code.extend(text("\r\n"));
    code.extend([0xf4, 0xeb, 0xfd]); // hlt, for good
    code.resize(510, 0);
    code.extend([0x55, 0xaa]);
    code.resize(1 << 20, 0);
    code
}

pub fn cd_with(lab: &Xoar, place: &str) -> String {
    let (code, iso) = (lab.file("boot.bin", &boot_sector(place)[..2048]), lab.file("cd.iso", ""));
    let mut xorriso = Command::new("xorrisofs");
    Output::of(xorriso.args(["-b", "boot.bin", "-no-emul-boot", "-o", &iso, &code]), b"").ok();
    iso
}

/// A disk for UEFI, whose GRUB writes `from uefi` and then sets the variable that asks the firmware
/// to stop in its menu at the next boot.
pub fn esp(lab: &Xoar) -> String {
    lab.file("esp.cfg", "echo from uefi\nfwsetup\n");
    let script = "grub-mkimage -O x86_64-efi -p / -c esp.cfg -o grub.efi echo efifwsetup
        mformat -C -T 2048 -i esp.img :: && mmd -i esp.img ::EFI ::EFI/BOOT
        mcopy -i esp.img grub.efi ::EFI/BOOT/BOOTX64.EFI";
    Output::of(Command::new("sh").args(["-ec", script]).current_dir(lab.home()), b"").ok();
    lab.path("esp.img")
}
