//! A guest that does one thing that nanOS's page tables forbid.

use core::hint::black_box;

use nanos::{Errno, log, memory};

use crate::machine::{self, RETURN_7};

static CONSTANT: [u8; 6] = RETURN_7;

pub fn provoke(fault: &str) -> Result<(), Errno> {
    log::use_console_ring();
    let page = memory::allocate(1)?;
    page[..RETURN_7.len()].copy_from_slice(&RETURN_7);
    match fault {
        "none" => {}
        "write-code" => machine::overwrite_code(),
        // SAFETY: it writes the value that is there.
        "write-constant" => unsafe {
            black_box(CONSTANT.as_ptr().cast_mut()).write_volatile(RETURN_7[0])
        },
        "run-constant" => _ = machine::call(CONSTANT.as_ptr()),
        "run-data" => _ = machine::call(page.as_ptr()),
        "run-stack" => _ = machine::call(black_box(&mut { RETURN_7 }).as_ptr()),
        "overflow-stack" => _ = recurse(1000),
        _ => return Err(Errno::EINVAL),
    }
    log!("survived");
    Ok(())
}

/// Takes a kibibyte of stack for each level.
fn recurse(levels: u32) -> u8 {
    let mut frame = [1_u8; 1024];
    let below = if levels == 0 { 0 } else { black_box(&mut frame)[0] ^ recurse(levels - 1) };
    below ^ black_box(&frame)[1]
}
