//! `block-load DEVICE PATTERN [COUNT]`, in a guest: makes one request after another, past the
//! guest's cache. It makes `COUNT` of them, or else answers each line of its input with the requests
//! and the seconds since the line before, until a line is `stop`.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result, bail};

const USAGE: &str = "usage: block-load DEVICE read|write|random-read|random-write|mixed [COUNT]";
const LARGE: usize = 1 << 20;
const SMALL: usize = 4 << 10;
/// This is a prime, so its multiples visit every block of a disk once before any comes again.
const STRIDE: u64 = 2_654_435_761;

static REQUESTS: AtomicU64 = AtomicU64::new(0);

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (path, pattern) = arguments.next().zip(arguments.next()).context(USAGE)?;
    let (length, stride, writes): (_, _, fn(u64) -> bool) = match pattern.as_str() {
        "read" => (LARGE, 1, |_| false),
        "write" => (LARGE, 1, |_| true),
        "random-read" => (SMALL, STRIDE, |_| false),
        "random-write" => (SMALL, STRIDE, |_| true),
        "mixed" => (SMALL, STRIDE, |number| number % 2 == 0),
        _ => bail!(USAGE),
    };
    let mut disk =
        File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(path)?;
    let blocks = disk.seek(SeekFrom::End(0))? / length as u64;
    let work = move |count: u64| -> Result<()> {
        let mut memory = vec![0x5a_u8; length + SMALL];
        let start = memory.as_ptr().align_offset(SMALL);
        let buffer = &mut memory[start..][..length];
        for number in 0..count {
            let offset = number * stride % blocks * length as u64;
            match writes(number) {
                true => disk.write_all_at(buffer, offset)?,
                false => disk.read_exact_at(buffer, offset)?,
            }
            REQUESTS.fetch_add(1, Relaxed);
        }
        Ok(())
    };
    if let Some(count) = arguments.next() {
        return work(count.parse()?);
    }
    let (worker, mut since) = (std::thread::spawn(move || work(u64::MAX)), Instant::now());
    for _ in std::io::stdin().lines().map_while(Result::ok).take_while(|line| line != "stop") {
        if worker.is_finished() {
            return worker.join().expect("no thread panics");
        }
        let seconds = std::mem::replace(&mut since, Instant::now()).elapsed().as_secs_f64();
        println!("@requests {} @seconds {seconds} @end", REQUESTS.swap(0, Relaxed));
    }
    Ok(())
}
