//! Keeps the Intel lab's Xen out of every image. It boots with no IOMMU, so on a real machine
//! nothing would confine the driver VMs.

use std::io::{self, Read};

use flate2::read::GzDecoder;

use crate::{Error, Parts};

const XEN: &str = "xen/xen.gz";
/// In a message that only a Xen built with this option has.
const TEST_BUILD: &[u8] = b"[XOAR_INTEL_LAB]";

/// Returns Xen unpacked.
pub fn check(parts: &Parts) -> Result<Vec<u8>, Error> {
    let (path, mut xen) = (parts.path(XEN)?, Vec::new());
    GzDecoder::new(&parts.read(XEN)?[..]).read_to_end(&mut xen).map_err(Error::file(&path))?;
    if xen.windows(TEST_BUILD.len()).any(|bytes| bytes == TEST_BUILD) {
        let why = "this Xen is for the Intel lab alone, and boots with no IOMMU; \
                   use one that is built without CONFIG_XOAR_INTEL_LAB";
        return Err(Error::file(&path)(io::Error::other(why)));
    }
    Ok(xen)
}
