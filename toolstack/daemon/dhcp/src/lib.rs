//! A DHCP client. It extends a lease by broadcast from half its time on, as RFC 2131 allows a
//! client that is rebinding. A false server can make the API unreachable, and no more: TLS does not
//! rest on addresses.

pub mod message;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use dhcproto::v4::{CLIENT_PORT, SERVER_PORT};
use ring::rand::{SystemRandom, generate};
use socket2::{Domain, Socket, Type};
use vm_settings::Address;

use message::MessageType::{Ack, Nak, Offer};
use message::{Reply, Request, Sender};

const FIRST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(32);

/// The network and the clock.
pub trait Wire {
    fn now(&self) -> Instant;
    fn send(&mut self, message: &[u8]);
    /// `None` at the deadline.
    fn receive(&mut self, deadline: Instant) -> io::Result<Option<Vec<u8>>>;
}

pub struct Broadcast(UdpSocket);

impl Broadcast {
    pub fn open(interface: &str) -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        socket.bind_device(Some(interface.as_bytes()))?;
        socket.set_broadcast(true)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, CLIENT_PORT)).into())?;
        Ok(Self(socket.into()))
    }
}

impl Wire for Broadcast {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn send(&mut self, message: &[u8]) {
        // One that cannot be sent is like one that is lost.
        let _ = self.0.send_to(message, (Ipv4Addr::BROADCAST, SERVER_PORT));
    }

    fn receive(&mut self, deadline: Instant) -> io::Result<Option<Vec<u8>>> {
        let mut buffer = vec![0; 1500];
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            self.0.set_read_timeout(Some(left + Duration::from_millis(1)))?;
            if let Ok(length) = self.0.recv(&mut buffer) {
                buffer.truncate(length);
                return Ok(Some(buffer));
            }
        }
        Ok(None)
    }
}

#[derive(Clone, Copy)]
struct Lease {
    address: Address,
    renew: Instant,
    end: Instant,
}

pub struct Client<'a> {
    sender: Sender<'a>,
    lease: Option<Lease>,
}

impl<'a> Client<'a> {
    pub fn new(mac: [u8; 6], name: &'a str) -> Self {
        Self { sender: Sender { mac, name, exchange: 0 }, lease: None }
    }

    /// Runs until the address changes, and returns the new one, if there is one.
    pub fn next_change(&mut self, wire: &mut impl Wire) -> io::Result<Option<Address>> {
        let (before, mut wait) = (self.lease.map(|lease| lease.address), FIRST_WAIT);
        while self.lease.map(|lease| lease.address) == before {
            if let Some(lease) = self.lease {
                while wire.receive(lease.renew)?.is_some() {}
            }
            let random = generate(&SystemRandom::new()).map_err(|_| io::ErrorKind::Other)?;
            self.sender.exchange = u32::from_ne_bytes(random.expose());
            let asked = wire.now();
            let deadline = self.lease.map_or(asked + wait, |lease| lease.end.min(asked + wait));
            wait = (wait * 2).min(LONGEST_WAIT);
            match self.ask(wire, deadline)? {
                Some(Reply { kind: Ack, lease: Some((address, time)), .. }) => {
                    self.lease =
                        Some(Lease { address, renew: asked + time / 2, end: asked + time });
                    wait = FIRST_WAIT;
                }
                Some(_) if self.lease.is_some() => self.lease = None,
                // A server that refuses its own offer is not asked again at once.
                Some(_) => while wire.receive(deadline)?.is_some() {},
                None => self.lease = self.lease.filter(|lease| wire.now() < lease.end),
            }
        }
        Ok(self.lease.map(|lease| lease.address))
    }

    /// Returns the server's verdict.
    fn ask(&self, wire: &mut impl Wire, deadline: Instant) -> io::Result<Option<Reply>> {
        let mut exchange = |request: Vec<u8>, wanted: fn(&Reply) -> bool| {
            wire.send(&request);
            while let Some(bytes) = wire.receive(deadline)? {
                if let Some(reply) = self.sender.read(&bytes).filter(wanted) {
                    return Ok(Some(reply));
                }
            }
            io::Result::Ok(None)
        };
        let request = match self.lease {
            Some(lease) => Request::Extend(lease.address.ip),
            None => {
                let is_offer = |reply: &Reply| reply.kind == Offer && reply.lease.is_some();
                let offer = exchange(self.sender.write(Request::Discover), is_offer)?;
                let Some(Reply { server, lease: Some((address, _)), .. }) = offer else {
                    return Ok(None);
                };
                Request::Accept { ip: address.ip, server }
            }
        };
        let is_verdict =
            |reply: &Reply| reply.kind == Nak || reply.kind == Ack && reply.lease.is_some();
        exchange(self.sender.write(request), is_verdict)
    }
}

#[cfg(test)]
mod tests {
    use super::message::MessageType::{self, Discover, Request};
    use super::message::tests::{answer, kind_of};
    use super::*;

    /// Gives each request the next of its answers, and none once they are used up.
    struct Server {
        now: Instant,
        answers: std::vec::IntoIter<Option<(MessageType, u8)>>,
        waiting: Option<Vec<u8>>,
        heard: Vec<MessageType>,
    }

    impl Wire for Server {
        fn now(&self) -> Instant {
            self.now
        }

        fn send(&mut self, request: &[u8]) {
            self.heard.push(kind_of(request));
            self.waiting =
                self.answers.next().flatten().map(|(kind, last)| answer(request, kind, last));
        }

        fn receive(&mut self, deadline: Instant) -> io::Result<Option<Vec<u8>>> {
            if self.waiting.is_none() {
                self.now = self.now.max(deadline);
            }
            Ok(self.waiting.take())
        }
    }

    #[test]
    fn a_lease_is_asked_for_until_it_comes_extended_refused_and_left_to_end() {
        let [first, second] = [9, 10].map(|last| [Some((Offer, last)), Some((Ack, last))]);
        let answers =
            [&[None][..], &first, &[None, Some((Ack, 9)), Some((Nak, 0))], &second].concat();
        let start = Instant::now();
        let mut server =
            Server { now: start, answers: answers.into_iter(), waiting: None, heard: vec![] };
        let mut client = Client::new([2; 6], "host");
        let changes = [(); 4].map(|()| {
            let address = client.next_change(&mut server).unwrap();
            (address.map(|address| address.ip.octets()[3]), (server.now - start).as_secs())
        });
        assert_eq!(changes, [(Some(9), 2), (None, 104), (Some(10), 104), (None, 204)]);
        assert_eq!(
            server.heard[..7],
            [Discover, Discover, Request, Request, Request, Request, Discover]
        );
    }
}
