//! A connection in the lobby: how far it has come, how long it may take, and which of them give
//! up their places when there are too many.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use api_http::Head;
use xoar_api::{Caller, Role};

use super::connection::{Connection, IDLE};
use super::lanes::Lane;

const HANDSHAKE: Duration = Duration::from_secs(60);
/// How long a peer has to read the last bytes and hang up.
pub const LINGER: Duration = Duration::from_secs(5);
/// How long a peer may keep the host waiting while others need its place.
const GRACE: Duration = Duration::from_secs(3);
/// How long a stream beyond the limit waits for a place. That of a client that has gone is freed
/// only when its long poll ends.
const STREAM_WAIT: Duration = Duration::from_secs(11);
/// How much memory the peers of one kind may tie up after their grace, and at any time.
const HELD_AFTER_GRACE: usize = 2 << 20;
const HELD_AT_MOST: usize = 10 << 20;

/// A peer's role, or `None` for a stranger, which has shown no certificate that is admitted.
pub type Kind = Option<Role>;

/// How many connections of a kind the lobby holds.
pub fn capacity(kind: Kind) -> usize {
    match kind {
        None => 512,
        Some(Role::ReadOnly) => 256,
        Some(Role::Admin) => 768,
    }
}

/// A lane, and a number that gives the order in it.
pub type Ticket = (Lane, u64);
/// By the token that epoll knows them by.
pub type Peers = BTreeMap<u64, Box<Peer>>;

pub struct Peer {
    pub connection: Connection,
    pub caller: Option<Caller>,
    /// Since when the host has waited for the peer, or its request for a thread.
    pub since: Instant,
    /// The request that waits for a thread, and its place.
    pub request: Option<(Head, Ticket)>,
    /// The place of a request that was told to come again, which the next one takes.
    pub former: Option<Ticket>,
}

impl Peer {
    pub fn new(connection: Connection) -> Box<Self> {
        Box::new(Self {
            connection,
            caller: None,
            since: Instant::now(),
            request: None,
            former: None,
        })
    }

    pub fn kind(&self) -> Kind {
        self.caller.as_ref().map(|caller| caller.role)
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        let Self { connection, .. } = self;
        let patience = match &self.request {
            Some((_, (Lane::Stream(_), _))) => Some(STREAM_WAIT),
            Some((head, _)) => head.patience,
            None if connection.is_closing() && !connection.tls.wants_write() => Some(LINGER),
            None if self.caller.is_none() => Some(HANDSHAKE),
            None => Some(IDLE),
        };
        patience.is_some_and(|patience| now - self.since > patience)
    }

    /// One that is ready is waiting for the host, however long ago it was last seen.
    fn has_stalled(&self) -> bool {
        self.since.elapsed() > GRACE && !self.connection.is_ready_within(Duration::ZERO)
    }
}

pub fn is_full(peers: &Peers, kind: Kind) -> bool {
    peers.len() >= capacity(kind)
        && peers.values().filter(|peer| peer.kind() == kind).count() >= capacity(kind)
}

/// Closes connections of a kind that has too many, or that ties up too much memory. Those of the
/// busiest address go first, and of those the oldest. A request that waits its turn always stays.
pub fn make_room(peers: &mut Peers, kind: Kind) {
    let mut excess = if is_full(peers, kind) { capacity(kind) / 4 } else { 0 };
    let slow = || peers.iter().filter(|(_, peer)| peer.kind() == kind && peer.request.is_none());
    let mut held: usize = slow().map(|(_, peer)| peer.connection.held_bytes()).sum();
    if excess == 0 && held <= HELD_AFTER_GRACE {
        return;
    }
    let mut counts = BTreeMap::<_, usize>::new();
    slow().for_each(|(_, peer)| *counts.entry(peer.connection.address).or_default() += 1);
    let rank = |peer: &Peer| (Reverse(counts[&peer.connection.address]), peer.since);
    let mut order = Vec::from_iter(slow().map(|(token, peer)| (rank(peer), *token)));
    order.sort_unstable();
    for (_, token) in order {
        let bytes = peers[&token].connection.held_bytes();
        let is_in_the_way = excess > 0 || bytes > 0 && held > HELD_AFTER_GRACE;
        // One large answer alone is not too much.
        let is_too_much = bytes > 0 && held - bytes > 0 && held > HELD_AT_MOST;
        if is_too_much || is_in_the_way && peers[&token].has_stalled() {
            peers.remove(&token);
            (excess, held) = (excess.saturating_sub(1), held - bytes);
        }
    }
}
