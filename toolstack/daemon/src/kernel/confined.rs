//! Runs the unpackers in a process of their own, which is trusted with nothing.
//!
//! It is this program again, as nobody, with the image as its input and a pipe as its output.
//! It can open no file or socket, its time and memory are capped, and Linux ends it first when
//! memory runs out.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};

use kernel_unpack::{Payload, unpack};
use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit};
use rustix::thread::{set_thread_gid, set_thread_uid};

/// The first argument that makes this program an unpacker.
pub const ROLE: &str = "unpack";
const MAX_SECONDS: u64 = 240;
const MAX_ADDRESS_SPACE: u64 = 192 << 20;
const NOBODY: u32 = 65534;
/// Every turn between the two processes is costly in a VM, so make them few.
const PIPE_BYTES: usize = 1 << 20;

/// The unpacked stream. It fails, and does not just end, if the unpacker did.
pub struct Unpacker {
    child: Child,
    output: ChildStdout,
}

impl Unpacker {
    pub fn start(image: &File, payload: Payload) -> io::Result<Self> {
        let mut input = image.try_clone()?;
        input.seek(SeekFrom::Start(payload.offset))?;
        // The child gives up root by itself. Doing it here would take a `fork`, which makes this
        // process's pages read-only for a while, and Xen could not write its answers to them.
        let mut child = Command::new("/proc/self/exe")
            .args([ROLE, &payload.length.to_string()])
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let unpacker = Self { child, output };
        rustix::pipe::fcntl_setpipe_size(&unpacker.output, PIPE_BYTES)?;
        Ok(unpacker)
    }

    fn outcome(&mut self) -> io::Result<()> {
        let mut complaint = Vec::new();
        if let Some(errors) = self.child.stderr.take() {
            errors.take(200).read_to_end(&mut complaint)?;
        }
        let status = self.child.wait()?;
        if status.signal().is_some() {
            return Err(io::Error::other(format!(
                "it needs more than {MAX_SECONDS} s, or more memory than the Toolstack has"
            )));
        }
        if !status.success() {
            return Err(io::Error::other(complaint.escape_ascii().to_string()));
        }
        Ok(())
    }
}

impl Read for Unpacker {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.output.read(buffer)? {
            0 if !buffer.is_empty() => self.outcome().map(|()| 0),
            count => Ok(count),
        }
    }
}

impl Drop for Unpacker {
    fn drop(&mut self) {
        // Both fail only if it has been reaped already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The unpacker's `main`.
pub fn main(length: u64) -> ExitCode {
    match confine_and_unpack(length) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprint!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn confine_and_unpack(length: u64) -> io::Result<()> {
    std::fs::write("/proc/self/oom_score_adj", "1000")?;
    // Standard output would look for line ends.
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    set_thread_gid(Gid::from_raw(NOBODY))?;
    set_thread_uid(Uid::from_raw(NOBODY))?;
    for (resource, limit) in [
        (Resource::Cpu, MAX_SECONDS),
        (Resource::As, MAX_ADDRESS_SPACE),
        (Resource::Nofile, 0),
        (Resource::Nproc, 0),
    ] {
        setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    }
    let mut elf = unpack(io::stdin().lock().take(length))?;
    loop {
        let bytes = elf.fill_buf()?;
        let count = bytes.len();
        if count == 0 {
            return Ok(());
        }
        linux_agent::write_to_pipe(&output, PIPE_BYTES, bytes)?;
        elf.consume(count);
    }
}

/// Reads until `buffer` is full or the stream ends.
pub fn read_fully(stream: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match stream.read(&mut buffer[filled..])? {
            0 => break,
            count => filled += count,
        }
    }
    Ok(filled)
}
