//! Decides whether a guest may send a frame. It trusts the addresses that the guest's Toolstack
//! gave the vif, and nothing in the frame.

use std::net::{IpAddr, Ipv6Addr};

use crate::frame::{self, ETHERNET_HEADER, Ethernet, Ip, Mac, be16, field};

/// Who a vif is on its bridge.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub mac: Mac,
    /// Its `ip=`. With none it may use any.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("it is malformed")]
    Malformed,
    #[error("its source is not the vif's mac=")]
    Mac,
    #[error("it uses or claims an address that is not in the vif's ip=")]
    Address,
    #[error("it has a VLAN tag, which only a bridge can add")]
    Tagged,
    #[error("a vif with ip= sends only IP and ARP")]
    Protocol,
}

impl Identity {
    pub fn may_send(&self, frame: &[u8]) -> Result<(), Violation> {
        let ethernet = Ethernet::parse(frame).ok_or(Violation::Malformed)?;
        match ethernet.kind {
            _ if ethernet.source != self.mac => Err(Violation::Mac),
            frame::VLAN | frame::SERVICE_VLAN => Err(Violation::Tagged),
            frame::ARP => self.check_arp(&frame[ETHERNET_HEADER..]),
            _ if self.addresses.is_empty() => Ok(()),
            frame::IPV4 | frame::IPV6 => {
                let ip = Ip::parse(frame).ok_or(Violation::Malformed)?;
                self.is_honest(&ip, &frame[ip.transport..]).then_some(()).ok_or(Violation::Address)
            }
            _ => Err(Violation::Protocol),
        }
    }

    fn check_arp(&self, arp: &[u8]) -> Result<(), Violation> {
        const ADDRESS_SIZES: [u8; 2] = [6, 4];
        let (Some(ADDRESS_SIZES), Some(mac), Some(address)) =
            (field(arp, 4), field(arp, 8), field::<4>(arp, 14).map(IpAddr::from))
        else {
            return Err(Violation::Malformed);
        };
        if self.mac != mac {
            Err(Violation::Mac)
        } else if self.addresses.is_empty() || address.is_unspecified() || self.has(address) {
            Ok(())
        } else {
            Err(Violation::Address)
        }
    }

    fn is_honest(&self, ip: &Ip, payload: &[u8]) -> bool {
        const DHCP_CLIENT: u16 = 68;
        const NEIGHBOUR_SOLICITATION: u8 = 135;
        const ROUTER_SOLICITATION: u8 = 133;
        const LISTENER_REPORTS: [u8; 2] = [131, 143];
        const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

        let icmp = payload.first().filter(|_| ip.source.is_ipv6() && ip.protocol == frame::ICMPV6);
        match icmp {
            Some(&NEIGHBOUR_ADVERTISEMENT) => {
                self.has(ip.source) && field::<16>(payload, 8).is_some_and(|it| self.has(it.into()))
            }
            _ if !ip.source.is_unspecified() => self.has(ip.source),
            // What a host sends before it has an address.
            Some(&(NEIGHBOUR_SOLICITATION | ROUTER_SOLICITATION)) => true,
            Some(kind) => LISTENER_REPORTS.contains(kind),
            None => {
                ip.protocol == frame::UDP && !ip.fragment && be16(payload, 0) == Some(DHCP_CLIENT)
            }
        }
    }

    fn has(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address) || address == self.link_local()
    }

    /// The address that IPv6 derives from the MAC, and cannot work without.
    fn link_local(&self) -> Ipv6Addr {
        let [a, b, c, d, e, f] = self.mac;
        [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::samples::{ethernet, ip, mac, tcp};

    fn vif(addresses: &[&str]) -> Identity {
        Identity { mac: mac(1), addresses: addresses.iter().map(|a| a.parse().unwrap()).collect() }
    }

    fn arp(sender: Mac, address: [u8; 4]) -> Vec<u8> {
        let body = [&[0, 1, 8, 0, 6, 4, 0, 2][..], &sender, &address, &[0; 10]].concat();
        ethernet(mac(1), [0xff; 6], frame::ARP, &body)
    }

    #[test]
    fn no_vif_uses_another_mac_or_a_vlan() {
        let any = vif(&[]);
        assert_eq!(any.may_send(&tcp("10.9.9.9", b"")), Ok(()));
        assert_eq!(any.may_send(&ethernet(mac(1), mac(2), 0x88cc, b"")), Ok(()));
        assert_eq!(any.may_send(&ethernet(mac(3), mac(2), 0x88cc, b"")), Err(Violation::Mac));
        assert_eq!(any.may_send(&arp(mac(3), [10, 0, 0, 1])), Err(Violation::Mac));
        assert_eq!(any.may_send(&ethernet(mac(1), mac(2), 0x8100, b"")), Err(Violation::Tagged));
        assert_eq!(any.may_send(&[0; 13]), Err(Violation::Malformed));
    }

    #[test]
    fn ip_limits_sources_and_claims() {
        let vif = vif(&["10.0.0.1", "2001:db8::1"]);
        let advertisement = |target: &str| {
            let target = target.parse::<Ipv6Addr>().unwrap().octets();
            ip("2001:db8::1", frame::ICMPV6, &[&[136, 0, 0, 0, 0, 0, 0, 0][..], &target].concat())
        };
        for honest in [
            tcp("10.0.0.1", b""),
            tcp("2001:db8::1", b""),
            tcp("fe80::216:3eff:fe00:1", b""),
            arp(mac(1), [10, 0, 0, 1]),
            arp(mac(1), [0; 4]),
            advertisement("2001:db8::1"),
            ip("0.0.0.0", frame::UDP, &[0, 68, 0, 67]),
            ip("::", frame::ICMPV6, &[135]),
        ] {
            assert_eq!(vif.may_send(&honest), Ok(()), "{honest:x?}");
        }
        for spoofed in [
            tcp("10.0.0.2", b""),
            tcp("0.0.0.0", b""),
            tcp("2001:db8::2", b""),
            tcp("fe80::216:3eff:fe00:2", b""),
            arp(mac(1), [10, 0, 0, 2]),
            advertisement("2001:db8::2"),
        ] {
            assert_eq!(vif.may_send(&spoofed), Err(Violation::Address), "{spoofed:x?}");
        }
        assert_eq!(vif.may_send(&ethernet(mac(1), mac(2), 0x88cc, b"")), Err(Violation::Protocol));
    }
}
