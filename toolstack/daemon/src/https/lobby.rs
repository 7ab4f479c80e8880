//! One thread that holds every connection that is not being served, and waits for none of them.
//!
//! It makes the handshakes, collects requests, sends what is left of answers, and gives each
//! request a thread when its lane has one.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use api_http::Head;
use linux_agent::log;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::process::{getpriority_process, setpriority_process};
use xoar_api::{ErrorKind, Role};

use super::connection::Connection;
use super::lanes::Lane;
use super::peer::{Peer, Peers, capacity, is_full, make_room};
use super::{Api, Tls, worker};

/// How often the deadlines and the limits are looked at, at most and at least.
const SWEEP: Duration = Duration::from_millis(250);
const QUIET: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// Few are accepted at a time, so that the handshakes that have begun are finished first.
const ACCEPTS: usize = 8;
const EVENTS: usize = 32;
/// The lobby gets the CPU first, since a client cannot tell that the host runs before its handshake.
const NICENESS: i32 = -5;
/// Epoll's tokens. Those of connections follow.
const LISTENER: u64 = 0;
const BELL: u64 = 1;

#[derive(Default)]
struct Queue {
    /// The tickets' numbers, each with its peer's token.
    waiting: BTreeSet<(u64, u64)>,
    running: usize,
}

/// What a thread hands back: its lane, its peer, and any request that it has read for another lane.
type Done = (Lane, Box<Peer>, io::Result<Option<Head>>);

pub struct Lobby {
    listener: TcpListener,
    tls: Tls,
    api: &'static dyn Api,
    epoll: OwnedFd,
    /// A thread rings it when it has sent to `done`.
    bell: Arc<OwnedFd>,
    done: (mpsc::Sender<Done>, mpsc::Receiver<Done>),
    /// Each is in a queue, or else epoll watches it.
    peers: Peers,
    queues: BTreeMap<Lane, Queue>,
    /// The latest token or ticket's number.
    count: u64,
    /// That of the Toolstack's other threads. On Linux each thread has its own.
    niceness: i32,
}

impl Lobby {
    pub fn new(listener: TcpListener, tls: Tls, api: &'static dyn Api) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        epoll::add(&epoll, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        let niceness = getpriority_process(None)?;
        let (done, peers, queues) = (mpsc::channel(), Peers::new(), BTreeMap::new());
        Ok(Self { listener, tls, api, epoll, bell, done, peers, queues, count: BELL, niceness })
    }

    pub fn run(mut self) -> io::Result<Infallible> {
        // Only root may raise a priority, and a host test does without.
        let _ = setpriority_process(None, self.niceness + NICENESS);
        let (mut events, mut swept) = (Vec::with_capacity(EVENTS), Instant::now());
        loop {
            match epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&QUIET)) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            for event in events.drain(..) {
                match event.data.u64() {
                    LISTENER => self.accept()?,
                    BELL => self.take_back(),
                    token => self.attend(token),
                }
                self.dispatch();
            }
            if swept.elapsed() >= SWEEP {
                self.sweep()?;
                self.dispatch();
                swept = Instant::now();
            }
        }
    }

    /// Read-only clients never stop the host from accepting: they are refused instead.
    fn has_room(&self) -> bool {
        !is_full(&self.peers, None) && !is_full(&self.peers, Some(Role::Admin))
    }

    fn listen(&self, on: bool) -> io::Result<()> {
        let flags = if on { EventFlags::IN } else { EventFlags::empty() };
        Ok(epoll::modify(&self.epoll, &self.listener, EventData::new_u64(LISTENER), flags)?)
    }

    fn accept(&mut self) -> io::Result<()> {
        if !self.has_room() {
            return self.listen(false);
        }
        for _ in 0..ACCEPTS {
            let accepted = self.listener.accept().and_then(|(socket, address)| {
                Connection::new(socket, address.ip(), self.tls.accept()?)
            });
            match accepted {
                Ok(connection) => self.enter(Peer::new(connection), None),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => {
                    log!("cannot take a connection: {error}");
                    return self.listen(false);
                }
            }
        }
        Ok(())
    }

    fn take_back(&mut self) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        while let Ok((lane, peer, outcome)) = self.done.1.try_recv() {
            self.queues.entry(lane).or_default().running -= 1;
            let Ok(next) = outcome else { continue };
            let (kind, is_unread) = (peer.kind(), peer.connection.tls.wants_write());
            self.enter(peer, next);
            if is_unread {
                make_room(&mut self.peers, kind);
            }
        }
    }

    /// Takes a peer that epoll does not watch. A connection that breaks is its peer's concern.
    fn enter(&mut self, mut peer: Box<Peer>, request: Option<Head>) {
        self.count += 1;
        peer.since = Instant::now();
        match request.map_or_else(|| self.advance(&mut peer), |head| Ok(Some(head))) {
            Ok(Some(head)) => self.enqueue(self.count, peer, head),
            Ok(None) => {
                let (socket, token) = (&peer.connection.socket, EventData::new_u64(self.count));
                if epoll::add(&self.epoll, socket, token, interest(&peer)).is_ok() {
                    self.peers.insert(self.count, peer);
                }
            }
            Err(_) => {}
        }
    }

    /// Goes on with a peer that epoll has found ready. Closing a socket ends its watch.
    fn attend(&mut self, token: u64) {
        let Some(mut peer) = self.peers.remove(&token) else { return };
        let Ok(request) = self.advance(&mut peer) else { return };
        let (socket, data) = (&peer.connection.socket, EventData::new_u64(token));
        if let Some(head) = request {
            if epoll::delete(&self.epoll, socket).is_ok() {
                self.enqueue(token, peer, head);
            }
        } else if epoll::modify(&self.epoll, socket, data, interest(&peer)).is_ok() {
            self.peers.insert(token, peer);
        }
    }

    /// Takes a peer as far as it goes without waiting, which may be to its next request.
    fn advance(&self, peer: &mut Peer) -> io::Result<Option<Head>> {
        if peer.caller.is_none() && !peer.connection.is_closing() {
            match peer.connection.shake_hands() {
                Ok(false) => return Ok(None),
                Ok(true) => self.welcome(peer)?,
                // The peer is to see the alert.
                Err(_) => peer.connection.close(),
            }
            peer.since = Instant::now();
        }
        let unsent = peer.connection.unsent_bytes();
        let is_sent = peer.connection.send()?;
        if peer.connection.unsent_bytes() < unsent {
            peer.since = Instant::now();
        }
        match (is_sent, peer.connection.is_closing()) {
            (false, _) => Ok(None),
            (true, true) => peer.connection.linger().map(|()| None),
            (true, false) => peer.connection.next_request(),
        }
    }

    /// A client that is refused stays a stranger, and its answer does not wait for its request.
    fn welcome(&self, peer: &mut Peer) -> io::Result<()> {
        let caller = self.tls.identify(&peer.connection.tls).ok_or(io::ErrorKind::InvalidData)?;
        let kind = Some(caller.role);
        let refusal = match self.api.admit(&caller) {
            Err(refusal) => refusal,
            Ok(_) if caller.role == Role::ReadOnly && is_full(&self.peers, kind) => {
                let limit = capacity(kind);
                ErrorKind::TooMany
                    .because(format!("read-only clients have their {limit} connections"))
            }
            Ok(_) => {
                peer.caller = Some(caller);
                return Ok(());
            }
        };
        api_http::refuse(&mut peer.connection, &refusal, true)?;
        peer.connection.close();
        Ok(())
    }

    fn enqueue(&mut self, token: u64, mut peer: Box<Peer>, head: Head) {
        let Some(caller) = &peer.caller else { return };
        let lane = Lane::of(caller, &head);
        self.count += 1;
        let ticket = peer.former.take_if(|(of, _)| *of == lane).unwrap_or((lane, self.count));
        (peer.request, peer.since) = (Some((head, ticket)), Instant::now());
        self.queues.entry(lane).or_default().waiting.insert((ticket.1, token));
        self.peers.insert(token, peer);
    }

    /// Gives a thread to each request whose turn it is.
    fn dispatch(&mut self) {
        for (&lane, queue) in &mut self.queues {
            while queue.running < lane.threads()
                && let Some((_, token)) = queue.waiting.pop_first()
            {
                let Some(mut peer) = self.peers.remove(&token) else { continue };
                let Some(((head, _), caller)) = peer.request.take().zip(peer.caller.clone()) else {
                    continue;
                };
                let (api, done, bell) = (self.api, self.done.0.clone(), self.bell.clone());
                let niceness = self.niceness + lane.niceness();
                let started = std::thread::Builder::new().spawn(move || {
                    let _ = setpriority_process(None, niceness);
                    let outcome = worker::serve(api, &mut peer.connection, &caller, head);
                    peer.connection.may_wait = false;
                    // The lobby never ends, and its bell's count cannot overflow.
                    let _ = done.send((lane, peer, outcome));
                    let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
                });
                match started {
                    Ok(_) => queue.running += 1,
                    Err(error) => log!("cannot serve a request: {error}"),
                }
            }
        }
    }

    /// Ends the waits that are overdue, and makes room for new connections.
    fn sweep(&mut self) -> io::Result<()> {
        let now = Instant::now();
        let overdue = Vec::from_iter(self.peers.extract_if(.., |_, peer| peer.is_overdue(now)));
        for (token, mut peer) in overdue {
            let Some((head, (lane, number))) = peer.request.take() else { continue };
            self.queues.entry(lane).or_default().waiting.remove(&(number, token));
            peer.former = Some((lane, number));
            if peer.connection.refuse(&head, &lane.refusal(), false).is_ok() {
                self.enter(peer, None);
            }
        }
        for kind in [None, Some(Role::ReadOnly), Some(Role::Admin)] {
            make_room(&mut self.peers, kind);
        }
        self.listen(self.has_room())
    }
}

fn interest(peer: &Peer) -> EventFlags {
    if peer.connection.tls.wants_write() { EventFlags::OUT } else { EventFlags::IN }
}
