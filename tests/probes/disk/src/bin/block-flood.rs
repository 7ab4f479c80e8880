//! `block-flood read|write BYTES STRIDE THREADS AMOUNT DEVICE...`, in a guest: each thread sends
//! requests of `BYTES` to one of the devices, one at a time and past the guest's cache. A device's
//! requests start `STRIDE` bytes apart, and go round when they reach its end.
//!
//! `AMOUNT` is a number of requests for all threads together, or of seconds, as in `5s`. It prints
//! the requests that were done and the seconds that they took.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

const PAGE: usize = 4096;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args());
    let [_, kind, bytes, stride, threads, amount, paths @ ..] = &arguments[..] else {
        bail!("usage: block-flood read|write BYTES STRIDE THREADS AMOUNT DEVICE...");
    };
    let (is_write, bytes, stride) = (kind == "write", bytes.parse()?, stride.parse::<u64>()?);
    let (count, time) = match amount.strip_suffix('s') {
        Some(seconds) => (u64::MAX, Duration::try_from_secs_f64(seconds.parse()?)?),
        None => (amount.parse()?, Duration::MAX),
    };
    let open = |path| -> Result<_> {
        let mut options = File::options();
        let disk = options.read(true).write(is_write).custom_flags(libc::O_DIRECT).open(path)?;
        Ok(((&disk).seek(SeekFrom::End(0))?, disk, AtomicU64::new(0)))
    };
    let disks = paths.iter().map(open).collect::<Result<Vec<_>>>()?;
    let (begun, started) = (AtomicU64::new(0), Instant::now());
    let work = |(size, disk, next): &(u64, File, AtomicU64)| -> Result<u64> {
        let mut buffer = vec![0x5a_u8; bytes + PAGE];
        let start = buffer.as_ptr().align_offset(PAGE);
        let (data, mut done) = (&mut buffer[start..][..bytes], 0);
        while begun.fetch_add(1, Relaxed) < count && started.elapsed() < time {
            let offset = next.fetch_add(stride, Relaxed) % size;
            if is_write {
                disk.write_all_at(data, offset)
            } else {
                disk.read_exact_at(data, offset)
            }?;
            done += 1;
        }
        Ok(done)
    };
    let disks = disks.iter().cycle().take(threads.parse()?);
    let done = std::thread::scope(|scope| {
        let threads = Vec::from_iter(disks.map(|disk| scope.spawn(|| work(disk))));
        threads.into_iter().map(|it| it.join().expect("no thread panics")).sum::<Result<u64>>()
    })?;
    println!("{done} {:.3}", started.elapsed().as_secs_f64());
    Ok(())
}
