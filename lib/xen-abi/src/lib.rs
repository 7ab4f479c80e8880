//! Xen's ABI: the bindings generated from the patched headers, and typed calls above them.
//!
//! [`Xen`] works over any [`Hypercall`]: the instruction itself in nanOS, `privcmd` in Linux.
//! It trusts Xen's answers.
#![no_std]
#![allow(unsafe_code)]

mod control;
mod errno;
mod info;
mod moves;
#[allow(warnings, clippy::undocumented_unsafe_blocks)]
pub mod sys;
pub mod text;
mod xoar;

pub use control::DomainConfig;
pub use errno::Errno;
pub use info::{
    Cause, Class, Denial, HostInfo, Identity, Info, KeptImage, Party, Policy, Record, Sbdf,
};
pub use sys::{
    XEN_DOMID_FIRST_RESERVED as DOMID_FIRST_RESERVED, XEN_DOMID_INVALID as DOMID_INVALID,
    XEN_DOMID_SELF as DOMID_SELF,
};
pub use xoar::{Schedule, Seal};

pub type DomId = sys::domid_t;
pub type Result<T> = core::result::Result<T, Errno>;

pub const PAGE_SIZE: usize = 4096;

/// A way into Xen.
pub trait Hypercall {
    /// Makes hypercall `number` and returns Xen's result, which is a negated errno on failure.
    ///
    /// # Safety
    /// Every address in `args`, and in what they point to, is valid for what Xen does with it.
    unsafe fn hypercall(&self, number: u32, args: [usize; 3]) -> isize;
}

impl<H: Hypercall + ?Sized> Hypercall for &H {
    unsafe fn hypercall(&self, number: u32, args: [usize; 3]) -> isize {
        // SAFETY: the contract is the caller's own.
        unsafe { (**self).hypercall(number, args) }
    }
}

/// The typed calls. `xoar.h` says who may make each, and what its errors mean.
#[derive(Clone, Copy, Debug)]
pub struct Xen<H>(pub H);

impl<H: Hypercall> Xen<H> {
    /// Makes any hypercall.
    ///
    /// # Safety
    /// As for [`Hypercall::hypercall`].
    pub unsafe fn raw(&self, number: u32, args: [usize; 3]) -> Result<usize> {
        // SAFETY: the contract is the caller's own.
        let result = unsafe { self.0.hypercall(number, args) };
        usize::try_from(result).map_err(|_| Errno(result.unsigned_abs() as u32))
    }

    /// Makes a hypercall of the usual form, `number(command, &mut argument)`.
    ///
    /// # Safety
    /// `T` is the type that `command` takes, and the addresses in it are valid.
    pub unsafe fn op<T>(&self, number: u32, command: u32, argument: &mut T) -> Result<usize> {
        // SAFETY: the argument is borrowed for the call; the caller vouches for its content.
        unsafe { self.raw(number, [command as usize, argument as *mut T as usize, 0]) }
    }
}
