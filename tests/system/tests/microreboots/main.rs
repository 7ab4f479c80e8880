//! Snapshots and rollbacks (P6), the Builder, and nanOS, with the VMs of `tests/probes/rollback`.

mod accounts;
mod builder;
mod nanos;
mod rollback;

use system_harness::{GuestBuilder, Host, SerialLog, Shared, part};

static HOST: Shared = Shared::new(|| {
    let host = Host::lab("tests/hosts/microreboots");
    let cut = std::fs::read(part("bin/hello")).expect("run `make`")[..6000].to_vec();
    let (cut, slow) = (host.file("cut", cut), host.file("slow", vec![1; 64 << 20]));
    let host = host.volume("hello", part("bin/hello")).volume("probe", part("bin/rollback-probe"));
    host.volume("cut", cut).volume("slow", slow).boot()
});

fn serial() -> SerialLog {
    HOST.serial_log()
}

/// A guest of 4 MiB that runs the nanOS program in the volume `kernel`.
fn unikernel(name: &str, kernel: &str) -> GuestBuilder {
    HOST.guest(name).set(&format!("kernel='{kernel}'")).set("ramdisk=''").set("memory=4")
}
