//! `block-writer DEVICE SECONDS`, in a guest: writes a disk from end to end, again and again, past
//! the guest's cache. Prints the rate in MiB/s and the longest write in ms.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

const MIB: usize = 1 << 20;

fn main() -> Result<()> {
    let [_, path, seconds] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: block-writer DEVICE SECONDS");
    };
    let window = Duration::try_from_secs_f64(seconds.parse()?)?;
    let mut disk = File::options().write(true).custom_flags(libc::O_DIRECT).open(path)?;
    let size = disk.seek(SeekFrom::End(0))?;
    let buffer = vec![0x5a_u8; 2 * MIB];
    let block = &buffer[buffer.as_ptr().align_offset(4096)..][..MIB];

    let (started, mut blocks, mut longest) = (Instant::now(), 0, Duration::ZERO);
    while started.elapsed() < window {
        let before = Instant::now();
        disk.write_all_at(block, blocks * MIB as u64 % size)?;
        longest = longest.max(before.elapsed());
        blocks += 1;
    }
    println!("{} {}", blocks as f64 / started.elapsed().as_secs_f64(), longest.as_millis());
    Ok(())
}
