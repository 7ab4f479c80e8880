//! Debian's unmodified C xenstored, run here with files in place of Xen: see
//! `tests/xenstored/no-hypervisor.c`. Its guests are unprivileged and have real rings.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use nanos::ring::Rings;
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::mm::{MapFlags, ProtFlags, mmap};
use system_harness::{DEADLINE, part, wait_for};
use tempfile::TempDir;
use xenstore_client::{Client, DomId, Error, Kind, Permission, Transport, path};

const PAGE_SIZE: usize = 4096;

pub struct Oracle {
    folder: TempDir,
    daemon: Child,
    dom0: Client<Socket>,
}

fn add_domain(folder: &TempDir, id: DomId) {
    fs::write(folder.path().join(format!("dom-{id}")), "running").unwrap();
    fs::write(folder.path().join(format!("ring-{id}")), [0; PAGE_SIZE]).unwrap();
}

impl Oracle {
    pub fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let (at, socket) = (folder.path(), folder.path().join("socket"));
        add_domain(&folder, 0);
        fs::write(at.join("port-0"), "2").unwrap();
        mkfifoat(CWD, at.join("evt"), Mode::RWXU).unwrap();
        let mut command = Command::new(part("xenstored/xenstored"));
        command.arg("--no-fork").env("LD_PRELOAD", part("xenstored/no-hypervisor.so"));
        command.env("XS_MOCK_DIR", at).env("XENSTORED_RUNDIR", at).env("XENSTORED_ROOTDIR", at);
        command.env("XENSTORED_PATH", &socket).stderr(File::create(at.join("log")).unwrap());
        let daemon = command.spawn().expect("starting xenstored; run `make test-parts`");
        let socket = wait_for("xenstored's socket", || UnixStream::connect(&socket).ok());
        Self { folder, daemon, dom0: Client::new(Socket(socket)) }
    }

    /// Introduces a guest that owns its home.
    pub fn guest(&mut self, id: DomId) -> Client<Ring> {
        add_domain(&self.folder, id);
        self.dom0.mkdir(&path::home(id)).unwrap();
        self.dom0.set_permissions(&path::home(id), &[Permission::owner(id)]).unwrap();
        let introduction = xenstore_wire::terminated([&id.to_string(), "0", "5"]);
        self.dom0.request(Kind::Introduce, &introduction).unwrap();
        let open = |name: &str| {
            File::options().read(true).write(true).open(self.folder.path().join(name)).unwrap()
        };
        let rings = Rings::store(nanos::Shared::new(map(&open(&format!("ring-{id}")))));
        Client::new(Ring { rings, events: open("evt"), port: u32::from(id) + 2 })
    }
}

impl Drop for Oracle {
    fn drop(&mut self) {
        let _ = self.daemon.kill();
        let _ = self.daemon.wait();
    }
}

#[allow(unsafe_code)]
fn map(page: &File) -> &'static [AtomicU32] {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the file is one page long and is never unmapped. Atomics tolerate the daemon's writes.
    unsafe {
        let start = mmap(std::ptr::null_mut(), PAGE_SIZE, access, MapFlags::SHARED, page, 0);
        std::slice::from_raw_parts(start.unwrap().cast(), PAGE_SIZE / 4)
    }
}

struct Socket(UnixStream);

impl Transport for Socket {
    fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        self.0.write_all(message).map_err(|error| Error::Transport(error.to_string()))
    }

    fn receive(&mut self, buffer: &mut [u8], _: bool) -> Result<usize, Error> {
        self.0.read(buffer).map_err(|error| Error::Transport(error.to_string()))
    }
}

pub struct Ring {
    rings: Rings<'static>,
    events: File,
    port: u32,
}

impl Ring {
    fn notify(&mut self) {
        self.events.write_all(&self.port.to_ne_bytes()).unwrap();
    }
}

impl Transport for Ring {
    fn send(&mut self, mut message: &[u8]) -> Result<(), Error> {
        while !message.is_empty() {
            message = &message[self.rings.to_service.write(message).unwrap()..];
            self.notify();
        }
        Ok(())
    }

    fn receive(&mut self, buffer: &mut [u8], wait: bool) -> Result<usize, Error> {
        let start = Instant::now();
        loop {
            let count = self.rings.to_client.read(buffer).unwrap().len();
            if count > 0 || !wait {
                self.notify();
                return Ok(count);
            }
            assert!(start.elapsed() < DEADLINE, "xenstored does not answer");
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
