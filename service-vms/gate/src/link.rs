//! Reads and writes the frames of the Gate's one vif.
//!
//! NetBack gives the guest's frames the Gate's own MAC, and gives frames from that MAC to the guest.
//! On the network the Gate uses the guest's MAC. A frame that comes from its own is a splice's copy.

use alloc::vec;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};

use manifest::splice::{ORDER, Order};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame,
    EthernetProtocol, EthernetRepr, IPV4_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl,
    TcpPacket, TcpRepr, UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

use crate::segment::{Call, HOPS, Segment, bare, emit, number};

pub const MAX_FRAME: usize = 0xffff;

pub trait Wire {
    /// Whether the longest frame can be sent. If not, the Gate is polled again once it can.
    fn has_room(&mut self) -> bool;
    /// With `is_blank`, TCP's checksum is left to the wire, and perhaps its cutting into segments.
    fn send(&mut self, frame: &[u8], is_blank: bool, segment_size: Option<u16>);
}

/// A frame's source and destination.
pub type Hop = [EthernetAddress; 2];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Guest,
    Network,
    /// It is from the network, and a splice has taken it to the guest already.
    Splice,
}

pub enum Content<'a> {
    /// With its sender, and the address that it is about.
    Arp(ArpOperation, (EthernetAddress, Ipv4Addr), Ipv4Addr),
    Udp(SocketAddrV4, SocketAddrV4, &'a [u8]),
    Tcp(Segment<'a>),
}

pub struct Link<W> {
    pub wire: W,
    pub mtu: u16,
    own: EthernetAddress,
    /// That of the guest's latest frame.
    pub guest: EthernetAddress,
    frame: Vec<u8>,
    next_id: u16,
}

impl<W: Wire> Link<W> {
    pub fn new(wire: W, own: EthernetAddress, mtu: u16) -> Self {
        Self {
            wire,
            mtu,
            own,
            guest: EthernetAddress::default(),
            frame: vec![0; MAX_FRAME],
            next_id: 0,
        }
    }

    pub fn inward(&self) -> Hop {
        [self.own, self.guest]
    }

    /// Returns where a sound frame is from, and what it holds.
    pub fn read<'a>(&mut self, frame: &'a [u8], is_checked: bool) -> Option<(Origin, Content<'a>)> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        let origin = if frame.dst_addr() == self.own {
            self.guest = frame.src_addr();
            Origin::Guest
        } else if frame.src_addr() == self.own {
            Origin::Splice
        } else {
            Origin::Network
        };
        let content = match frame.ethertype() {
            EthernetProtocol::Ipv4 => read_ip(frame.payload(), is_checked)?,
            EthernetProtocol::Arp => {
                let ArpRepr::EthernetIpv4 {
                    operation,
                    source_hardware_addr: mac,
                    source_protocol_addr: sender,
                    target_protocol_addr: target,
                    ..
                } = ArpRepr::parse(&ArpPacket::new_checked(frame.payload()).ok()?).ok()?
                else {
                    return None;
                };
                Content::Arp(operation, (mac, sender), target)
            }
            _ => return None,
        };
        Some((origin, content))
    }

    /// Returns a frame with that header, and room for `size` bytes behind it.
    fn start(
        &mut self,
        [src_addr, dst_addr]: Hop,
        ethertype: EthernetProtocol,
        size: usize,
    ) -> &mut [u8] {
        let mut frame = EthernetFrame::new_unchecked(&mut self.frame[..]);
        EthernetRepr { src_addr, dst_addr, ethertype }.emit(&mut frame);
        &mut self.frame[ETHERNET_HEADER_LEN..][..size]
    }

    pub fn send_tcp<R>(
        &mut self,
        hop: Hop,
        size: usize,
        segment_size: Option<u16>,
        fill: impl FnOnce(&mut [u8]) -> R,
    ) -> R {
        let result = fill(self.start(hop, EthernetProtocol::Ipv4, size));
        // smoltcp does not find a path's MTU, so routers must be free to fragment.
        let mut packet = Ipv4Packet::new_unchecked(&mut self.frame[ETHERNET_HEADER_LEN..]);
        packet.set_dont_frag(false);
        packet.set_ident(self.next_id);
        packet.fill_checksum();
        let segments = segment_size.map_or(1, |each| size.div_ceil(each.into()));
        self.next_id = self.next_id.wrapping_add(segments as u16);
        self.wire.send(&self.frame[..ETHERNET_HEADER_LEN + size], true, segment_size);
        result
    }

    /// Data beyond `segment_size` is cut by the wire.
    pub fn send_segment(&mut self, hop: Hop, call: Call, tcp: &TcpRepr, segment_size: Option<u16>) {
        let segment_size = segment_size.filter(|each| tcp.payload.len() > usize::from(*each));
        let size = IPV4_HEADER_LEN + tcp.buffer_len();
        self.send_tcp(hop, size, segment_size, |packet| emit(packet, call, tcp));
    }

    /// Tells the guest that its segment belongs to no connection.
    pub fn refuse(&mut self, Segment { call, tcp }: &Segment) {
        if tcp.control != TcpControl::Rst {
            let end = number(tcp.seq_number).wrapping_add(tcp.segment_len() as u32);
            let reset = bare(call.back(), tcp.ack_number.map_or(0, number), end, 0);
            let reset = TcpRepr { control: TcpControl::Rst, ..reset };
            self.send_segment(self.inward(), call.back(), &reset, None);
        }
    }

    pub fn send_order(&mut self, order: Order) {
        let bytes = order.to_bytes();
        self.start(self.inward(), ORDER.into(), bytes.len()).copy_from_slice(&bytes);
        self.wire.send(&self.frame[..ETHERNET_HEADER_LEN + bytes.len()], false, None);
    }

    pub fn send_udp(&mut self, hop: Hop, from: SocketAddrV4, to: SocketAddrV4, data: &[u8]) {
        let (src_addr, dst_addr, sums) = (*from.ip(), *to.ip(), ChecksumCapabilities::default());
        let (next_header, payload_len) = (IpProtocol::Udp, UDP_HEADER_LEN + data.len());
        let ip = Ipv4Repr { src_addr, dst_addr, next_header, payload_len, hop_limit: HOPS };
        let size = ip.buffer_len() + payload_len;
        let mut packet = Ipv4Packet::new_unchecked(self.start(hop, EthernetProtocol::Ipv4, size));
        ip.emit(&mut packet, &sums);
        UdpRepr { src_port: from.port(), dst_port: to.port() }.emit(
            &mut UdpPacket::new_unchecked(packet.payload_mut()),
            &src_addr.into(),
            &dst_addr.into(),
            data.len(),
            |payload| payload.copy_from_slice(data),
            &sums,
        );
        self.wire.send(&self.frame[..ETHERNET_HEADER_LEN + size], false, None);
    }

    pub fn send_to_guest(&mut self, from: SocketAddrV4, to: SocketAddrV4, data: &[u8]) {
        self.send_udp(self.inward(), from, to, data);
    }

    fn send_arp(&mut self, hop: Hop, operation: ArpOperation, [sender, target]: [Ipv4Addr; 2]) {
        let arp = ArpRepr::EthernetIpv4 {
            operation,
            source_hardware_addr: hop[0],
            source_protocol_addr: sender,
            target_hardware_addr: if hop[1].is_unicast() { hop[1] } else { Default::default() },
            target_protocol_addr: target,
        };
        let size = arp.buffer_len();
        arp.emit(&mut ArpPacket::new_unchecked(self.start(hop, EthernetProtocol::Arp, size)));
        self.wire.send(&self.frame[..ETHERNET_HEADER_LEN + size], false, None);
    }

    /// Answers a guest that has no router, and so looks for a stand-in on its own link.
    pub fn stand_in(&mut self, guest: Ipv4Addr, address: Ipv4Addr) {
        self.send_arp(self.inward(), ArpOperation::Reply, [address, guest]);
    }

    pub fn ask_who_has(&mut self, guest: Ipv4Addr, address: Ipv4Addr) {
        self.send_arp(
            [self.guest, EthernetAddress::BROADCAST],
            ArpOperation::Request,
            [guest, address],
        );
    }
}

fn read_ip(packet: &[u8], is_checked: bool) -> Option<Content<'_>> {
    let ip = Ipv4Packet::new_checked(packet).ok()?;
    let Ipv4Repr { src_addr, dst_addr, next_header, .. } =
        Ipv4Repr::parse(&ip, &Default::default()).ok()?;
    let ends = |from, to| (SocketAddrV4::new(src_addr, from), SocketAddrV4::new(dst_addr, to));
    let (source, destination) = (src_addr.into(), dst_addr.into());
    match next_header {
        IpProtocol::Udp => {
            let udp = UdpPacket::new_checked(ip.payload()).ok()?;
            let (from, to) = ends(udp.src_port(), udp.dst_port());
            (is_checked || udp.verify_checksum(&source, &destination))
                .then(|| Content::Udp(from, to, udp.payload()))
        }
        IpProtocol::Tcp => {
            let tcp = TcpPacket::new_checked(ip.payload()).ok()?;
            let (from, to) = ends(tcp.src_port(), tcp.dst_port());
            let sums =
                if is_checked { ChecksumCapabilities::ignored() } else { Default::default() };
            let tcp = TcpRepr::parse(&tcp, &source, &destination, &sums).ok()?;
            Some(Content::Tcp(Segment { call: Call { from, to }, tcp }))
        }
        _ => None,
    }
}
