//! The DHCP messages of a client, which dhcproto encodes and decodes.
//!
//! A reply may come from anyone on the network, and a panic would restart the Toolstack. dhcproto
//! panics on a long hardware address, and on some malformed options that a client has no use for.
//! So a reply is read through its borrowed view, and only the options that are needed are decoded.

use std::net::Ipv4Addr;
use std::time::Duration;

use dhcproto::Encodable;
pub use dhcproto::v4::MessageType;
use dhcproto::v4::{DhcpOption, Flags, MIN_PACKET_SIZE, Message, Opcode, OptionCode, borrowed};
use vm_settings::Address;

const NEEDED: [OptionCode; 5] = [
    OptionCode::MessageType,
    OptionCode::ServerIdentifier,
    OptionCode::SubnetMask,
    OptionCode::Router,
    OptionCode::AddressLeaseTime,
];
/// A server that grants less would keep the client busy.
const SHORTEST_LEASE: Duration = Duration::from_secs(20);

/// Who asks, and the number of the exchange.
pub struct Sender<'a> {
    pub mac: [u8; 6],
    pub name: &'a str,
    pub exchange: u32,
}

/// What a client asks for.
#[derive(Clone, Copy)]
pub enum Request {
    Discover,
    /// It takes up a server's offer.
    Accept {
        ip: Ipv4Addr,
        server: Ipv4Addr,
    },
    /// It asks to keep an address for longer.
    Extend(Ipv4Addr),
}

pub struct Reply {
    pub kind: MessageType,
    pub server: Ipv4Addr,
    pub lease: Option<(Address, Duration)>,
}

impl Sender<'_> {
    pub fn write(&self, request: Request) -> Vec<u8> {
        let none = Ipv4Addr::UNSPECIFIED;
        let mut message = Message::new_with_id(self.exchange, none, none, none, none, &self.mac);
        match request {
            Request::Extend(ip) => message.set_ciaddr(ip),
            // With no address, only a broadcast reaches the socket.
            _ => message.set_flags(Flags::default().set_broadcast()),
        };
        let is_discover = matches!(request, Request::Discover);
        let kind = if is_discover { MessageType::Discover } else { MessageType::Request };
        let options = message.opts_mut();
        options.insert(DhcpOption::MessageType(kind));
        options.insert(DhcpOption::ParameterRequestList(vec![
            OptionCode::SubnetMask,
            OptionCode::Router,
        ]));
        options.insert(DhcpOption::Hostname(self.name.into()));
        if let Request::Accept { ip, server } = request {
            options.insert(DhcpOption::RequestedIpAddress(ip));
            options.insert(DhcpOption::ServerIdentifier(server));
        }
        // These options always encode. Relay agents may drop a message that is not padded.
        let mut bytes = message.to_vec().unwrap_or_default();
        bytes.resize(bytes.len().max(MIN_PACKET_SIZE), 0);
        bytes
    }

    /// Returns `None` unless it is a well-formed answer to this exchange.
    pub fn read(&self, bytes: &[u8]) -> Option<Reply> {
        let message = borrowed::Message::new(bytes).ok()?;
        let is_ours = usize::from(message.hlen()) == self.mac.len() && message.chaddr() == self.mac;
        if message.opcode() != Opcode::BootReply || message.xid() != self.exchange || !is_ours {
            return None;
        }
        let (mut kind, mut server, mut prefix, mut gateway, mut seconds) =
            (None, None, None, None, None);
        for option in message.opts().filter(|option| NEEDED.contains(&option.code())) {
            match option.into_option() {
                Ok(DhcpOption::MessageType(found)) => kind = Some(found),
                Ok(DhcpOption::ServerIdentifier(ip)) => server = Some(ip),
                Ok(DhcpOption::SubnetMask(mask)) => {
                    prefix = Some(mask.to_bits().leading_ones() as u8)
                }
                Ok(DhcpOption::Router(routers)) => gateway = routers.first().copied(),
                Ok(DhcpOption::AddressLeaseTime(time)) => seconds = Some(time),
                _ => {}
            }
        }
        let ip = message.yiaddr();
        let is_usable = !(ip.is_loopback() || matches!(ip.octets()[0], 0 | 224..));
        let lease =
            prefix.filter(|bits| *bits > 0 && is_usable).zip(seconds).map(|(prefix, seconds)| {
                (
                    Address { ip, prefix, gateway },
                    Duration::from_secs(seconds.into()).max(SHORTEST_LEASE),
                )
            });
        Some(Reply { kind: kind?, server: server?, lease })
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A server's answer to `request`, which offers 192.0.2.`last`/24 for 100 s.
    pub fn answer(request: &[u8], kind: MessageType, last: u8) -> Vec<u8> {
        let mut bytes = request[..240].to_vec();
        bytes[0] = 2;
        bytes[16..20].copy_from_slice(&[192, 0, 2, last]);
        // These are padding, the kind, the server, the mask, two routers and the lease's time.
        bytes.extend([0, 53, 1, kind.into(), 54, 4, 192, 0, 2, 1, 1, 4, 255, 255, 255, 0]);
        bytes.extend([3, 8, 192, 0, 2, 1, 192, 0, 2, 2, 51, 4, 0, 0, 0, 100, 255]);
        bytes
    }

    pub fn kind_of(request: &[u8]) -> MessageType {
        let message: Message = dhcproto::Decodable::from_bytes(request).unwrap();
        message.opts().msg_type().unwrap()
    }

    #[test]
    fn a_malformed_option_that_is_not_needed_does_no_harm() {
        let sender = Sender { mac: [2; 6], name: "host", exchange: 7 };
        let reply = answer(&sender.write(Request::Discover), MessageType::Offer, 9);
        for (code, length) in (4..=254).flat_map(|code| (0..6).map(move |length| (code, length))) {
            let option = [vec![code, length], vec![255; length.into()]].concat();
            let bytes = [&reply[..240], &option, &reply[240..]].concat();
            assert!(sender.read(&bytes).is_some_and(|reply| reply.lease.is_some()), "{option:?}");
        }
    }

    #[test]
    fn only_a_whole_answer_to_this_exchange_gives_a_lease() {
        let sender = Sender { mac: [2; 6], name: "host", exchange: 7 };
        let reply = answer(&sender.write(Request::Discover), MessageType::Offer, 9);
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
            let must_fail = [0, 2, 7, 16, 28, 236].contains(&at);
            assert!(lease(&damaged).is_none() || !must_fail, "byte {at} as {byte}");
        }
    }
}
