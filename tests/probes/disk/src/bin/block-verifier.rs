//! `block-verifier DEVICE [PAUSE_MS]`, in a guest: writes and reads a disk of zeros with many
//! requests in flight, and checks that every sector holds the last write that was acknowledged.
//!
//! Each thread has a part of the disk, and goes past the guest's cache. To each line `more` on its
//! input it answers `moved on`, once more requests have completed than were in flight. At any other
//! line it checks the whole disk and prints its counts.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// More than a ring has slots.
const THREADS: usize = 40;
const SECTOR: usize = 512;
/// Enough for an indirect request.
const MAX_SECTORS: usize = 256;

/// Threads at work would leave an emulated guest little time to start the others.
static START: Barrier = Barrier::new(THREADS);
static STOP: AtomicBool = AtomicBool::new(false);
static REQUESTS: AtomicU64 = AtomicU64::new(0);
static LONGEST_MS: AtomicU64 = AtomicU64::new(0);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(512))]
struct Sector([u64; SECTOR / 8]);

struct Part<'a> {
    disk: &'a File,
    first: usize,
    /// What each sector is filled with. No two writes use the same word.
    words: Vec<u64>,
    buffer: Vec<Sector>,
    random: u64,
}

impl Part<'_> {
    fn random(&mut self) -> u64 {
        self.random ^= self.random << 13;
        self.random ^= self.random >> 7;
        self.random ^= self.random << 17;
        self.random
    }

    fn write(&mut self, start: usize, count: usize) -> Result<()> {
        for index in 0..count {
            self.words[start + index] = self.random();
            self.buffer[index].0.fill(self.words[start + index]);
        }
        let offset = ((self.first + start) * SECTOR) as u64;
        self.disk.write_all_at(self.buffer[..count].as_bytes(), offset).context("a write failed")
    }

    fn check(&mut self, start: usize, count: usize) -> Result<()> {
        let (offset, buffer) = ((self.first + start) * SECTOR, &mut self.buffer[..count]);
        self.disk.read_exact_at(buffer.as_mut_bytes(), offset as u64).context("a read failed")?;
        for (index, sector) in (start..).zip(buffer) {
            let (number, word) = (self.first + index, self.words[index]);
            ensure!(sector.0 == [word; _], "sector {number} has {:x?}, not {word:x}", sector.0);
        }
        Ok(())
    }

    fn run(&mut self, pause: Duration) -> Result<()> {
        START.wait();
        while !STOP.load(Relaxed) {
            let most = if self.random().is_multiple_of(8) { MAX_SECTORS } else { 16 };
            let count = 1 + self.random() as usize % most;
            let start = self.random() as usize % (self.words.len() - count + 1);
            let started = Instant::now();
            match self.random() % 200 {
                0 => self.disk.sync_data().context("a flush failed")?,
                1..120 => self.write(start, count)?,
                _ => self.check(start, count)?,
            }
            LONGEST_MS.fetch_max(started.elapsed().as_millis() as u64, Relaxed);
            REQUESTS.fetch_add(1, Relaxed);
            thread::sleep(pause);
        }
        let sectors = self.words.len();
        let mut starts = (0..sectors).step_by(MAX_SECTORS);
        starts.try_for_each(|start| self.check(start, MAX_SECTORS.min(sectors - start)))
    }
}

fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("usage: block-verifier DEVICE [PAUSE_MS]")?;
    let pause = Duration::from_millis(std::env::args().nth(2).map_or(Ok(0), |ms| ms.parse())?);
    let disk = &File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(path)?;
    let sectors = (&*disk).seek(SeekFrom::End(0))? as usize / SECTOR / THREADS;
    ensure!(sectors >= MAX_SECTORS, "the disk is too small");
    thread::scope(|scope| {
        let start = |number: usize| {
            let buffer = Vec::from_iter((0..MAX_SECTORS).map(|_| Sector::new_zeroed()));
            let random = (number as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let (first, words) = (number * sectors, vec![0; sectors]);
            scope.spawn(move || Part { disk, first, words, buffer, random }.run(pause))
        };
        let threads = Vec::from_iter((0..THREADS).map(start));
        let has_failed = || threads.iter().any(|thread| thread.is_finished());
        for _ in std::io::stdin().lines().map_while(Result::ok).take_while(|line| line == "more") {
            let target = REQUESTS.load(Relaxed) + 2 * THREADS as u64;
            while REQUESTS.load(Relaxed) < target && !has_failed() {
                thread::sleep(Duration::from_millis(100));
            }
            println!("moved on");
        }
        STOP.store(true, Relaxed);
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })?;
    let (requests, longest) = (REQUESTS.load(Relaxed), LONGEST_MS.load(Relaxed));
    println!("verified {requests} requests; the longest took {longest} ms");
    Ok(())
}
