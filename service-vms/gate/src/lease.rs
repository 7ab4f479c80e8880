//! The network's mask, router and resolvers. The guest must not choose them, so they come from the
//! Toolstack or from DHCP. The Gate asks in its guest's name, and takes no lease.

use alloc::vec;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;

use smoltcp::wire::{
    DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpMessageType, DhcpPacket, DhcpRepr, EthernetAddress,
};

use crate::link::{Link, Wire};

const RETRY: Duration = Duration::from_millis(500);
/// That many only ask for the settings. Some servers tell them only in the offer of a lease.
const INFORMS: u32 = 2;
/// After that many it goes on with what it has, and takes every address to be on its link.
const ATTEMPTS: u32 = 12;
const LIFETIME: Duration = Duration::from_secs(3600);
const LIFETIME_OF_SILENCE: Duration = Duration::from_secs(30);
/// The options for the mask, the router and the resolvers.
const WANTED: [u8; 3] = [1, 3, 6];
/// Some servers ignore a shorter message.
const MESSAGE_BYTES: usize = 300;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub prefix: Option<u8>,
    pub gateway: Option<Ipv4Addr>,
    pub dns: Vec<Ipv4Addr>,
    pub mtu: u16,
}

pub struct Lease {
    given: Settings,
    /// There is none until a server has answered, or has had its time.
    offered: Option<Settings>,
    id: u32,
    attempts: u32,
    due: Duration,
}

impl Lease {
    pub fn new(given: Settings, id: u32) -> Self {
        Self { given, offered: None, id, attempts: 0, due: Duration::ZERO }
    }

    /// Asks DHCP if that is due. `None` while it is too early to go on.
    pub fn refresh(
        &mut self,
        link: &mut Link<impl Wire>,
        own: Ipv4Addr,
        now: Duration,
    ) -> Option<()> {
        if self.given.prefix.is_some() && !self.given.dns.is_empty() {
            return Some(());
        } else if now >= self.due && self.attempts == ATTEMPTS {
            self.offered.get_or_insert_default();
            (self.attempts, self.due) = (0, now + LIFETIME_OF_SILENCE);
        } else if now >= self.due {
            (self.attempts, self.due) = (self.attempts + 1, now + RETRY);
            self.ask(link, own);
        }
        self.offered.as_ref().map(drop)
    }

    fn ask(&self, link: &mut Link<impl Wire>, own: Ipv4Addr) {
        let nobody = Ipv4Addr::UNSPECIFIED;
        let (message_type, client_ip) = match self.attempts {
            ..=INFORMS => (DhcpMessageType::Inform, own),
            _ => (DhcpMessageType::Discover, nobody),
        };
        let request = DhcpRepr {
            message_type,
            transaction_id: self.id,
            secs: 0,
            client_hardware_address: link.guest,
            client_ip,
            your_ip: nobody,
            server_ip: nobody,
            router: None,
            subnet_mask: None,
            relay_agent_ip: nobody,
            broadcast: client_ip == nobody,
            requested_ip: None,
            client_identifier: None,
            server_identifier: None,
            parameter_request_list: Some(&WANTED),
            dns_servers: None,
            max_size: None,
            lease_duration: None,
            renew_duration: None,
            rebind_duration: None,
            additional_options: &[],
        };
        let mut message = vec![0; MESSAGE_BYTES];
        if request.emit(&mut DhcpPacket::new_unchecked(&mut message)).is_ok() {
            let from = SocketAddrV4::new(client_ip, DHCP_CLIENT_PORT);
            let to = SocketAddrV4::new(Ipv4Addr::BROADCAST, DHCP_SERVER_PORT);
            link.send_udp([link.guest, EthernetAddress::BROADCAST], from, to, &message);
        }
    }

    pub fn take_offer(&mut self, message: &[u8], now: Duration) {
        let Ok(packet) = DhcpPacket::new_checked(message) else { return };
        let is_answer = |it: &DhcpRepr| {
            matches!(it.message_type, DhcpMessageType::Offer | DhcpMessageType::Ack)
                && it.transaction_id == self.id
        };
        let Some(offer) =
            DhcpRepr::parse(&packet).ok().filter(is_answer).filter(|_| self.attempts > 0)
        else {
            return;
        };
        self.offered = Some(Settings {
            prefix: offer.subnet_mask.map(|mask| mask.to_bits().leading_ones() as u8),
            gateway: offer.router,
            dns: offer.dns_servers.into_iter().flatten().collect(),
            ..Settings::default()
        });
        (self.attempts, self.due) = (0, now + LIFETIME);
    }

    pub fn resolvers(&self) -> &[Ipv4Addr] {
        &self.offered.as_ref().filter(|_| self.given.dns.is_empty()).unwrap_or(&self.given).dns
    }

    pub fn next_hop(&self, own: Ipv4Addr, to: Ipv4Addr) -> Ipv4Addr {
        let Settings { prefix, gateway, .. } =
            self.offered.as_ref().filter(|_| self.given.prefix.is_none()).unwrap_or(&self.given);
        let is_near = (own.to_bits() ^ to.to_bits()).leading_zeros() >= prefix.unwrap_or(32).into();
        gateway.filter(|_| !is_near).unwrap_or(to)
    }
}
