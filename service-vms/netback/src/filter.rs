//! Decides what the vif's own settings let a guest send, and says which addresses the frame uses.
//! It trusts the settings that the guest's Toolstack gave the vif, and nothing in the frame.

use std::net::IpAddr;

use vm_settings::Permit;

use crate::dhcp;
use crate::frame::{self, Ethernet, Ip, Mac, UDP_HEADER, be16};
use crate::neighbour::{self, Arp};
use crate::violation::Violation;

/// Who a vif is on its bridge.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub mac: Mac,
    /// Its `ip=`. With none it may take any that is free.
    pub addresses: Vec<IpAddr>,
    pub permits: Vec<Permit>,
}

/// What a frame does with an IP address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Source(IpAddr),
    /// It tells neighbours to send that address's packets here.
    Claim(IpAddr),
    /// It answers an ARP probe from that MAC.
    Answer(IpAddr, Mac),
    /// It asks whether the address is free.
    Probe(IpAddr),
    /// It gives the vif's IPv4 lease back.
    Release,
}

pub type Uses = [Option<Use>; 2];

impl Identity {
    pub fn may_send(&self, frame: &[u8]) -> Result<Uses, Violation> {
        let ethernet = Ethernet::parse(frame).ok_or(Violation::Malformed)?;
        if ethernet.source != self.mac {
            return Err(Violation::Mac(ethernet.source));
        }
        if frame::VLAN_TAGS.contains(&ethernet.kind) {
            return Err(Violation::Tagged);
        }
        let is_control = is_for_the_switch_port(&ethernet);
        if is_control && !self.permits(Permit::Switch) {
            return Err(Violation::Control(ethernet.destination));
        }
        match ethernet.kind {
            frame::ARP => {
                self.check_arp(frame, ethernet.destination).map(|used| [Some(used), None])
            }
            frame::IPV4 | frame::IPV6 => self.check_ip(frame),
            _ if self.addresses.is_empty() || is_control => Ok([None; 2]),
            _ => Err(Violation::Protocol),
        }
    }

    pub fn permits(&self, permit: Permit) -> bool {
        self.permits.contains(&permit)
    }

    /// Passes an address that the vif may have if nobody else has it.
    pub fn may_have(&self, address: IpAddr) -> Result<IpAddr, Violation> {
        let (family, is_link_local, is_special) = match address {
            IpAddr::V4(address) => (Permit::Ipv4, false, address.is_broadcast()),
            IpAddr::V6(address) => {
                let is_link_local = address.segments()[..4] == [0xfe80, 0, 0, 0];
                (Permit::Ipv6, is_link_local, address.to_ipv4_mapped().is_some())
            }
        };
        if is_special || address.is_multicast() || address.is_loopback() || address.is_unspecified()
        {
            Err(Violation::Unusable(address))
        } else if self.addresses.is_empty()
            || self.addresses.contains(&address)
            || self.permits(family)
            // IPv6 cannot work without the link-local address of the MAC.
            || is_link_local && neighbour::derived_from(address) == Some(self.mac)
        {
            Ok(address)
        } else {
            Err(Violation::Unlisted(address, family))
        }
    }

    fn check_arp(&self, frame: &[u8], to: Mac) -> Result<Use, Violation> {
        let arp = Arp::parse(frame).ok_or(Violation::Malformed)?;
        if arp.mac != self.mac {
            return Err(Violation::Mac(arp.mac));
        }
        if arp.sender.is_unspecified() {
            return Ok(Use::Probe(arp.target.into()));
        }
        let address = self.may_have(arp.sender.into())?;
        Ok(if arp.answers_a_probe() { Use::Answer(address, to) } else { Use::Claim(address) })
    }

    fn check_ip(&self, frame: &[u8]) -> Result<Uses, Violation> {
        let ip = Ip::parse(frame).ok_or(Violation::Malformed)?;
        // A first fragment must show what it is. Later ones are useless without it.
        let payload = if ip.continued { &[][..] } else { ip.payload(frame) };
        if ip.fragment && !ip.continued && payload.len() < UDP_HEADER {
            return Err(Violation::Malformed);
        }
        if let Some(job @ [needed, ..]) = job_of(&ip, payload)
            && !job.iter().any(|permit| self.permits(*permit))
        {
            return Err(Violation::Job(*needed, ip.source));
        }
        let other = match (ip.source, ip.protocol) {
            (IpAddr::V4(_), frame::UDP) if be16(payload, 2) == Some(dhcp::SERVER) => {
                self.check_dhcp(&ip, payload)?
            }
            (IpAddr::V6(_), frame::ICMPV6) => self.check_discovery(&ip, payload)?,
            _ => None,
        };
        let is_solicitation = ip.source.is_ipv6()
            && ip.protocol == frame::ICMPV6
            && matches!(
                payload,
                [neighbour::ROUTER_SOLICITATION..=neighbour::NEIGHBOUR_SOLICITATION, ..]
            );
        let source = if ip.source.is_unspecified() && needs_no_address(&ip, payload) {
            None
        } else if is_solicitation {
            Some(Use::Claim(self.may_have(ip.source)?))
        } else if self.permits(Permit::Router) {
            None
        } else {
            Some(Use::Source(self.may_have(ip.source)?))
        };
        Ok([source, other])
    }

    /// A client asks for itself alone, so that it cannot end others' leases or drain the pool.
    fn check_dhcp(&self, ip: &Ip, datagram: &[u8]) -> Result<Option<Use>, Violation> {
        let message = dhcp::Message::parse(datagram).ok_or(Violation::Malformed)?;
        let ends_a_lease = message.ends_a_lease();
        let is_for_others = message.is_reply
            || !message.relay.is_unspecified()
            || ends_a_lease && !message.held.is_unspecified() && ip.source != message.held;
        if message.client == Some(self.mac) && !is_for_others {
            Ok(ends_a_lease.then_some(Use::Release))
        } else if self.permits(Permit::DhcpServer) || self.permits(Permit::Router) {
            Ok(None)
        } else if is_for_others {
            Err(Violation::Job(Permit::DhcpServer, ip.source))
        } else {
            Err(message.client.map_or(Violation::Malformed, Violation::Mac))
        }
    }

    fn check_discovery(&self, ip: &Ip, message: &[u8]) -> Result<Option<Use>, Violation> {
        let (kind, options) = match message.first() {
            Some(&kind @ neighbour::ROUTER_SOLICITATION) => (kind, message.get(8..)),
            Some(&kind @ neighbour::ROUTER_ADVERTISEMENT) => (kind, message.get(16..)),
            Some(
                &kind @ (neighbour::NEIGHBOUR_SOLICITATION | neighbour::NEIGHBOUR_ADVERTISEMENT),
            ) => (kind, message.get(24..)),
            _ => return Ok(None),
        };
        // RFC 6980 forbids fragments here, since they would hide the options.
        let options = options.filter(|_| !ip.fragment);
        match options.and_then(|options| neighbour::names_only(options, self.mac)) {
            None => return Err(Violation::Malformed),
            Some(false) => return Err(Violation::Diversion(ip.source)),
            Some(true) => {}
        }
        Ok(match (kind, neighbour::target(message)) {
            (neighbour::NEIGHBOUR_ADVERTISEMENT, Some(target)) => {
                Some(Use::Claim(self.may_have(target)?))
            }
            (neighbour::NEIGHBOUR_SOLICITATION, Some(target)) if ip.source.is_unspecified() => {
                Some(Use::Probe(target))
            }
            _ => None,
        })
    }
}

/// Whether the switch beyond the NIC would take the frame for the host's own word, or another
/// machine would find IP in it that this filter does not see.
fn is_for_the_switch_port(ethernet: &Ethernet) -> bool {
    // IEEE 802.1 reserves the first block for bridges. The second is Cisco's.
    let is_reserved = matches!(ethernet.destination, [1, 0x80, 0xc2, 0, 0, _] | [1, 0, 0x0c, ..]);
    is_reserved
        || matches!(
            ethernet.kind,
            // A length, and so LLC: STP, CDP, IS-IS, and IP behind SNAP. Then LLC's own type.
            ..0x0600 | 0x8870
            // Pause frames, LACP, EAPOL, LLDP, MVRP, MMRP, CFM and ECP.
            | 0x8808 | 0x8809 | 0x888e | 0x88cc | 0x88f5 | 0x88f6 | 0x8902 | 0x8940
            // TRILL, MPLS, provider backbones and port extenders, which wrap other frames.
            | 0x22f3 | 0x22f4 | 0x8847 | 0x8848 | 0x88e7 | 0x8926 | 0x893f
        )
}

/// The permits of which a packet needs one, if only a server or a router sends its like.
fn job_of(ip: &Ip, payload: &[u8]) -> Option<&'static [Permit]> {
    const ICMP: u8 = 1;
    const IGMP: u8 = 2;
    const EIGRP: u8 = 88;
    const OSPF: u8 = 89;
    const PIM: u8 = 103;
    const VRRP: u8 = 112;
    const ICMP_REDIRECT: u8 = 5;
    const ICMP_ADVERTISEMENT: u8 = 9;
    const IGMP_QUERY: u8 = 0x11;
    const MLD_QUERY: u8 = 130;
    const RIP: [u16; 2] = [520, 521];
    const HSRP_AND_GLBP: [u16; 3] = [1985, 2029, 3222];
    const RELAY_6: [u8; 2] = [12, 13];
    const ROUTER: Option<&[Permit]> = Some(&[Permit::Router]);

    match (ip.protocol, payload) {
        (VRRP, _) => Some(&[Permit::Failover, Permit::Router]),
        (EIGRP | OSPF | PIM, _)
        | (ICMP, [ICMP_REDIRECT | ICMP_ADVERTISEMENT, ..])
        | (IGMP, [IGMP_QUERY, ..])
        | (
            frame::ICMPV6,
            [MLD_QUERY | neighbour::ROUTER_ADVERTISEMENT | neighbour::REDIRECT, ..],
        ) => ROUTER,
        (frame::UDP, _) => {
            let port = be16(payload, 2)?;
            let is_relayed = || payload.get(UDP_HEADER).is_none_or(|kind| RELAY_6.contains(kind));
            let serves = match ip.source {
                IpAddr::V4(_) => port == dhcp::CLIENT,
                IpAddr::V6(_) => port == dhcp::CLIENT_6 || port == dhcp::SERVER_6 && is_relayed(),
            };
            let routes = RIP.contains(&port)
                || HSRP_AND_GLBP.contains(&port) && ip.destination.is_multicast();
            if serves { Some(&[Permit::DhcpServer]) } else { ROUTER.filter(|_| routes) }
        }
        _ => None,
    }
}

/// What a host sends before it has an address.
fn needs_no_address(ip: &Ip, payload: &[u8]) -> bool {
    const IGMP: u8 = 2;
    const LISTENER_REPORTS: [u8; 3] = [131, 132, 143];
    match (ip.protocol, payload) {
        (IGMP, _) => true,
        (frame::UDP, _) => !ip.fragment && be16(payload, 0) == Some(dhcp::CLIENT),
        (
            frame::ICMPV6,
            [neighbour::NEIGHBOUR_SOLICITATION | neighbour::ROUTER_SOLICITATION, ..],
        ) => true,
        (frame::ICMPV6, [kind, ..]) => LISTENER_REPORTS.contains(kind),
        _ => false,
    }
}

#[cfg(test)]
mod tests;
