//! Xen's error numbers.

use core::fmt;

use crate::sys;

/// Why Xen refused a call, as a positive number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Errno(pub u32);

macro_rules! errnos {
    ($($name:ident = $value:expr, $text:literal;)*) => {
        impl Errno {
            $(pub const $name: Self = Self($value as u32);)*

            fn describe(self) -> Option<(&'static str, &'static str)> {
                match self {
                    $(Self::$name => Some((stringify!($name), $text)),)*
                    _ => None,
                }
            }
        }
    };
}

errnos! {
    EPERM = sys::XEN_EPERM, "not permitted";
    ENOENT = sys::XEN_ENOENT, "no such entry";
    ESRCH = sys::XEN_ESRCH, "no such domain";
    EIO = sys::XEN_EIO, "input or output failed";
    E2BIG = sys::XEN_E2BIG, "too big";
    EAGAIN = sys::XEN_EAGAIN, "try again";
    ENOMEM = sys::XEN_ENOMEM, "out of memory";
    EACCES = sys::XEN_EACCES, "denied by the policy";
    EFAULT = sys::XEN_EFAULT, "bad address";
    EBUSY = sys::XEN_EBUSY, "busy";
    EEXIST = sys::XEN_EEXIST, "exists already";
    EXDEV = sys::XEN_EXDEV, "in another constraint group";
    ENODEV = sys::XEN_ENODEV, "no such device";
    EINVAL = sys::XEN_EINVAL, "invalid argument";
    ENOSPC = sys::XEN_ENOSPC, "no room left";
    ERANGE = sys::XEN_ERANGE, "out of range";
    ENOSYS = sys::XEN_ENOSYS, "not implemented";
    EOPNOTSUPP = sys::XEN_EOPNOTSUPP, "not supported";
    EADDRINUSE = sys::XEN_EADDRINUSE, "address in use";
    EADDRNOTAVAIL = sys::XEN_EADDRNOTAVAIL, "address not available";
    EISCONN = sys::XEN_EISCONN, "connected already";
    ENOBUFS = sys::XEN_ENOBUFS, "the audit ring is full";
    ETIMEDOUT = sys::XEN_ETIMEDOUT, "timed out";
    ENOTTY = sys::XEN_ENOTTY, "the device cannot be reset";
    EDQUOT = sys::XEN_EDQUOT, "over the limit";
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.describe() {
            Some((name, text)) => write!(f, "{text} ({name})"),
            None => write!(f, "error {}", self.0),
        }
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.describe() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "Errno({})", self.0),
        }
    }
}

impl core::error::Error for Errno {}

impl From<u32> for Errno {
    fn from(number: u32) -> Self {
        Self(number)
    }
}

impl From<Errno> for u32 {
    fn from(errno: Errno) -> Self {
        errno.0
    }
}
