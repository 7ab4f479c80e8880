//! What each connection costs the host, how long its peer may keep the host waiting, and which
//! connections are closed when there are too many. No peer is trusted.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind, IoSlice};
use std::net::IpAddr;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown, sockopt::set_socket_linger};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::{AbortHandle, spawn_local};
use xoar_api::{IDLE_SECONDS, Role};

use crate::queues::Ticket;

pub const IDLE: Duration = Duration::from_secs(IDLE_SECONDS);
const HANDSHAKE: Duration = Duration::from_secs(60);
/// How long a peer has to read the last bytes and hang up.
pub const LINGER: Duration = Duration::from_secs(5);
/// How long a stream keeps its place between two long polls.
const NEXT_POLL: Duration = Duration::from_secs(5);
/// How long a peer may keep the host waiting while others need its place.
const GRACE: Duration = Duration::from_secs(3);
/// How much memory the peers of one role may tie up after their grace, and at any time.
const HELD_AFTER_GRACE: usize = 2 << 20;
const HELD_AT_MOST: usize = 10 << 20;
/// The most that a peer may send in its handshake. A usual one takes a tenth of it.
const MAX_HANDSHAKE_BYTES: usize = 20 << 10;
/// rustls reads 4 KiB at a time. A body that is served and larger than this is read ahead by as much.
const READ_AHEAD: usize = 64 << 10;

/// Says how many connections that are not being served a role may have. A peer with no role is a
/// stranger, which has shown no certificate that is admitted.
pub fn capacity(role: Option<Role>) -> usize {
    match role {
        None => 512,
        Some(Role::ReadOnly | Role::Operator) => 256,
        Some(Role::Admin) => 1200,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Handshake,
    /// The host waits for the peer to send a request, or to read an answer.
    Waiting,
    /// The peer's request waits for its turn.
    Queued,
    /// A thread serves its request.
    Served,
    Closing,
}

pub struct Peer {
    socket: TcpStream,
    address: IpAddr,
    role: Cell<Option<Role>>,
    stage: Cell<Stage>,
    /// When the stage began, or when the peer last took some of its answer.
    since: Cell<Instant>,
    /// The bytes that have come in this stage, and those of an answer that have not gone.
    received: Cell<usize>,
    unsent: Cell<usize>,
    is_write_blocked: Cell<bool>,
    /// The place of a stream between two long polls, so that the limit only refuses new streams.
    stream: RefCell<Option<Ticket>>,
}

impl Peer {
    pub fn new(socket: TcpStream, address: IpAddr) -> io::Result<Rc<Self>> {
        socket.set_nodelay(true)?;
        let (stage, since) = (Stage::Handshake.into(), Instant::now().into());
        let (role, received, unsent, is_write_blocked, stream) = Default::default();
        Ok(Self { socket, address, role, stage, since, received, unsent, is_write_blocked, stream }
            .into())
    }

    pub fn set_role(&self, role: Role) {
        self.role.set(Some(role));
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.set(stage);
        self.since.set(Instant::now());
        self.received.set(0);
    }

    /// Notes that an answer of this size is in memory until the peer has read it.
    pub fn owe(&self, bytes: usize) {
        self.unsent.set(bytes);
    }

    pub fn swap_stream(&self, ticket: Option<Ticket>) -> Option<Ticket> {
        self.stream.replace(ticket)
    }

    /// Waits for the peer's first bytes, and fails if it has hung up since it sent them. To answer
    /// such a hello would take the CPU from those who still wait.
    pub async fn await_hello(&self) -> io::Result<()> {
        self.socket.readable().await?;
        if self.has(PollFlags::RDHUP) { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    /// Closing with unread bytes would reset the connection, and the peer might lose its last
    /// answer. So this discards what comes until the peer hangs up.
    pub async fn linger(&self) {
        self.swap_stream(None);
        self.enter(Stage::Closing);
        let _ = shutdown(&self.socket, Shutdown::Write);
        while self.socket.readable().await.is_ok() {
            match self.socket.try_read(&mut vec![0; 16 << 10]) {
                Ok(1..) => tokio::task::yield_now().await,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return,
            }
        }
    }

    /// Asks Linux, since a busy server may not have heard of it yet. A failure counts as a yes.
    fn has(&self, events: PollFlags) -> bool {
        poll(&mut [PollFd::new(&self.socket, events)], Some(&Default::default())) != Ok(0)
    }

    fn is_overdue(&self, now: Instant) -> bool {
        let patience = match self.stage.get() {
            Stage::Queued => return false,
            Stage::Served if !self.is_write_blocked.get() => return false,
            Stage::Closing => LINGER,
            _ if self.role.get().is_none() => HANDSHAKE,
            _ => IDLE,
        };
        now.saturating_duration_since(self.since.get()) > patience
    }

    /// Whether the connection counts toward the [`capacity`] of that role.
    fn counts_as(&self, role: Option<Role>) -> bool {
        self.role.get() == role
            && self.stage.get() != Stage::Served
            && self.stream.borrow().is_none()
    }

    /// Returns the memory that the peer's slowness ties up.
    fn held_bytes(&self) -> usize {
        if self.stage.get() == Stage::Waiting { self.received.get() + self.unsent.get() } else { 0 }
    }

    /// A peer that is ready is waiting for the host, however long ago it was last seen.
    fn has_stalled(&self) -> bool {
        let wanted = if self.is_write_blocked.get() { PollFlags::OUT } else { PollFlags::IN };
        self.since.get().elapsed() > GRACE && !self.has(wanted)
    }
}

impl Drop for Peer {
    /// Linux would go on holding an answer that the peer does not read.
    fn drop(&mut self) {
        if self.is_write_blocked.get() {
            let _ = set_socket_linger(&self.socket, Some(Duration::ZERO));
        }
    }
}

/// A peer's socket, which counts what passes through it.
pub struct Socket {
    peer: Rc<Peer>,
    ahead: Vec<u8>,
    /// This part of `ahead` has not been passed on.
    unread: Range<usize>,
}

impl Socket {
    pub fn new(peer: Rc<Peer>) -> Self {
        Self { peer, ahead: Vec::new(), unread: 0..0 }
    }
}

fn poll_receive(peer: &Peer, cx: &mut Context, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
    if peer.stage.get() == Stage::Handshake && peer.received.get() > MAX_HANDSHAKE_BYTES {
        return Poll::Ready(Err(ErrorKind::InvalidData.into()));
    }
    let count = loop {
        ready!(peer.socket.poll_read_ready(cx))?;
        match peer.socket.try_read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            read => break read?,
        }
    };
    peer.received.set(peer.received.get().saturating_add(count));
    Poll::Ready(Ok(count))
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, to: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { peer, ahead, unread } = self.get_mut();
        if unread.start == unread.end {
            if peer.stage.get() != Stage::Served || peer.received.get() < READ_AHEAD {
                *ahead = Vec::new();
                let count = ready!(poll_receive(peer, cx, to.initialize_unfilled()))?;
                to.advance(count);
                return Poll::Ready(Ok(()));
            }
            ahead.resize(READ_AHEAD, 0);
            *unread = 0..ready!(poll_receive(peer, cx, ahead))?;
        }
        let count = unread.len().min(to.remaining());
        to.put_slice(&ahead[unread.start..][..count]);
        unread.start += count;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let peer = &self.peer;
        let count = loop {
            ready!(peer.socket.poll_write_ready(cx))?;
            match peer.socket.try_write_vectored(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    peer.is_write_blocked.set(true)
                }
                written => break written?,
            }
        };
        peer.is_write_blocked.set(false);
        peer.unsent.set(peer.unsent.get().saturating_sub(count));
        peer.since.set(Instant::now());
        Poll::Ready(Ok(count))
    }

    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// [`Peer::linger`] does it.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// All open connections, each with the task that runs it.
#[derive(Default)]
pub struct Peers {
    open: RefCell<BTreeMap<u64, (Rc<Peer>, AbortHandle)>>,
    accepted: Cell<u64>,
}

impl Peers {
    pub fn spawn(self: &Rc<Self>, peer: Rc<Peer>, work: impl Future<Output = ()> + 'static) {
        let (peers, number) = (self.clone(), self.accepted.replace(self.accepted.get() + 1));
        let task = spawn_local(async move {
            work.await;
            peers.open.borrow_mut().remove(&number);
        });
        self.open.borrow_mut().insert(number, (peer, task.abort_handle()));
    }

    pub fn is_full(&self, role: Option<Role>) -> bool {
        let (open, limit) = (self.open.borrow(), capacity(role));
        open.len() >= limit
            && open.values().filter(|(peer, _)| peer.counts_as(role)).count() >= limit
    }

    /// Closes the connections that are overdue, and makes room for new ones.
    pub fn sweep(&self) {
        let now = Instant::now();
        self.open.borrow_mut().retain(|_, (peer, task)| {
            if now.saturating_duration_since(peer.since.get()) > NEXT_POLL {
                peer.swap_stream(None);
            }
            let is_overdue = peer.is_overdue(now);
            if is_overdue {
                task.abort();
            }
            !is_overdue
        });
        [None, Some(Role::ReadOnly), Some(Role::Operator), Some(Role::Admin)]
            .into_iter()
            .for_each(|role| self.make_room(role));
    }

    /// Closes connections of a role that has too many, or that ties up too much memory. Those of
    /// the busiest address go first, and of those the oldest. A request that is queued stays.
    pub fn make_room(&self, role: Option<Role>) {
        let mut excess = if self.is_full(role) { capacity(role) / 4 } else { 0 };
        let mut open = self.open.borrow_mut();
        let is_slow = |peer: &Peer| peer.counts_as(role) && peer.stage.get() != Stage::Queued;
        let slow =
            || open.iter().map(|(number, (peer, _))| (*number, peer)).filter(|it| is_slow(it.1));
        let mut held: usize = slow().map(|(_, peer)| peer.held_bytes()).sum();
        if excess == 0 && held <= HELD_AFTER_GRACE {
            return;
        }
        let mut counts = BTreeMap::<_, usize>::new();
        slow().for_each(|(_, peer)| *counts.entry(peer.address).or_default() += 1);
        let mut order = Vec::from_iter(slow().map(|(number, peer)| (number, peer.clone())));
        order.sort_by_key(|(_, peer)| (Reverse(counts[&peer.address]), peer.since.get()));
        for (number, peer) in order {
            let bytes = peer.held_bytes();
            let is_in_the_way = excess > 0 || bytes > 0 && held > HELD_AFTER_GRACE;
            // One large answer alone is not too much.
            let is_too_much = bytes > 0 && held > bytes && held > HELD_AT_MOST;
            if (is_too_much || is_in_the_way && peer.has_stalled())
                && let Some((_, task)) = open.remove(&number)
            {
                task.abort();
                (excess, held) = (excess.saturating_sub(1), held - bytes);
            }
        }
    }
}
