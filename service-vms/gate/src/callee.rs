//! The Gate's own connection to a server. A socket of smoltcp's sends the guest's bytes on it, and
//! believes that the server sends none. Its segments are given the guest's acknowledgement and window.

use alloc::vec::Vec;
use core::num::NonZeroUsize;
use core::time::Duration;

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, ChecksumCapabilities, DeviceCapabilities, Medium, PacketMeta};
use smoltcp::socket::tcp::{CongestionControl, Socket, State};
use smoltcp::time::Instant;
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, HardwareAddress, IPV4_HEADER_LEN, Ipv4Address, TcpControl, TcpPacket,
    TcpRepr,
};

use crate::link::{Hop, Link, MAX_FRAME, Wire};
use crate::segment::{Call, Segment, bare, buffer, emit, gap, number, sequence};

/// A silent peer is asked this often whether it is there, and is given up after the silence below.
pub const KEEP_ALIVE: Duration = Duration::from_secs(120);
pub const SILENCE: Duration = Duration::from_secs(900);

pub struct Stack<W> {
    pub link: Link<W>,
    pub interface: Interface,
    pub now: Duration,
}

impl<W: Wire> Stack<W> {
    pub fn new(mut link: Link<W>, seed: u64) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = seed;
        let (hop, stamp) = (link.inward(), &mut Stamp::default());
        let mut device = Device { link: &mut link, hop, stamp, packet: None };
        let mut interface = Interface::new(config, &mut device, Instant::ZERO);
        interface.set_any_ip(true);
        Self { link, interface, now: Duration::ZERO }
    }

    fn instant(&self) -> Instant {
        Instant::from_micros(self.now.as_micros() as i64)
    }
}

/// What the socket's segments say for the guest.
#[derive(Default)]
pub struct Stamp {
    pub segment_size: u16,
    pub shift: u8,
    /// The acknowledgement and the window, and those that have last been sent.
    pub latest: (u32, u16),
    pub told: Option<(u32, u16)>,
    /// The number after the highest that has been sent.
    sent: u32,
}

impl Stamp {
    fn apply(&mut self, segment: &mut [u8]) {
        let mut tcp = TcpPacket::new_unchecked(segment);
        let end = number(tcp.seq_number()).wrapping_add(tcp.segment_len() as u32);
        if tcp.syn() {
            let (original, nobody) = (tcp.as_ref().to_vec(), Ipv4Address::UNSPECIFIED.into());
            let (original, sums) =
                (TcpPacket::new_unchecked(&original), ChecksumCapabilities::ignored());
            if let Ok(mut syn) = TcpRepr::parse(&original, &nobody, &nobody, &sums) {
                syn.max_seg_size = syn.max_seg_size.map(|_| self.segment_size);
                syn.window_scale = syn.window_scale.map(|_| self.shift);
                syn.emit(&mut tcp, &nobody, &nobody, &sums);
            }
            self.sent = end;
        } else if tcp.ack() {
            tcp.set_ack_number(sequence(self.latest.0));
            self.told = Some(self.latest);
            if gap(end, self.sent) > 0 {
                self.sent = end;
            }
        }
        tcp.set_window_len(self.latest.1);
    }
}

/// What a server's SYN has said.
#[derive(Clone, Copy)]
pub struct Greeting {
    pub servers_first: u32,
    pub own_first: u32,
    pub shift: Option<u8>,
    pub has_sack: bool,
}

pub struct Callee {
    /// The socket is in a set of its own, so that a packet is shown to no other.
    set: SocketSet<'static>,
    handle: SocketHandle,
    pub stamp: Stamp,
    pub greeting: Option<Greeting>,
    /// The server's latest acknowledgement, and its window in bytes.
    acked: (u32, u32),
}

impl Callee {
    /// `None` if there is no memory for `size` bytes.
    pub fn new(size: usize) -> Option<Self> {
        let mut socket = Socket::new(buffer(1)?, buffer(size)?);
        socket.set_ack_delay(None);
        // The guest has done its own batching.
        socket.set_nagle_enabled(false);
        socket.set_congestion_control(CongestionControl::Reno);
        socket.set_keep_alive(Some(KEEP_ALIVE.into()));
        socket.set_timeout(Some(SILENCE.into()));
        let mut set = SocketSet::new(Vec::with_capacity(1));
        let (stamp, greeting, acked) = Default::default();
        Some(Self { handle: set.add(socket), set, stamp, greeting, acked })
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.set.get_mut(self.handle)
    }

    fn show(&mut self, stack: &mut Stack<impl Wire>, hop: Hop, call: Call, tcp: &TcpRepr) {
        let (now, mut packet) = (stack.instant(), [0; 128]);
        let packet = &mut packet[..IPV4_HEADER_LEN + tcp.header_len()];
        emit(packet, call, &TcpRepr { payload: &[], ..*tcp });
        let (link, stamp) = (&mut stack.link, &mut self.stamp);
        let mut device = Device { link, hop, stamp, packet: Some(packet) };
        stack.interface.poll_ingress_single(now, &mut device, &mut self.set);
    }

    /// Takes a segment of the handshake.
    pub fn take_greeting(&mut self, stack: &mut Stack<impl Wire>, hop: Hop, segment: &Segment) {
        let (Segment { call, tcp }, before) = (segment, self.socket().state());
        self.show(stack, hop, *call, tcp);
        if (before, self.socket().state()) == (State::SynSent, State::Established) {
            self.acked = (self.stamp.sent, tcp.window_len.into());
            self.greeting = Some(Greeting {
                servers_first: number(tcp.seq_number),
                own_first: self.stamp.sent.wrapping_sub(1),
                shift: tcp.window_scale,
                has_sack: tcp.sack_permitted,
            });
        }
    }

    /// Takes what a later segment says about the guest's bytes. True if it acknowledges more of them.
    pub fn take_ack(&mut self, stack: &mut Stack<impl Wire>, hop: Hop, segment: &Segment) -> bool {
        let Segment { call, tcp } = segment;
        let (Some(greeting), Some(ack)) = (self.greeting, tcp.ack_number.map(number)) else {
            return false;
        };
        let (before, window) =
            (self.acked, u32::from(tcp.window_len) << greeting.shift.unwrap_or(0));
        // Without its data it would look like the sign of a loss.
        let is_repeated = (ack, window) == before && !tcp.is_empty() && ack != self.stamp.sent;
        let is_possible = ack.wrapping_sub(before.0) <= self.stamp.sent.wrapping_sub(before.0);
        if is_repeated || !is_possible || tcp.control == TcpControl::Rst {
            return false;
        }
        self.acked = (ack, window);
        let first = greeting.servers_first.wrapping_add(1);
        self.show(stack, hop, *call, &bare(*call, first, ack, tcp.window_len));
        ack != before.0
    }

    /// Sends the guest's latest acknowledgement, with these ranges that it has beyond that.
    pub fn acknowledge(
        &mut self,
        link: &mut Link<impl Wire>,
        (call, hop): (Call, Hop),
        sack_ranges: [Option<(u32, u32)>; 3],
    ) {
        if !link.wire.has_room() {
            return;
        }
        // A server reads nothing that is numbered beyond its window.
        let ((acked, room), (ack, window)) = (self.acked, self.stamp.latest);
        let next = acked.wrapping_add(self.stamp.sent.wrapping_sub(acked).min(room));
        link.send_segment(
            hop,
            call,
            &TcpRepr { sack_ranges, ..bare(call, next, ack, window) },
            None,
        );
        self.stamp.told = Some(self.stamp.latest);
    }

    /// Sends what it has to, and says when it has more even if no frame comes.
    pub fn poll(&mut self, stack: &mut Stack<impl Wire>, hop: Hop) -> Option<Duration> {
        let now = stack.instant();
        let mut device =
            Device { link: &mut stack.link, hop, stamp: &mut self.stamp, packet: None };
        while stack.interface.poll_egress(now, &mut device, &mut self.set) != PollResult::None {}
        let due = stack.interface.poll_at(now, &self.set)?;
        Some(Duration::from_micros(due.total_micros().max(0) as u64))
    }

    /// Whether it has nothing more to send, not even a reset.
    pub fn is_over(&mut self) -> bool {
        self.socket().remote_endpoint().is_none()
    }
}

/// It has at most one packet to receive, and sends to one MAC.
struct Device<'a, W> {
    link: &'a mut Link<W>,
    hop: Hop,
    stamp: &'a mut Stamp,
    packet: Option<&'a [u8]>,
}

struct Received<'a>(&'a [u8]);

struct Sending<'a, W> {
    link: &'a mut Link<W>,
    hop: Hop,
    stamp: &'a mut Stamp,
    segment_size: Option<u16>,
}

impl phy::RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl<W: Wire> phy::TxToken for Sending<'_, W> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, size: usize, fill: F) -> R {
        self.link.send_tcp(self.hop, size, self.segment_size, |packet| {
            let result = fill(packet);
            self.stamp.apply(&mut packet[IPV4_HEADER_LEN..]);
            result
        })
    }

    fn set_meta(&mut self, meta: PacketMeta) {
        self.segment_size = meta.segmentation_offload_size.map(Into::into);
    }
}

impl<W> Device<'_, W> {
    fn sending(&mut self) -> Sending<'_, W> {
        Sending { link: self.link, hop: self.hop, stamp: self.stamp, segment_size: None }
    }
}

impl<W: Wire> phy::Device for Device<'_, W> {
    type RxToken<'a>
        = Received<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Sending<'a, W>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Received<'_>, Sending<'_, W>)> {
        let received = Received(self.packet.take()?);
        Some((received, self.sending()))
    }

    fn transmit(&mut self, _: Instant) -> Option<Sending<'_, W>> {
        self.link.wire.has_room().then(|| self.sending())
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = self.link.mtu.into();
        // The link has checked those that it receives, and leaves the others to the wire.
        capabilities.checksum.tcp = Checksum::None;
        capabilities.segmentation.tcpv4 = NonZeroUsize::new(MAX_FRAME - ETHERNET_HEADER_LEN);
        capabilities
    }
}
