//! A soak is too long to stop at its first failure, or to repeat for a look at the host.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use system_harness::Xoar;

static FAILURES: AtomicUsize = AtomicUsize::new(0);

/// Counts every panic from now on, and saves the host's state before the first unwinds.
pub fn watch(xoar: &Xoar) {
    let (xoar, report) = (xoar.clone(), panic::take_hook());
    panic::set_hook(Box::new(move |failure| {
        report(failure);
        if FAILURES.fetch_add(1, SeqCst) == 0 {
            save_state(&xoar, "failure");
        }
    }));
}

/// Writes what the host says of itself to `NAME.txt`, beside its logs.
pub fn save_state(xoar: &Xoar, name: &str) {
    let Ok(file) = File::create(xoar.home().join(format!("{name}.txt"))) else { return };
    for arguments in [&["list"][..], &["service", "status"], &["store"]] {
        let (Ok(out), Ok(errors)) = (file.try_clone(), file.try_clone()) else { return };
        let mut command = xoar.command(arguments);
        let _ = command.env("XOAR_PATIENCE", "20").stdout(out).stderr(errors).status();
    }
}

/// Goes on if `check` fails, and leaves that to [`conclude`].
pub fn check<T>(check: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(check)).ok()
}

/// Prints a line that `scripts/soak.sh` adds up.
pub fn count(what: &str, count: usize) {
    println!("\ncounted {count} {what}");
}

pub fn failures() -> usize {
    FAILURES.load(SeqCst)
}

pub fn conclude() {
    assert_eq!(failures(), 0, "the failures are above");
}
