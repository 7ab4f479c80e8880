//! An IPv4 host on a vif. It answers ARP and ping, and sleeps for as long as no frame comes.
//!
//! Its address is that of the vif's `ip=`. Without one it takes a link-local address at once, and
//! asks DHCP for a second. It does not ask for long, since a network may have no lease to give.

use alloc::vec::Vec;
use core::net::Ipv4Addr;
use core::time::Duration;

use nanos::{DomId, time};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::dhcpv4;
use smoltcp::time::Instant;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    EthernetRepr, Ipv4Cidr,
};
use xen_io::netif::BACKEND_MAC;

use crate::vif::Vif;

/// How long it goes on asking for a lease, which is time for two tries.
const DHCP_PATIENCE: Duration = Duration::from_secs(15);

pub struct Network {
    pub vif: Vif,
    /// The address that it has with no lease.
    pub address: Ipv4Addr,
    interface: Interface,
    sockets: SocketSet<'static>,
    dhcp: Option<SocketHandle>,
    /// When it stops asking for a lease, while it has none.
    asks_until: Option<Duration>,
}

fn now() -> Instant {
    Instant::from_micros(time::now().as_micros() as i64)
}

impl Network {
    /// The link-local address is made from `domid`, so no other guest of the host has the same.
    pub fn start(mut vif: Vif, domid: DomId) -> Self {
        let [high, low] = domid.to_be_bytes();
        let address = vif.address.unwrap_or(Ipv4Addr::new(169, 254, 1 + high, low));
        let mut config = Config::new(EthernetAddress(vif.mac).into());
        config.random_seed = time::now().as_nanos() as u64;
        let interface = Interface::new(config, &mut vif.queues, now());
        let mut sockets = SocketSet::new(Vec::new());
        let dhcp = vif.address.is_none().then(|| sockets.add(dhcpv4::Socket::new()));
        let mut network = Self { vif, address, interface, sockets, dhcp, asks_until: None };
        network.configure(None);
        network.announce();
        network
    }

    /// With no lease it knows no router, so it asks the link for every address, as RFC 3927 has it.
    fn configure(&mut self, lease: Option<(Ipv4Cidr, Option<Ipv4Addr>)>) {
        let own = Ipv4Cidr::new(self.address, if lease.is_some() { 16 } else { 0 });
        let all = lease.map(|(leased, _)| leased).into_iter().chain([own]);
        self.interface.update_ip_addrs(|addresses| *addresses = all.map(Into::into).collect());
        let routes = self.interface.routes_mut();
        routes.remove_default_ipv4_route();
        if let Some((_, Some(router))) = lease {
            // The table has just been emptied.
            let _ = routes.add_default_ipv4_route(router);
        }
        self.asks_until =
            self.dhcp.filter(|_| lease.is_none()).map(|_| time::now() + DHCP_PATIENCE);
    }

    /// Tells the backend of the address, so that it need not ask every guest who has it. A
    /// broadcast would wake them all.
    fn announce(&mut self) {
        let (from, to) = (EthernetAddress(self.vif.mac), EthernetAddress(BACKEND_MAC));
        let mut frame = EthernetFrame::new_unchecked([0; 60]);
        EthernetRepr { src_addr: from, dst_addr: to, ethertype: EthernetProtocol::Arp }
            .emit(&mut frame);
        let announcement = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr: from,
            source_protocol_addr: self.address,
            target_hardware_addr: EthernetAddress::default(),
            target_protocol_addr: self.address,
        };
        announcement.emit(&mut ArpPacket::new_unchecked(frame.payload_mut()));
        self.vif.queues.send(frame.as_ref());
    }

    /// Answers the frames that have come. Returns the address of a lease that is new.
    pub fn poll(&mut self) -> Option<Ipv4Addr> {
        self.interface.poll(now(), &mut self.vif.queues, &mut self.sockets);
        let lease = match self.sockets.get_mut::<dhcpv4::Socket>(self.dhcp?).poll() {
            Some(dhcpv4::Event::Configured(lease)) => Some((lease.address, lease.router)),
            Some(dhcpv4::Event::Deconfigured) => None,
            None => {
                if self.asks_until.take_if(|end| *end <= time::now()).is_some() {
                    self.sockets.remove(self.dhcp.take()?);
                }
                return None;
            }
        };
        self.configure(lease);
        lease.map(|(leased, _)| leased.address())
    }

    /// When [`Self::poll`] has work even if no frame comes, on the clock of [`time::now`].
    pub fn deadline(&mut self) -> Option<Duration> {
        let next = self.interface.poll_at(now(), &self.sockets);
        let next = next.map(|at| Duration::from_micros(at.total_micros().max(0) as u64));
        next.into_iter().chain(self.asks_until).min()
    }
}
