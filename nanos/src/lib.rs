//! nanOS: what a Rust program needs to be a Xen PVH domain. `docs/nanos.md` is its manual.
//!
//! There is one vCPU, one thread and no interrupt: a program waits with [`event::wait`]. nanOS
//! trusts Xen and whoever built the domain. All that it reads from a peer is [`Tainted`].
//!
//! Without `--cfg nanos` a program builds as an ordinary one that refuses to run, so that it can
//! be linted and its logic tested like any other.
#![no_std]
#![allow(unsafe_code)]

mod boot;
pub mod event;
pub mod grant;
mod hypercall;
pub mod log;
pub mod memory;
pub mod random;
pub mod ring;
mod shared;
mod snapshot;
pub mod time;

#[cfg(nanos)]
mod entry;
#[cfg(nanos)]
mod exception;
#[cfg(nanos)]
mod intrinsics;
#[cfg(nanos)]
mod paging;

pub use boot::Boot;
pub use hypercall::{Direct, XEN, crash, power_off};
pub use shared::Shared;
pub use snapshot::{recoverybox_balloc, rollback, start_watchdog, vm_snapshot};
pub use tainted::Tainted;
pub use xen_abi::{self as abi, DOMID_SELF, DomId, Errno, PAGE_SIZE, Result};

/// How a program ends: it powers off, or logs an error and crashes.
pub trait Outcome {
    fn exit(self) -> !;
}

impl Outcome for () {
    fn exit(self) -> ! {
        power_off()
    }
}

impl<T, E: core::fmt::Display> Outcome for core::result::Result<T, E> {
    fn exit(self) -> ! {
        let Err(error) = self else { power_off() };
        log!("{error}");
        crash()
    }
}

/// Names the program's first function, which takes a [`Boot`] and returns `()` or a `Result`.
///
/// The crate starts with `#![cfg_attr(nanos, no_std, no_main)]`.
#[macro_export]
macro_rules! entry {
    ($run:path) => {
        #[cfg(nanos)]
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        fn nanos_main(boot: $crate::Boot) -> ! {
            $crate::Outcome::exit($run(boot))
        }

        #[cfg(not(nanos))]
        fn main() -> std::process::ExitCode {
            let _ = |boot: $crate::Boot| $crate::Outcome::exit($run(boot));
            eprintln!("{} only runs as a Xen domain; `make` builds it as one", module_path!());
            std::process::ExitCode::FAILURE
        }
    };
}
