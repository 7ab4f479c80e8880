//! Boots a host in the Intel lab, and prints its serial line until it is interrupted.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use intel_lab::{Bochs, Disc};

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let host = match &arguments[..] {
        [host] if !host.starts_with('-') => Path::new(host),
        _ => bail!("usage: intel-lab HOSTDIR, such as tests/hosts/intel"),
    };
    let out = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../out");
    let parts = std::env::var_os("XOAR_PARTS").map_or(out.join("parts"), Into::into);
    let mut bochs = Bochs::boot(Disc::of_host(host, &parts, &out.join("intel-lab"))?)?;
    let mut serial = File::open(bochs.serial_log())?;
    loop {
        let running = bochs.check();
        io::copy(&mut serial, &mut io::stdout())?;
        running?;
        std::thread::sleep(Duration::from_millis(100));
    }
}
