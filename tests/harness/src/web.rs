//! A web server on loopback for guests to download from.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::Xoar;

#[derive(Default)]
struct State {
    body: Vec<u8>,
    repeat: AtomicBool,
    /// After each chunk.
    pause: Duration,
    sent: AtomicU64,
    checksum: Mutex<Option<String>>,
}

/// Answers every request to [`Self::URL`] with one body. It replaces the host's last server.
pub struct WebServer {
    state: Arc<State>,
}

impl WebServer {
    pub const URL: &str = "http://10.0.2.2/file";

    /// Serves `body`.
    #[track_caller]
    pub fn new(host: &Xoar, body: Vec<u8>) -> Self {
        Self::start(host, State { body, ..State::default() })
    }

    /// Serves `body` over and over in one download, which lasts until [`Self::finish`].
    #[track_caller]
    pub fn endless(host: &Xoar, body: Vec<u8>) -> Self {
        Self::start(host, State { body, repeat: true.into(), ..State::default() })
    }

    /// The same at 256 KiB/s, which leaves the lab's CPU to the rest of a test.
    #[track_caller]
    pub fn gentle(host: &Xoar, body: Vec<u8>) -> Self {
        Self::paced(host, body, Duration::from_millis(250))
    }

    /// The same with `pause` after each 64 KiB.
    #[track_caller]
    pub fn paced(host: &Xoar, body: Vec<u8>, pause: Duration) -> Self {
        Self::start(host, State { body, repeat: true.into(), pause, ..State::default() })
    }

    #[track_caller]
    fn start(host: &Xoar, state: State) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a loopback port");
        let port = listener.local_addr().expect("a bound port").port();
        host.xoar(&["lab", "forward", "80", &port.to_string()]).ok();
        let server = Self { state: Arc::new(state) };
        let state = server.state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || answer(stream, &state));
            }
        });
        server
    }

    /// Bytes handed to the lab so far. Socket buffers hold a few MiB of them.
    pub fn sent(&self) -> u64 {
        self.state.sent.load(SeqCst)
    }

    /// Ends the download, and returns the SHA-256 of everything in it.
    #[track_caller]
    pub fn finish(&self) -> String {
        self.state.repeat.store(false, SeqCst);
        crate::wait_for("the download's end", || self.state.checksum.lock().unwrap().take())
    }
}

fn answer(mut stream: TcpStream, state: &State) -> io::Result<()> {
    for line in BufReader::new(&stream).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let endless = state.repeat.load(SeqCst);
    write!(stream, "HTTP/1.0 200 OK\r\n")?;
    if !endless {
        write!(stream, "Content-Length: {}\r\n", state.body.len())?;
    }
    write!(stream, "\r\n")?;
    let mut checksum = Sha256::new();
    loop {
        for chunk in state.body.chunks(64 << 10) {
            stream.write_all(chunk)?;
            checksum.update(chunk);
            state.sent.fetch_add(chunk.len() as u64, SeqCst);
            std::thread::sleep(state.pause);
        }
        if !state.repeat.load(SeqCst) {
            *state.checksum.lock().unwrap() = Some(format!("{:x}", checksum.finalize()));
            return Ok(());
        }
    }
}
