//! Writes the frames that NetBack copies to this guest's vif into a pcap file on its disk. It looks
//! into none of them.

use alloc::vec::Vec;
use core::time::Duration;

use inspection::Capture;
use inspector::Disk;
use nanos::{event, time};
use nanos_net::Vif;
use nanos_store::Store;

use crate::vbd::{Error, SECTOR, Vbd};

const MAX_FRAME: usize = 1514;
/// This is the header of a pcap file of version 2.4 with Ethernet frames.
const FILE_HEADER: [u32; 6] = [0xa1b2_c3d4, 0x0004_0002, 0, 0, MAX_FRAME as u32, 1];
const BATCH: usize = 128 << 10;
/// Once it is asked to power off, it does so after this long without a frame.
const QUIET: Duration = Duration::from_millis(200);
const SHUTDOWN: &str = "control/shutdown";

struct File<'a> {
    disk: &'a Vbd,
    capture: Capture,
    /// This is the file from the start of its last sector on the disk.
    tail: Vec<u8>,
    saved_bytes: u64,
    is_full: bool,
}

impl File<'_> {
    fn add(&mut self, words: &[u32], data: &[u8]) {
        let bytes = self.capture.bytes + (size_of_val(words) + data.len()) as u64;
        self.is_full |= Capture::START + bytes > self.disk.bytes();
        if !self.is_full {
            self.tail.extend(words.iter().flat_map(|word| word.to_le_bytes()));
            self.tail.extend_from_slice(data);
            self.capture.bytes = bytes;
        }
    }

    fn save(&mut self) -> Result<(), Error> {
        if core::mem::replace(&mut self.saved_bytes, self.capture.bytes) == self.capture.bytes {
            return Ok(());
        }
        let length = self.tail.len();
        self.tail.resize(length.next_multiple_of(SECTOR), 0);
        self.disk.write_all(Capture::START + self.capture.bytes - length as u64, &self.tail)?;
        self.tail.truncate(length);
        self.tail.drain(..length - length % SECTOR);
        self.disk.write_all(0, &self.capture.encode())
    }
}

pub fn run(store: &mut Store, disk: &Vbd, capture: Capture) -> Result<(), Error> {
    let mut file = File { disk, capture, tail: Vec::new(), saved_bytes: 0, is_full: false };
    file.add(&FILE_HEADER, &[]);
    let mut vif = <Vif>::connect(store)?.ok_or(Error::NoVif)?;
    store.watch(SHUTDOWN, SHUTDOWN)?;
    let (mut buffer, mut end) = ([0; MAX_FRAME], None);
    loop {
        while store.poll_event()?.is_some() {
            let is_asked = store.read_text(SHUTDOWN)?.is_some_and(|it| !it.is_empty());
            end = is_asked.then(|| time::now() + QUIET);
        }
        let mut is_quiet = true;
        while file.tail.len() < BATCH
            && let Some(size) = vif.queues.receive(&mut buffer).map(|frame| frame.len())
        {
            let now = Duration::from_nanos(capture.boot_ns) + time::now();
            let header = [now.as_secs() as u32, now.subsec_micros(), size as u32, size as u32];
            // A frame that is too long for the vif comes empty, and NetBack has dropped it.
            if size > 0 {
                file.add(&header, &buffer[..size]);
            }
            is_quiet = false;
        }
        file.save()?;
        disk.clear_event();
        match end {
            _ if !is_quiet => end = end.map(|_| time::now() + QUIET),
            Some(end) if end <= time::now() => return Ok(()),
            _ => event::wait(end),
        }
    }
}
