//! Why XenStore-State cannot go on.

use nanos::Errno;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("xoar: cannot boot: XenStore-State is not linked to XenStore-Logic; rebuild the image")]
    NoLogic,
    #[error("XenStore-State cannot {0}: {1}")]
    Xen(&'static str, Errno),
}

pub fn failed(to: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::Xen(to, errno)
}
