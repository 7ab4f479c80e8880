//! What the DHCP and DHCPv6 messages that cross the switch mean for it. They are not trusted.
//!
//! `dhcproto` reads them, and decodes only the options that matter here. Its decoders of whole
//! messages can panic at an option of the wrong length, and follow nested options to any depth.

use std::iter;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use dhcproto::v4::borrowed::{self, DhcpOption, DhcpOptionIterator};
use dhcproto::v4::{MessageType, Opcode, OptionCode};
use dhcproto::{Decodable, Decoder, v4, v6};

use crate::frame::{Ethernet, Ip, Mac, UDP, UDP_HEADER, be16, is_multicast};

pub const SERVER: u16 = v4::SERVER_PORT;
pub const CLIENT: u16 = v4::CLIENT_PORT;
pub const CLIENT_6: u16 = v6::CLIENT_PORT;
pub const SERVER_6: u16 = v6::SERVER_PORT;

/// Where a DHCP message's options start.
const OPTIONS: usize = 240;

/// A DHCP message, in either direction.
pub struct Message<'a> {
    pub is_reply: bool,
    /// The address that the client says it has.
    pub held: Ipv4Addr,
    given: Ipv4Addr,
    pub relay: Ipv4Addr,
    /// `None` if the client's hardware address is not as long as a MAC.
    pub client: Option<Mac>,
    options: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn parse(datagram: &'a [u8]) -> Option<Self> {
        let bytes = datagram.get(UDP_HEADER..)?;
        let message = borrowed::Message::new(bytes).ok()?;
        let has_mac = usize::from(message.hlen()) == size_of::<Mac>();
        Some(Self {
            is_reply: message.opcode() == Opcode::BootReply,
            held: message.ciaddr(),
            given: message.yiaddr(),
            relay: message.giaddr(),
            client: has_mac.then(|| message.chaddr().try_into().ok()).flatten(),
            options: bytes.get(OPTIONS..)?,
        })
    }

    /// Whether any server could take it for a decline or a release. So the magic cookie is not
    /// asked for, every message type counts, and padding completes an option that is cut short.
    pub fn ends_a_lease(&self) -> bool {
        let padded = [self.options, &[0; 256]].concat();
        let ends =
            |kind: &u8| matches!((*kind).into(), MessageType::Decline | MessageType::Release);
        DhcpOptionIterator::new(&padded).any(|option| {
            option.code() == OptionCode::MessageType && option.data().iter().any(ends)
        })
    }

    fn option(&self, wanted: OptionCode) -> Option<DhcpOption<'a>> {
        DhcpOptionIterator::new(self.options).find(|option| option.code() == wanted)
    }
}

pub struct Lease {
    pub client: Mac,
    pub address: IpAddr,
    pub time: Duration,
    pub routers: Vec<IpAddr>,
    pub is_broadcast: bool,
}

impl Lease {
    /// The lease that a server grants with this frame. A packet that was routed to another
    /// address of the client grants none, since anyone in the world can send that.
    pub fn parse(frame: &[u8], ip: &Ip) -> Option<Self> {
        let datagram = Some(ip.payload(frame)).filter(|_| ip.protocol == UDP && !ip.fragment)?;
        let to = Ethernet::parse(frame)?.destination;
        match (ip.destination, be16(datagram, 0)?, be16(datagram, 2)?) {
            (IpAddr::V4(destination), SERVER, CLIENT) => Self::version_4(datagram, to, destination),
            (IpAddr::V6(destination), _, CLIENT_6) if destination.is_unicast_link_local() => {
                Self::version_6(datagram, to)
            }
            _ => None,
        }
    }

    fn version_4(datagram: &[u8], to: Mac, destination: Ipv4Addr) -> Option<Self> {
        let message = Message::parse(datagram)?;
        let is_ack =
            message.option(OptionCode::MessageType)?.data() == [u8::from(MessageType::Ack)];
        let client = message.client.filter(|_| is_ack)?;
        let seconds = Decoder::new(message.option(OptionCode::AddressLeaseTime)?.data()).read_u32();
        let routers = message.option(OptionCode::Router);
        let routers = routers.iter().flat_map(|option| option.data().as_chunks::<4>().0);
        let is_broadcast = is_multicast(to) || destination.is_broadcast();
        let is_direct = to == client && destination == message.given;
        (is_broadcast || is_direct).then_some(Self {
            client,
            address: message.given.into(),
            time: Duration::from_secs(seconds.ok()?.into()),
            routers: routers.map(|router| IpAddr::from(*router)).collect(),
            is_broadcast,
        })
    }

    fn version_6(datagram: &[u8], client: Mac) -> Option<Self> {
        // The sizes of what precedes the options in a message, an association and an address.
        const FIXED: [usize; 3] = [4, 12, 24];
        let (header, options) = datagram.get(UDP_HEADER..)?.split_at_checked(FIXED[0])?;
        v6::Message::from_bytes(header)
            .ok()
            .filter(|it| it.msg_type() == v6::MessageType::Reply)?;
        let association = options_6(options, v6::OptionCode::IANA).next()?.get(FIXED[1]..)?;
        let given = options_6(association, v6::OptionCode::IAAddr)
            .filter_map(|option| v6::IAAddr::from_bytes(option.get(..FIXED[2])?).ok())
            .find(|given| given.valid_life > 0)?;
        let (address, time) = (given.addr.into(), Duration::from_secs(given.valid_life.into()));
        Some(Self { client, address, time, routers: Vec::new(), is_broadcast: false })
    }
}

/// The values of the options of one kind, undecoded.
fn options_6(options: &[u8], wanted: v6::OptionCode) -> impl Iterator<Item = &[u8]> {
    let mut decoder = Decoder::new(options);
    let all = iter::from_fn(move || {
        let (code, length) = (decoder.read_u16().ok()?, decoder.read_u16().ok()?);
        Some((v6::OptionCode::from(code), decoder.read_slice(length.into()).ok()?))
    });
    all.filter_map(move |(code, value)| (code == wanted).then_some(value))
}
