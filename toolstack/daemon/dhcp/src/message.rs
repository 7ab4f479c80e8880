//! The DHCP messages of a client (RFC 2131 and 2132). A reply may come from anyone on the network.

use std::net::Ipv4Addr;
use std::time::Duration;

use vm_settings::Address;

pub const DISCOVER: u8 = 1;
pub const OFFER: u8 = 2;
pub const REQUEST: u8 = 3;
pub const ACK: u8 = 5;
pub const NAK: u8 = 6;

const PAD: u8 = 0;
const MASK: u8 = 1;
const ROUTER: u8 = 3;
const HOST_NAME: u8 = 12;
pub const WANTED_ADDRESS: u8 = 50;
const LEASE_TIME: u8 = 51;
const KIND: u8 = 53;
pub const SERVER: u8 = 54;
const WANTED_OPTIONS: u8 = 55;
const END: u8 = 255;

const COOKIE: [u8; 4] = [99, 130, 83, 99];
const OPTIONS: usize = 240;
/// Relay agents may drop shorter ones.
const LEAST_BYTES: usize = 300;
/// A server that grants less would keep the client busy.
const SHORTEST_LEASE: Duration = Duration::from_secs(20);

/// Who asks, and the number of the exchange.
pub struct Sender<'a> {
    pub mac: [u8; 6],
    pub name: &'a str,
    pub exchange: u32,
}

impl Sender<'_> {
    /// `held` is the address of a lease that is to be extended.
    pub fn write(&self, kind: u8, held: Option<Ipv4Addr>, more: &[(u8, Ipv4Addr)]) -> Vec<u8> {
        let mut bytes = vec![0; OPTIONS];
        // A request, over Ethernet.
        bytes[..3].copy_from_slice(&[1, 1, 6]);
        bytes[4..8].copy_from_slice(&self.exchange.to_be_bytes());
        match held {
            Some(ip) => bytes[12..16].copy_from_slice(&ip.octets()),
            // With no address, only a broadcast reaches the socket.
            None => bytes[10] = 0x80,
        }
        bytes[28..34].copy_from_slice(&self.mac);
        bytes[236..].copy_from_slice(&COOKIE);
        let mut add =
            |code, value: &[u8]| bytes.extend([&[code, value.len() as u8], value].concat());
        add(KIND, &[kind]);
        add(WANTED_OPTIONS, &[MASK, ROUTER]);
        add(HOST_NAME, self.name.as_bytes());
        more.iter().for_each(|(code, ip)| add(*code, &ip.octets()));
        bytes.push(END);
        bytes.resize(bytes.len().max(LEAST_BYTES), PAD);
        bytes
    }

    /// `None` unless it is a well-formed answer to this exchange.
    pub fn read(&self, bytes: &[u8]) -> Option<Reply> {
        let (head, options) = bytes.split_at_checked(OPTIONS)?;
        let is_ours = head[4..8] == self.exchange.to_be_bytes() && head[28..34] == self.mac;
        if head[0] != 2 || !is_ours || head[236..] != COOKIE {
            return None;
        }
        let word = |code| Some(u32::from_be_bytes(*option(options, code)?.first_chunk()?));
        let ip = Ipv4Addr::from(*head[16..].first_chunk::<4>()?);
        let is_usable = !(ip.is_loopback() || matches!(ip.octets()[0], 0 | 224..));
        let prefix = word(MASK).map(|mask| mask.leading_ones() as u8).filter(|bits| *bits > 0);
        let lease = prefix.zip(word(LEASE_TIME)).filter(|_| is_usable).map(|(prefix, seconds)| {
            let address = Address { ip, prefix, gateway: word(ROUTER).map(Ipv4Addr::from) };
            (address, Duration::from_secs(seconds.into()).max(SHORTEST_LEASE))
        });
        let kind = *option(options, KIND)?.first()?;
        Some(Reply { kind, server: word(SERVER)?.into(), lease })
    }
}

pub struct Reply {
    pub kind: u8,
    pub server: Ipv4Addr,
    pub lease: Option<(Address, Duration)>,
}

fn option(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        options = match options {
            [PAD, rest @ ..] => rest,
            [code, length, rest @ ..] if *code != END => {
                let (value, rest) = rest.split_at_checked((*length).into())?;
                if *code == wanted {
                    return Some(value);
                }
                rest
            }
            _ => return None,
        };
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A server's answer to `request`: 192.0.2.`last`/24 for 100 s.
    pub fn answer(request: &[u8], kind: u8, last: u8) -> Vec<u8> {
        let mut bytes = request[..OPTIONS].to_vec();
        bytes[0] = 2;
        bytes[16..20].copy_from_slice(&[192, 0, 2, last]);
        bytes.extend([PAD, KIND, 1, kind, SERVER, 4, 192, 0, 2, 1, MASK, 4, 255, 255, 255, 0]);
        bytes.extend([ROUTER, 8, 192, 0, 2, 1, 192, 0, 2, 2, LEASE_TIME, 4, 0, 0, 0, 100, END]);
        bytes
    }

    pub fn kind_of(request: &[u8]) -> u8 {
        option(&request[OPTIONS..], KIND).unwrap()[0]
    }

    #[test]
    fn only_a_whole_answer_to_this_exchange_gives_a_lease() {
        let sender = Sender { mac: [2; 6], name: "host", exchange: 7 };
        let reply = answer(&sender.write(DISCOVER, None, &[]), OFFER, 9);
        let lease = |bytes: &[u8]| sender.read(bytes)?.lease;
        let (ip, gateway) = ([192, 0, 2, 9].into(), Some([192, 0, 2, 1].into()));
        assert_eq!(
            lease(&reply),
            Some((Address { ip, prefix: 24, gateway }, Duration::from_secs(100)))
        );
        for length in 0..reply.len() - 1 {
            assert_eq!(lease(&reply[..length]), None);
        }
        for (at, byte) in (0..reply.len()).flat_map(|at| [(at, 0), (at, 127), (at, 255)]) {
            let damaged = [&reply[..at], &[byte], &reply[at + 1..]].concat();
            let must_fail = [0, 7, 16, 28, 236].contains(&at);
            assert!(lease(&damaged).is_none() || !must_fail, "byte {at} as {byte}");
        }
    }
}
