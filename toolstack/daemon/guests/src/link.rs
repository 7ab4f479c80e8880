//! Reserves a backend for a device, and asks Xen to link the guest to it or to unlink it.

use std::time::Duration;

use xen_abi::{DomId, Errno};

use crate::context::Context;
use crate::domain::Domain;
use crate::error::{Error, Result};
use crate::host::PATIENCE;
use crate::placement::Candidate;
use crate::resolve::Wanted;

const RETRY: Duration = Duration::from_millis(50);

/// Chooses the device's backend, and reserves it for the guest called `name`.
pub fn place(cx: &Context, name: &str, wanted: &Wanted) -> Result<DomId> {
    place_avoiding(cx, name, wanted, &[])
}

fn place_avoiding(cx: &Context, name: &str, wanted: &Wanted, refused: &[DomId]) -> Result<DomId> {
    let describe = |&id: &DomId| {
        Ok(Candidate { is_refused: refused.contains(&id), ..(&cx.host.xen.info(id)?).into() })
    };
    let candidates = wanted.candidates.iter().map(describe).collect::<Result<_>>()?;
    cx.registry.table().reservations.place(name, &wanted.device, candidates)
}

/// Links a guest to the backend that [`place`] has chosen, and returns that backend. Only if
/// another Toolstack has taken it meanwhile is the device placed again.
pub fn link_device(
    cx: &Context,
    name: &str,
    guest: Domain,
    wanted: &Wanted,
    mut backend: DomId,
) -> Result<DomId> {
    let (device, mut refused) = (&wanted.device, Vec::new());
    loop {
        match link(cx, guest, backend, &device.group) {
            Err(Error::Xen(Errno::EXDEV)) => refused.push(backend),
            linked => break linked?,
        }
        backend = place_avoiding(cx, name, wanted, &refused)?;
    }
    if let Some(volume) = device.volume().filter(|_| device.is_writable_disk()) {
        cx.host.volumes.prepare_to_write(backend, volume, wanted.path.as_deref())?;
    }
    Ok(backend)
}

/// Waits while Xen rolls back a backend that changes its constraint group.
pub fn link(cx: &Context, client: Domain, service: DomId, group: &str) -> Result<()> {
    let linked = retry_while(cx, Errno::EAGAIN, || cx.host.xen.link(client.id, service, group));
    linked.map_err(|errno| match errno {
        Errno::EAGAIN => Error::NotRegrouped(cx.services.name_of(service)),
        Errno::E2BIG => Error::TooManyLinks,
        _ => errno.into(),
    })
}

/// Returns once the backend has let go of the client's grants and the link is gone.
pub fn unlink(cx: &Context, client: Domain, backend: DomId) -> Result<()> {
    match retry_while(cx, Errno::EBUSY, || cx.host.xen.unlink(client.id, backend)) {
        Ok(()) | Err(Errno::ENOENT | Errno::ESRCH) => Ok(()),
        Err(Errno::EBUSY) => Err(Error::StillMapped(backend)),
        Err(errno) => Err(errno.into()),
    }
}

pub fn retry_while(
    cx: &Context,
    errno: Errno,
    call: impl Fn() -> xen_abi::Result<()>,
) -> xen_abi::Result<()> {
    let clock = &cx.host.clock;
    let deadline = clock.now() + PATIENCE;
    loop {
        match call() {
            Err(found) if found == errno && clock.now() < deadline => clock.sleep(RETRY),
            other => return other,
        }
    }
}
