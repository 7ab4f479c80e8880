//! The PC's last boot device: an option ROM that says that nothing boots, and powers off.
//!
//! SeaBIOS itself would say so on the screen alone, and restart the guest each minute for good.
//! The Toolstack takes the ROM's line, on this VM's console, for the cause of the guest's end.

pub const PATH: &str = "/last-resort.rom";
/// What the guest writes to this port goes to the console, also if it has no serial port.
pub const PORT: u16 = 0x4f8;
/// Where hvmloader puts ACPI's PM1a control register.
const POWER_PORT: u16 = 0xb004;
const LINE: &str = "\r\nxoar: cannot boot: no disk or CD is bootable\r\n";
const SIZE: usize = 512;
/// Offsets in the ROM, as the BIOS Boot Specification lays one out.
const PNP_HEADER: usize = 0x20;
const PCI_DATA: usize = 0x40;
const CODE: usize = 0x60;

fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_sub(*byte))
}

/// The ROM of the PIIX4's power management, which every PC here has and SeaBIOS has no driver for.
pub fn rom() -> [u8; SIZE] {
    let to_dx = |port: u16| [0xba, port as u8, (port >> 8) as u8];
    let mut code = Vec::from(to_dx(PORT));
    code.extend(LINE.bytes().flat_map(|byte| [0xb0, byte, 0xee])); // mov al, byte; out dx, al
    code.extend(to_dx(POWER_PORT));
    code.extend([0xb8, 0x00, 0x20, 0xef]); // mov ax, SLP_EN; out dx, ax
    code.extend([0xf4, 0xeb, 0xfd]); // hlt, for good

    let mut rom = [0; SIZE];
    let mut put = |at: usize, bytes: &[u8]| rom[at..][..bytes.len()].copy_from_slice(bytes);
    // The signature, the size in sectors, and a `retf` for its initialisation.
    put(0, &[0x55, 0xaa, 1, 0xcb]);
    put(0x18, &[PCI_DATA as u8, 0, PNP_HEADER as u8, 0]);
    put(PNP_HEADER, b"$PnP\x01\x02");
    put(PNP_HEADER + 0x1a, &[CODE as u8, 0]);
    // The vendor and the device, and that this is the last image.
    put(PCI_DATA, b"PCIR\x86\x80\x13\x71\0\0\x18");
    put(PCI_DATA + 0x10, &[1, 0, 0, 0, 0, 0x80]);
    put(CODE, &code);
    rom[PNP_HEADER + 9] = checksum(&rom[PNP_HEADER..PCI_DATA]);
    rom[SIZE - 1] = checksum(&rom);
    rom
}
