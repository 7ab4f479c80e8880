//! The harness of the system tests. It boots real hosts with `xoar lab up` and drives them with
//! the `xoar` command, as an operator would. Every function panics on failure, with what it saw.
//!
//! Each test program boots its host once, in a static:
//!
//! ```text
//! static HOST: Shared = Shared::new(|| Host::lab("configs/hosts/public-cloud").boot());
//!
//! #[test]
//! fn a_guest_sees_its_disk() {
//!     HOST.xoar(&["volume", "create", "data", "16M"]).ok();
//!     let mut guest = HOST.guest("alpha").disk("data,raw,xvda,rw").start();
//!     assert_eq!(guest.run("blockdev --getsize64 /dev/xvda").ok(), "16777216");
//! }
//! ```
//!
//! A host's disks, its serial log and its guests' console logs stay in `out/test-logs`.

mod api;
mod command;
mod data;
mod figures;
mod guest;
mod host;
mod instructions;
mod serial;
mod shell;
mod store_probe;
mod stream;
pub mod traveller;
mod web;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use command::{Output, Xoar};
pub use data::{noise, sha256};
pub use guest::{COMMAND_LINE, Guest, GuestBuilder, SHORTCUTS};
pub use host::{Host, HostBuilder, Shared};
pub use serde_json::Value;
pub use serial::SerialLog;
pub use shell::Shell;
pub use store_probe::StoreProbe;
pub use web::WebServer;

/// How long any one event may take. It only bounds a failing test, so it is generous.
pub const DEADLINE: Duration = Duration::from_secs(300);

/// QEMU, which answers pings here on the network of each of the lab's NICs.
pub const GATEWAY: &str = "10.0.2.1";

/// A path in the repository.
pub fn repository(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("tests/harness").join(path)
}

/// A path among the built parts, such as `bin/netback`.
pub fn part(path: &str) -> PathBuf {
    std::env::var_os("XOAR_PARTS").map_or_else(|| repository("out/parts"), PathBuf::from).join(path)
}

/// Picks a count: `full` under `make soak`, and `quick` otherwise.
pub fn soak<T>(quick: T, full: T) -> T {
    if std::env::var_os("XOAR_SOAK").is_some_and(|value| value == "1") { full } else { quick }
}

/// `XOAR_SEED`, from which the tests draw all that is random. The default is 1.
pub fn seed() -> u32 {
    let parse = |text: String| text.parse::<u16>().expect("XOAR_SEED is a number up to 65,535");
    std::env::var("XOAR_SEED").map_or(1, parse).into()
}

/// Asks `probe` until it has a value, for [`DEADLINE`] at most.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_at_most(DEADLINE, what, probe)
}

/// Asks `probe` until it has a value.
#[track_caller]
pub fn wait_at_most<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < limit, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(250));
    }
}

/// Waits until `condition` holds, for [`DEADLINE`] at most.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// The command lines of the processes that work in `folder`, as all of a lab's and its relays do.
pub fn processes_in(folder: &Path) -> Vec<String> {
    let folder = folder.canonicalize().expect("an existing folder");
    let processes = std::fs::read_dir("/proc").expect("listing /proc").flatten();
    processes
        .map(|process| process.path())
        .filter(|process| process.join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(&folder)))
        .filter_map(|process| std::fs::read_to_string(process.join("cmdline")).ok())
        .collect()
}
