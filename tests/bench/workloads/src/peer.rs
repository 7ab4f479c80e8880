//! This machine as the guest's peer on the network: it serves files by HTTP and Linux by NFS.

use std::fs;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use nfs3_server::memfs::{MemFs, MemFsConfig};
use nfs3_server::tcp::{NFSTcp, NFSTcpListener};
use system_harness::{Output, Xoar, noise, part};

/// This machine in the lab, and two of the ports that lead there.
const LAB_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
const LAB_WEB: u16 = 80;
const LAB_NFS: u16 = 8000;

/// What lies between this machine and the guest.
#[derive(Clone)]
pub enum Network {
    Lab(Xoar),
    /// A real network, on which this machine has the first address and the guest the second.
    Real {
        own: Ipv4Addr,
        guest: Ipv4Addr,
        prefix: u8,
    },
}

impl Network {
    /// The guest's address, and the length of its prefix.
    pub fn guest(&self) -> (Ipv4Addr, u8) {
        match *self {
            Self::Lab(_) => (Ipv4Addr::new(10, 0, 2, 20), 24),
            Self::Real { guest, prefix, .. } => (guest, prefix),
        }
    }

    /// Where this machine finds the guest's web server, which is behind the NetBack `backend`.
    pub fn web_server(&self, backend: &str) -> String {
        let server = format!("{}:80", self.guest().0);
        match self {
            Self::Lab(lab) => lab.xoar(&["lab", "expose", &server, "--backend", backend]).ok(),
            Self::Real { .. } => server,
        }
    }

    fn own(&self) -> Ipv4Addr {
        match *self {
            Self::Lab(_) => Ipv4Addr::LOCALHOST,
            Self::Real { own, .. } => own,
        }
    }

    /// Where the guest finds this machine's `port`.
    fn offer(&self, port: u16, in_lab: u16) -> SocketAddrV4 {
        let Self::Lab(lab) = self else { return SocketAddrV4::new(self.own(), port) };
        lab.xoar(&["lab", "forward", &in_lab.to_string(), &port.to_string()]).ok();
        SocketAddrV4::new(LAB_ADDRESS, in_lab)
    }
}

/// The servers, which last as long as this program.
pub struct Peer {
    pub network: Network,
    pub(crate) nfs: SocketAddrV4,
    web: SocketAddrV4,
    files: PathBuf,
}

impl Peer {
    /// Keeps the files that it serves in `files`.
    pub fn start(network: Network, files: &Path) -> Self {
        fs::create_dir_all(files).expect("creating the web server's folder");
        let web = network.offer(serve_files(network.own(), files.into()), LAB_WEB);
        let nfs = network.offer(serve_linux(network.own()), LAB_NFS);
        Self { network, nfs, web, files: files.into() }
    }

    /// The URL and the MD5 sum of a file that does not compress.
    pub(crate) fn file(&self, mib: u32) -> (String, String) {
        let path = self.files.join(mib.to_string());
        if !path.exists() {
            let draft = path.with_extension("new");
            fs::write(&draft, noise((mib as usize) << 20, 1)).expect("writing a file to serve");
            fs::rename(draft, &path).expect("naming it");
        }
        let sum = Output::of(Command::new("md5sum").arg(path), b"").ok();
        (format!("http://{}/{mib}", self.web), sum[..32].to_owned())
    }

    /// The URL of more zeros than any run has the time for.
    pub(crate) fn endless(&self) -> String {
        let file = fs::File::create(self.files.join("endless"));
        file.and_then(|file| file.set_len(1 << 40)).expect("making a sparse file");
        format!("http://{}/endless", self.web)
    }
}

fn serve_files(address: Ipv4Addr, folder: PathBuf) -> u16 {
    let listener = TcpListener::bind((address, 0))
        .unwrap_or_else(|error| panic!("cannot listen on {address}: {error}"));
    let port = listener.local_addr().expect("a bound port").port();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let socket = OwnedFd::from(stream);
            let mut httpd = Command::new("busybox");
            httpd.args(["httpd", "-i", "-h"]).arg(&folder);
            httpd.stdin(socket.try_clone().expect("sharing a socket")).stdout(socket);
            std::thread::spawn(move || httpd.status());
        }
    });
    port
}

/// Serves a copy in memory of the part of Linux that the guest compiles.
fn serve_linux(address: Ipv4Addr) -> u16 {
    let mut files = MemFsConfig::default();
    add_folder(&mut files, &part("bench/linux"), "");
    let files = MemFs::new(files).expect("a tree of files");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.expect("a runtime");
    let server = runtime.block_on(NFSTcpListener::bind(&format!("{address}:0"), files));
    let server = server.unwrap_or_else(|error| panic!("cannot listen on {address}: {error}"));
    let port = server.get_listen_port();
    std::thread::spawn(move || runtime.block_on(server.handle_forever()));
    port
}

fn add_folder(files: &mut MemFsConfig, folder: &Path, served_as: &str) {
    for entry in fs::read_dir(folder).expect("run `make test-parts`").flatten() {
        let name = format!("{served_as}/{}", entry.file_name().display());
        if entry.path().is_dir() {
            files.add_dir(&name);
            add_folder(files, &entry.path(), &name);
        } else {
            files.add_file(&name, fs::read(entry.path()).expect("reading a source file"));
        }
    }
}
