//! An example unikernel guest: it reads its name from XenStore, greets, and echoes one line.
#![cfg_attr(nanos, no_std, no_main)]

use nanos::ring::{Client, Corrupt};
use nanos::{Boot, Errno, log};

nanos::entry!(run);

fn run(boot: Boot) -> Result<(), Errno> {
    log::use_console_ring();
    let mut buffer = [0; 64];
    let name = own_name(&Client::store()?, &mut buffer).map_err(|_| Errno::EIO)?;
    let mib = nanos::memory::free_pages() / 256;
    log!("Hello from {name}, with {mib} MiB free and the command line {:?}.", boot.command_line);

    log!("Type a line, and I will power off.");
    let console = Client::console()?;
    let mut key = [0];
    while !matches!(key, [b'\r' | b'\n']) {
        let typed = console.receive(&mut key).map_err(|_| Errno::EIO)?;
        console.send(typed.opaque()).map_err(|_| Errno::EIO)?;
    }
    log!("\nGoodbye.");
    Ok(())
}

/// One `XS_READ` request, as `io/xs_wire.h` lays it out: type, id, transaction, length, path.
fn own_name<'a>(store: &Client, buffer: &'a mut [u8]) -> Result<&'a str, Corrupt> {
    const XS_READ: u32 = 2;
    let path = b"name\0";
    store.send([XS_READ, 0, 0, path.len() as u32].map(u32::to_le_bytes).as_flattened())?;
    store.send(path)?;
    let size = store.receive(&mut [0; 16])?.validate(|header| match header.as_chunks().0 {
        [kind, _, _, size] if *kind == XS_READ.to_le_bytes() => Ok(u32::from_le_bytes(*size)),
        _ => Err(Corrupt),
    })?;
    let name = store.receive(buffer.get_mut(..size as usize).ok_or(Corrupt)?)?;
    name.validate(|name| str::from_utf8(name).map_err(|_| Corrupt))
}
