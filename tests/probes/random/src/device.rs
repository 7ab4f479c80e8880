//! Random writes to what Xen mediates of an e1000e: its configuration space and its MSI-X table.

use core::arch::asm;

use fastrand::Rng;

const ADDRESS_PORT: u16 = 0xcf8;
const DATA_PORT: u16 = 0xcfc;
const ENABLE: u32 = 1 << 31;
/// The BAR of the MSI-X table, and the capabilities of MSI and MSI-X.
const TABLE_BAR: u32 = 0x1c;
const CAPABILITIES: [u32; 2] = [0xd0, 0xa0];

pub fn write(rng: &mut Rng) {
    let value = match rng.u8(..4) {
        0 => 0xfee0_0000 | rng.u32(..0x10_0000),
        1 => rng.u32(..2),
        _ => rng.u32(..),
    };
    match rng.u8(..4) {
        0 => write_config(rng.u32(..0x1000) & !3, value),
        1 => write_config(CAPABILITIES[rng.usize(..2)] + 4 * rng.u32(..4), value),
        2 => write_config(CAPABILITIES[rng.usize(..2)], value),
        _ => {
            // Zero ends the sizing of the BAR, and cannot move it.
            write_config(TABLE_BAR, 0);
            let table = (read_config() & !0xf) as usize;
            // SAFETY: nanOS maps the first 4 GiB, and this is the device's own memory.
            unsafe { ((table + 4 * rng.usize(..32)) as *mut u32).write_volatile(value) };
        }
    }
}

fn write_config(register: u32, value: u32) {
    for (port, value) in [(ADDRESS_PORT, ENABLE | register), (DATA_PORT, value)] {
        // SAFETY: the device has been told of no memory, so it writes to none.
        unsafe { asm!("out dx, eax", in("dx") port, in("eax") value, options(nomem, nostack)) };
    }
}

/// Reads the register that was written last.
fn read_config() -> u32 {
    let value;
    // SAFETY: reading configuration space changes nothing.
    unsafe { asm!("in eax, dx", in("dx") DATA_PORT, out("eax") value, options(nomem, nostack)) };
    value
}
