//! Asks Xen to link a device's guest to one of the backends that could serve it, and to unlink it.

use std::time::{Duration, Instant};

use xen_abi::sys::XOAR_MAX_LINKS;
use xen_abi::{DomId, Errno};

use super::placement::{self, Backend};
use super::{Device, Wanted};
use crate::error::{Error, Result, refusal};
use crate::{PATIENCE, Toolstack};

const RETRY: Duration = Duration::from_millis(50);

impl Toolstack {
    fn candidates(&self, wanted: &Wanted) -> Result<Vec<Backend>> {
        wanted.backends.iter().map(|&domid| Ok(Backend::from(&self.xen.info(domid)?))).collect()
    }

    /// Where the device would go now.
    pub fn predict(&self, wanted: &Wanted) -> Result<Device> {
        let candidates = self.candidates(wanted)?;
        let first = placement::rank(&candidates, &wanted.device.group).next();
        let first = first.ok_or_else(|| placement::refuse(&wanted.device, &candidates))?;
        Ok(Device { backend: first.domid, ..wanted.device.clone() })
    }

    /// Links `client` to the first backend that Xen accepts.
    pub fn link(&self, client: DomId, wanted: &Wanted) -> Result<Device> {
        let group = &wanted.device.group;
        for backend in placement::rank(&self.candidates(wanted)?, group) {
            match retry_while(Errno::EAGAIN, || self.xen.link(client, backend.domid, 0, group)) {
                Ok(()) => return Ok(Device { backend: backend.domid, ..wanted.device.clone() }),
                Err(Errno::EXDEV) => {}
                Err(Errno::EAGAIN) => {
                    return Err(refusal!(
                        Timeout,
                        "{} must be rolled back before it changes group, and was not; \
                         see `xoar service status`",
                        backend.name
                    ));
                }
                Err(errno) => return Err(refused_link(errno)),
            }
        }
        Err(placement::refuse(&wanted.device, &self.candidates(wanted)?))
    }

    /// Returns once the backend has let go of the client's grants and the link is gone.
    pub fn unlink(&self, client: DomId, backend: DomId) -> Result<()> {
        match retry_while(Errno::EBUSY, || self.xen.unlink(client, backend)) {
            Ok(()) | Err(Errno::ENOENT | Errno::ESRCH) => Ok(()),
            Err(Errno::EBUSY) => {
                Err(refusal!(Timeout, "domain {backend} still maps the guest; restart it"))
            }
            Err(errno) => Err(errno.into()),
        }
    }
}

pub fn refused_link(errno: Errno) -> Error {
    if errno != Errno::E2BIG {
        return errno.into();
    }
    refusal!(
        Exhausted,
        "a guest uses at most {XOAR_MAX_LINKS} service VMs, with XenStore and the Console; \
         put its devices on fewer backends"
    )
}

fn retry_while(errno: Errno, call: impl Fn() -> xen_abi::Result<()>) -> xen_abi::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match call() {
            Err(found) if found == errno && Instant::now() < deadline => std::thread::sleep(RETRY),
            other => return other,
        }
    }
}
