//! One TLS connection, which waits for its peer only when it is told that it may.
//!
//! The peer is not trusted, so what is held of its bytes is bounded.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::time::{Duration, Instant};

use api_http::Head;
use rustix::event::{PollFd, PollFlags, poll};
use rustls::ServerConnection;
use xoar_api::{Error, IDLE_SECONDS};

/// A body up to this size is received before its request gets a thread.
const SMALL_BODY: u64 = 8 << 10;
/// The most that a peer may send in its handshake. A usual one takes a tenth of it.
const MAX_HANDSHAKE_BYTES: usize = 20 << 10;
pub const IDLE: Duration = Duration::from_secs(IDLE_SECONDS);

pub struct Connection {
    pub socket: TcpStream,
    pub address: IpAddr,
    pub tls: ServerConnection,
    /// Reads and writes wait for the peer. Otherwise an answer stays here until it can be sent.
    pub may_wait: bool,
    /// What has been decrypted and not used yet.
    input: VecDeque<u8>,
    received: usize,
    unsent: usize,
    closing: bool,
}

/// Whether a request's body comes with it, so that serving it takes nothing more from the peer.
pub fn is_small(head: &Head) -> bool {
    head.length <= SMALL_BODY && !head.expects_continue
}

impl Connection {
    pub fn new(socket: TcpStream, address: IpAddr, mut tls: ServerConnection) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        tls.set_buffer_limit(None);
        let input = VecDeque::new();
        Ok(Self {
            socket,
            address,
            tls,
            may_wait: false,
            input,
            received: 0,
            unsent: 0,
            closing: false,
        })
    }

    /// The memory that the peer's slowness ties up.
    pub fn held_bytes(&self) -> usize {
        self.input.capacity() + self.unsent
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent
    }

    pub fn is_closing(&self) -> bool {
        self.closing
    }

    /// Takes in some of what has arrived, and returns whether there was anything.
    fn receive(&mut self) -> io::Result<bool> {
        match self.tls.read_tls(&mut self.socket) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => self.received = self.received.saturating_add(count),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        }
        let state = self.tls.process_new_packets().map_err(io::Error::other)?;
        let mut plain = vec![0; state.plaintext_bytes_to_read()];
        self.tls.reader().read_exact(&mut plain)?;
        self.input.extend(&plain);
        Ok(true)
    }

    /// Sends what the socket takes, and returns whether that was all.
    pub fn send(&mut self) -> io::Result<bool> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut self.socket) {
                Ok(count) => self.unsent = self.unsent.saturating_sub(count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    /// Goes on with the handshake, and returns whether it is finished.
    pub fn shake_hands(&mut self) -> io::Result<bool> {
        // A hello whose sender has given up would take the CPU from those who still wait.
        let hang_up = &mut [PollFd::new(&self.socket, PollFlags::RDHUP)];
        if self.received == 0 && poll(hang_up, Some(&Default::default()))? > 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        while self.tls.is_handshaking() {
            if self.received > MAX_HANDSHAKE_BYTES {
                return Err(ErrorKind::InvalidData.into());
            }
            if !self.send()? || !self.receive()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The next request, once its head and any small body are here.
    pub fn next_request(&mut self) -> io::Result<Option<Head>> {
        // Records that hold no data could come without end.
        for reads_left in (0..16).rev() {
            if let Some((head, size)) = Head::find(self.input.make_contiguous())
                && (!is_small(&head) || self.input.len() - size >= head.length as usize)
            {
                self.input.drain(..size);
                self.input.shrink_to_fit();
                return Ok(Some(head));
            }
            if reads_left == 0 || !self.receive()? {
                break;
            }
        }
        self.input.shrink_to_fit();
        Ok(None)
    }

    /// Refuses a request without waiting. The connection ends if `close` or the request says so.
    pub fn refuse(&mut self, head: &Head, error: &Error, close: bool) -> io::Result<()> {
        let close = close || head.close || !is_small(head);
        self.may_wait = false;
        api_http::refuse(self, error, close)?;
        if close {
            self.close();
        } else {
            self.input.drain(..head.length as usize);
        }
        Ok(())
    }

    /// Says that nothing more will be sent. [`Self::linger`] does the rest.
    pub fn close(&mut self) {
        self.tls.send_close_notify();
        (self.closing, self.input) = (true, VecDeque::new());
    }

    /// Closing with unread bytes would reset the connection, and the peer might lose our last
    /// words. So this discards what comes, and fails once the peer has hung up.
    pub fn linger(&mut self) -> io::Result<()> {
        if !self.send()? {
            return Ok(());
        }
        self.socket.shutdown(Shutdown::Write)?;
        match self.socket.read(&mut vec![0; 16 << 10]) {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    /// Waits until the peer has read, if there is something to send, and else until it has sent.
    pub fn wait(&self, deadline: Instant) -> io::Result<()> {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        if self.is_ready_within(left) { Ok(()) } else { Err(ErrorKind::TimedOut.into()) }
    }

    /// A failure counts as ready, and shows at the next read or write.
    pub fn is_ready_within(&self, time: Duration) -> bool {
        let wanted = if self.tls.wants_write() { PollFlags::OUT } else { PollFlags::IN };
        poll(&mut [PollFd::new(&self.socket, wanted)], time.try_into().ok().as_ref()) != Ok(0)
    }
}

impl Drop for Connection {
    /// Linux would go on holding an answer that the peer does not read.
    fn drop(&mut self) {
        if self.tls.wants_write() {
            let _ = rustix::net::sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
        }
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.input.is_empty() && self.may_wait {
            if !self.receive()? {
                self.flush()?;
                self.wait(Instant::now() + IDLE)?;
            }
        }
        self.input.read(buffer)
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.tls.writer().write_all(bytes)?;
        self.unsent += bytes.len();
        self.flush().map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.send()? && self.may_wait {
            self.wait(Instant::now() + IDLE)?;
        }
        Ok(())
    }
}
