//! Reads the DHCP and DHCPv6 messages that cross the switch. They are not trusted.

use std::iter;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::frame::{Ethernet, Ip, Mac, UDP, UDP_HEADER, be16, field, is_multicast};

pub const SERVER: u16 = 67;
pub const CLIENT: u16 = 68;
pub const CLIENT_6: u16 = 546;
pub const SERVER_6: u16 = 547;

const ROUTERS: u8 = 3;
const LEASE_TIME: u8 = 51;
const KIND: u8 = 53;

/// A DHCP message, in either direction.
pub struct Message<'a> {
    pub is_reply: bool,
    /// The address that the client says it has.
    pub held: Ipv4Addr,
    given: Ipv4Addr,
    pub relay: Ipv4Addr,
    pub client: Mac,
    options: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn parse(datagram: &'a [u8]) -> Option<Self> {
        let message = datagram.get(UDP_HEADER..)?;
        let address = |offset| field::<4>(message, offset).map(Ipv4Addr::from);
        Some(Self {
            is_reply: *message.first()? == 2,
            held: address(12)?,
            given: address(16)?,
            relay: address(24)?,
            client: field(message, 28)?,
            options: message.get(240..).unwrap_or_default(),
        })
    }

    pub fn ends_a_lease(&self) -> bool {
        const DECLINE: u8 = 4;
        const RELEASE: u8 = 7;
        matches!(self.option(KIND), Some([DECLINE | RELEASE]))
    }

    fn option(&self, wanted: u8) -> Option<&'a [u8]> {
        const PAD: u8 = 0;
        const END: u8 = 255;
        let mut options = self.options;
        loop {
            options = match options {
                [PAD, rest @ ..] => rest,
                [END, ..] | [] | [_] => return None,
                [code, length, rest @ ..] if *code == wanted => {
                    return rest.get(..(*length).into());
                }
                [_, length, rest @ ..] => rest.get((*length).into()..)?,
            };
        }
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
        const ACK: u8 = 5;
        let message = Message::parse(datagram).filter(|it| it.option(KIND) == Some(&[ACK]))?;
        let is_broadcast = is_multicast(to) || destination.is_broadcast();
        let is_direct = to == message.client && destination == message.given;
        let routers = message.option(ROUTERS).unwrap_or_default().as_chunks::<4>().0;
        (is_broadcast || is_direct).then_some(Self {
            client: message.client,
            address: message.given.into(),
            time: seconds(message.option(LEASE_TIME)?, 0)?,
            routers: routers.iter().map(|router| IpAddr::from(*router)).collect(),
            is_broadcast,
        })
    }

    fn version_6(datagram: &[u8], client: Mac) -> Option<Self> {
        const REPLY: u8 = 7;
        const ASSOCIATION: u16 = 3;
        const ADDRESS: u16 = 5;
        let [REPLY, _, _, _, options @ ..] = datagram.get(UDP_HEADER..)? else { return None };
        let association = options_6(options, ASSOCIATION).next()?.get(12..)?;
        options_6(association, ADDRESS).find_map(|option| {
            let time = seconds(option, 20).filter(|time| !time.is_zero())?;
            let address = field::<16>(option, 0)?.into();
            Some(Self { client, address, time, routers: Vec::new(), is_broadcast: false })
        })
    }
}

fn options_6(mut options: &[u8], wanted: u16) -> impl Iterator<Item = &[u8]> {
    let all = iter::from_fn(move || {
        let (code, length) = (be16(options, 0)?, be16(options, 2)?);
        let value;
        (value, options) = options[4..].split_at_checked(length.into())?;
        Some((code, value))
    });
    all.filter_map(move |(code, value)| (code == wanted).then_some(value))
}

fn seconds(bytes: &[u8], offset: usize) -> Option<Duration> {
    field(bytes, offset).map(|bytes| Duration::from_secs(u32::from_be_bytes(bytes).into()))
}
