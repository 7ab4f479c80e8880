//! A Mover: lives for one capture, save, restore or migration of one domain.
//!
//! Xen loads it, gives it its keys, and lets it reach that domain alone. It trusts Xen, and not
//! its Toolstack. It has no log, so only ciphertext and the answers of `mover-protocol` leave it.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

use alloc::{vec, vec::Vec};

use mover::Mover;
use mover_protocol::{self as protocol, Keys, decode, encode};
use nanos::event::Port;
use nanos::{Boot, DOMID_SELF, Errno, Shared, XEN, grant};
use nanos_heap as _;
use xen_abi::Info;

nanos::entry!(run);

fn run(_: Boot) {
    // The Toolstack sees that this VM has stopped.
    let _ = serve();
}

fn serve() -> Result<(), Errno> {
    let own = XEN.info(DOMID_SELF)?;
    let toolstack = own.owner().ok_or(Errno::EPERM)?;
    let keys: Keys = decode(XEN.read_keys(&mut [0; _])?).ok_or(Errno::EINVAL)?;
    let seed = seed(&own, &keys)?;
    let mut mover = Mover::new(XEN, keys, seed);

    let (pages, port) = (Shared::allocate(protocol::CHANNEL_PAGES)?, Port::offer(toolstack)?);
    pages.store(protocol::PORT, port.number());
    pages.store(protocol::MAGIC, protocol::OPEN);
    grant::give(pages, toolstack, protocol::grant_references().start)?;

    let (mut answered, mut window) = (0, vec![0; protocol::WINDOW_SIZE]);
    loop {
        while pages.load(protocol::POSTED).is(answered) {
            port.wait(None);
        }
        answered = pages.load(protocol::POSTED).token();
        let mut message = [0; protocol::MESSAGE_SIZE];
        let request = pages
            .read(protocol::MESSAGE, &mut message)
            .validate(|it| decode(it).ok_or(Errno::EINVAL));
        let filled =
            pages.load(protocol::FILLED).at_most(window.len() as u32).ok_or(Errno::EINVAL)?;
        // Whatever is made of these bytes checks them.
        let input = pages.read(protocol::WINDOW, &mut window[..filled as usize]).opaque();
        let outcome = mover.serve(request?, input, |output| {
            pages.write(protocol::WINDOW, output);
            pages.store(protocol::FILLED, output.len() as u32);
        });
        pages.write(protocol::MESSAGE, &encode(&outcome));
        pages.store(protocol::ANSWERED, answered);
        port.notify();
    }
}

/// The boot's id and this VM's serial number make it unique, and the host's key secret. With the
/// CPU's random numbers, not even the holder of that key can repeat it.
fn seed(own: &Info, keys: &Keys) -> Result<[u8; 32], Errno> {
    let host = XEN.host()?;
    let numbers =
        [own.serial, host.wallclock_ns].into_iter().chain(nanos::random::numbers().take(4));
    let salt = Vec::from_iter(numbers.flat_map(u64::to_le_bytes).chain(host.boot_id));
    Ok(age_stream::derive(&keys.host.0, &salt, "xoar mover seed"))
}
