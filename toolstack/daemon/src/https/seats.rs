//! Who gets a thread. Peers that have shown no certificate wait apart from clients, and make room
//! when there are many, so they cannot keep an administrator out.

use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use xoar_api::{MAX_CONNECTIONS, MAX_READ_ONLY_CONNECTIONS, Role};

use crate::error::{Result, refusal};
use crate::sync::Monitor;

/// How many connections may be in their handshake, or wait for a client's seat.
const LOBBY: usize = 32;
/// How long a handshake is safe when the lobby is full.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Clone)]
enum Use {
    Unknown(Instant, Arc<TcpStream>),
    Waiting,
    Client(Role),
}

/// By a number that rises with each connection.
type Taken = BTreeMap<u64, Use>;

#[derive(Default)]
pub struct Seats(Monitor<Taken>);

/// One connection's place, until it is dropped.
pub struct Seat<'a>(&'a Seats, u64);

fn clients(taken: &Taken, counts: impl Fn(Role) -> bool) -> usize {
    taken.values().filter(|seat| matches!(seat, Use::Client(role) if counts(*role))).count()
}

impl Seats {
    /// Waits for room in the lobby. Only one thread calls it.
    pub fn enter(&self, socket: Arc<TcpStream>) -> Seat<'_> {
        let has_room =
            |taken: &Taken| (taken.len() - clients(taken, |_| true) < LOBBY).then_some(());
        while self.0.wait_for(Instant::now() + GRACE / 10, has_room).is_none() {
            for seat in self.0.lock().values() {
                if let Use::Unknown(since, socket) = seat
                    && since.elapsed() > GRACE
                {
                    // Its thread then ends, and leaves the seat.
                    let _ = socket.shutdown(Shutdown::Both);
                }
            }
        }
        let mut taken = self.0.lock();
        let number = taken.last_key_value().map_or(0, |(last, _)| last + 1);
        taken.insert(number, Use::Unknown(Instant::now(), socket));
        Seat(self, number)
    }
}

impl Seat<'_> {
    /// Waits for a client's seat.
    pub fn take(&self, role: Role) -> Result<()> {
        let Self(Seats(all), number) = *self;
        all.lock().insert(number, Use::Waiting);
        let is_over = |taken: &Taken| {
            role == Role::ReadOnly && clients(taken, |it| it == role) >= MAX_READ_ONLY_CONNECTIONS
        };
        let mut taken = all.lock_when(|it| is_over(it) || clients(it, |_| true) < MAX_CONNECTIONS);
        if is_over(&taken) {
            let limit = MAX_READ_ONLY_CONNECTIONS;
            return Err(refusal!(TooMany, "read-only clients have their {limit} connections"));
        }
        taken.insert(number, Use::Client(role));
        Ok(())
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.0.update(|taken| taken.remove(&self.1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::net::TcpListener;

    /// A connection's two ends.
    fn connection() -> (Arc<TcpStream>, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (listener.accept().unwrap().0.into(), peer)
    }

    #[test]
    fn silent_peers_make_room_and_clients_stay() {
        let seats = Seats::default();
        let (own, mut client) = connection();
        let admin = seats.enter(own.clone());
        admin.take(Role::Admin).unwrap();
        std::thread::scope(|scope| {
            let mut peers = Vec::new();
            for _ in 0..=LOBBY {
                let (socket, peer) = connection();
                let seat = seats.enter(socket.clone());
                scope.spawn(move || drop(((&*socket).read(&mut [0]), seat)));
                peers.push(peer);
            }
            assert_eq!(peers[0].read(&mut [0]).unwrap(), 0);
        });
        client.set_nonblocking(true).unwrap();
        assert!(client.read(&mut [0]).is_err(), "the client was cut off");
    }

    #[test]
    fn read_only_clients_leave_seats_for_administrators() {
        let (seats, (socket, _peer)) = (Seats::default(), connection());
        let all = [(); MAX_READ_ONLY_CONNECTIONS + 1].map(|()| seats.enter(socket.clone()));
        let seated = all.iter().filter(|seat| seat.take(Role::ReadOnly).is_ok()).count();
        assert_eq!(seated, MAX_READ_ONLY_CONNECTIONS);
        seats.enter(socket).take(Role::Admin).unwrap();
    }
}
