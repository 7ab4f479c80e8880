//! A disk that loses its unflushed writes when its controller is reset or the power is cut. It is
//! a process that serves QEMU over NBD, and trusts QEMU.
//!
//! QEMU logs each write to PCI configuration space before it acts on it, and the log is read before
//! each request. So a reset takes effect in its place among the requests. A power cut ends QEMU,
//! which closes the connection.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::cache::Cache;
use crate::network::RELAY;

/// QEMU's log. Each drive holds a shared lock on it for as long as it may write.
pub const TRACE: &str = "pci.log";
pub const TRACED_EVENT: &str = "pci_cfg_write";

// From NBD's `doc/proto.md`. The old style of handshake is one message, and QEMU accepts it.
const GREETING: &[u8; 16] = b"NBDMAGIC\x00\x00\x42\x02\x81\x86\x12\x53";
const HAS_FLAGS_FLUSH_AND_ZEROES: u32 = 1 | 1 << 2 | 1 << 6;
const REPLY_MAGIC: u32 = 0x6744_6698;
const READ: u64 = 0;
const WRITE: u64 = 1;
const FLUSH: u64 = 3;
const WRITE_ZEROES: u64 = 6;
const EIO: u32 = 5;

/// The bit of a bridge's control register that resets the bus below it.
const BUS_RESET: (&str, u32) = ("@0x3e", 1 << 6);
/// The bit that starts a function level reset, where QEMU's models have their PCIe capability.
const FUNCTION_RESETS: [(&str, &str, u32); 3] = [
    ("nvme", "@0x88", 1 << 15),
    ("virtio-blk-pci", "@0x48", 1 << 15),
    ("virtio-scsi-pci", "@0x48", 1 << 15),
];

/// Where a disk's controller is, as QEMU writes PCI addresses.
pub struct Place {
    pub controller: String,
    pub port: String,
}

impl Place {
    /// A line reads `pci_cfg_write nvme 02:00.0 @0x88 <- 0x8000`.
    fn is_reset_by(&self, line: &str) -> bool {
        let [_, model, address, register, _, value] = Vec::from_iter(line.split_whitespace())[..]
        else {
            return false;
        };
        let value = u32::from_str_radix(value.trim_start_matches("0x"), 16).unwrap_or(0);
        let sets = |(wanted, bit): (&str, u32)| register == wanted && value & bit != 0;
        let resets_function = |&(known, register, bit): &_| model == known && sets((register, bit));
        address == self.port && sets(BUS_RESET)
            || address == self.controller && FUNCTION_RESETS.iter().any(resets_function)
    }
}

/// Starts the drive of `file` in the lab's folder, and returns QEMU's end of its connection.
pub(crate) fn start(
    home: &Path,
    folder: &Path,
    file: &str,
    place: &Place,
    log: File,
) -> Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(std::path::absolute(folder)?.join(RELAY));
    command.args(["lab", "drive", file, &place.controller, &place.port]).current_dir(folder);
    command.env("XOAR_HOME", home);
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(log).process_group(0);
    command.spawn().with_context(|| format!("cannot start the drive of {file}"))?;
    Ok(ours)
}

/// Waits until the drives of a QEMU that has ended have ended too.
pub(crate) fn await_end(folder: &Path) -> io::Result<()> {
    File::open(folder.join(TRACE)).map_or(Ok(()), |trace| trace.lock())
}

/// Serves `file` on the standard input, in the lab's folder.
pub fn run(file: &Path, place: &Place) -> Result<()> {
    let qemu = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (file, trace) = (File::options().read(true).write(true).open(file)?, File::open(TRACE)?);
    trace.lock_shared()?;
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match serve(&qemu, file, &trace, place) {
        Err(error) if matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) => {
            Ok(())
        }
        other => Ok(other?),
    }
}

fn serve(mut qemu: &UnixStream, file: File, trace: &File, place: &Place) -> io::Result<()> {
    let (size, flags) = (file.metadata()?.len(), HAS_FLAGS_FLUSH_AND_ZEROES);
    qemu.write_all(&[GREETING, &size.to_be_bytes()[..], &flags.to_be_bytes(), &[0; 124]].concat())?;
    let (mut cache, mut requests) = (Cache::new(file), BufReader::new(qemu));
    let (mut trace, mut line) = (BufReader::new(trace), String::new());
    loop {
        let mut header = [0; 28];
        requests.read_exact(&mut header)?;
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let [command, offset, length] = [6..8, 16..24, 24..28].map(|field| number(&header[field]));
        let mut data = vec![0; if command == WRITE { length as usize } else { 0 }];
        requests.read_exact(&mut data)?;
        while trace.read_line(&mut line)? > 0 && line.ends_with('\n') {
            if place.is_reset_by(&std::mem::take(&mut line)) {
                cache.lose();
            }
        }
        let answer = match command {
            READ => cache.read(offset, length),
            WRITE | WRITE_ZEROES => cache.write(offset, length, data).map(|()| Vec::new()),
            FLUSH => cache.flush().map(|()| Vec::new()),
            // The only other request is the one to disconnect.
            _ => return Ok(()),
        };
        let status = answer.as_ref().map_or(EIO, |_| 0).to_be_bytes();
        let (magic, handle) = (REPLY_MAGIC.to_be_bytes(), &header[8..16]);
        qemu.write_all(&[&magic, &status, handle, &answer.unwrap_or_default()].concat())?;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    /// Sends one request for the first `length` bytes, and returns what it has read.
    fn ask(mut drive: &UnixStream, command: u64, length: u32, data: &[u8]) -> Vec<u8> {
        let start = (0x2560_9513 << 32 | command).to_be_bytes();
        drive.write_all(&[&start[..], &[0; 16], &length.to_be_bytes(), data].concat()).unwrap();
        let mut reply = vec![0; 16 + if command == READ { length as usize } else { 0 }];
        drive.read_exact(&mut reply).unwrap();
        assert_eq!(reply[4..8], [0; 4]);
        reply.split_off(16)
    }

    #[test]
    fn unflushed_writes_are_lost_at_a_reset_of_their_controller_and_at_a_power_cut() {
        let (file, mut log) =
            (tempfile::tempfile().unwrap(), tempfile::NamedTempFile::new().unwrap());
        file.set_len(1 << 20).unwrap();
        let (mut qemu, theirs) = UnixStream::pair().unwrap();
        let (copy, trace) = (file.try_clone().unwrap(), log.reopen().unwrap());
        let place = Place { controller: "02:00.0".into(), port: "00:03.0".into() };
        let drive = std::thread::spawn(move || serve(&theirs, copy, &trace, &place));
        qemu.read_exact(&mut [0; 152]).unwrap();
        ask(&qemu, WRITE, 4, b"kept");
        ask(&qemu, FLUSH, 0, b"");
        for (write, left) in [
            ("nvme 03:00.0 @0x88 <- 0x8000", b"\0ost"),
            ("nvme 02:00.0 @0x88 <- 0x2810", b"\0ost"),
            ("nvme 02:00.0 @0x88 <- 0x8000", b"kept"),
            ("pcie-root-port 00:03.0 @0x3e <- 0x42", b"kept"),
        ] {
            ask(&qemu, WRITE, 4, b"lost");
            ask(&qemu, WRITE_ZEROES, 1, b"");
            writeln!(log, "{TRACED_EVENT} {write}").unwrap();
            assert_eq!(ask(&qemu, READ, 4, b""), left, "{write}");
        }
        ask(&qemu, WRITE, 4, b"lost");
        drop(qemu);
        drive.join().unwrap().unwrap_err();
        let mut left = [0; 4];
        file.read_exact_at(&mut left, 0).unwrap();
        assert_eq!(&left, b"kept");
    }
}
