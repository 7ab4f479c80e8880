//! One TCP socket of smoltcp's. Each is in a set of its own, so that two can be borrowed at once and
//! a packet is shown to no other.

use alloc::vec::Vec;
use core::num::NonZeroUsize;
use core::time::Duration;

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium, PacketMeta};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{ETHERNET_HEADER_LEN, HardwareAddress};

use crate::link::{Hop, Link, MAX_FRAME, Wire};

/// A silent peer is asked this often whether it is there, and is given up after the silence below.
const KEEP_ALIVE: Duration = Duration::from_secs(120);
const SILENCE: Duration = Duration::from_secs(900);

pub struct Stack<W> {
    pub link: Link<W>,
    pub interface: Interface,
    pub now: Duration,
}

impl<W: Wire> Stack<W> {
    pub fn new(mut link: Link<W>, seed: u64) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = seed;
        let mut device = Device { hop: link.inward(), link: &mut link, packet: None };
        let mut interface = Interface::new(config, &mut device, Instant::ZERO);
        interface.set_any_ip(true);
        Self { link, interface, now: Duration::ZERO }
    }

    fn instant(&self) -> Instant {
        Instant::from_micros(self.now.as_micros() as i64)
    }

    fn take(&mut self, hop: Hop, packet: &[u8], sockets: &mut SocketSet) {
        let now = self.instant();
        let mut device = Device { link: &mut self.link, hop, packet: Some(packet) };
        self.interface.poll_ingress_single(now, &mut device, sockets);
    }

    /// Tells the guest that its packet belongs to no connection.
    pub fn reset(&mut self, packet: &[u8]) {
        self.take(self.link.inward(), packet, &mut SocketSet::new(Vec::new()));
    }
}

pub struct End {
    set: SocketSet<'static>,
    handle: SocketHandle,
    /// It has ended in order, and is polled no more. smoltcp would soon drop what is still unread.
    is_parked: bool,
}

impl End {
    /// `None` if there is no memory for buffers of these sizes.
    pub fn new(receiving: usize, sending: usize) -> Option<Self> {
        let buffer = |size| {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(size).ok()?;
            bytes.resize(size, 0);
            Some(SocketBuffer::new(bytes))
        };
        let mut socket = Socket::new(buffer(receiving)?, buffer(sending)?);
        // It acknowledges once for each batch of frames, and the guest has done its own batching.
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        socket.set_keep_alive(Some(KEEP_ALIVE.into()));
        socket.set_timeout(Some(SILENCE.into()));
        let mut set = SocketSet::new(Vec::with_capacity(1));
        Some(Self { handle: set.add(socket), set, is_parked: false })
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.set.get_mut(self.handle)
    }

    pub fn take(&mut self, stack: &mut Stack<impl Wire>, hop: Hop, packet: &[u8]) {
        stack.take(hop, packet, &mut self.set);
    }

    /// Sends what it has to, and says when it has more even if no frame comes.
    pub fn poll(&mut self, stack: &mut Stack<impl Wire>, hop: Hop) -> Option<Duration> {
        if self.is_parked {
            return None;
        }
        let now = stack.instant();
        let mut device = Device { link: &mut stack.link, hop, packet: None };
        while stack.interface.poll_egress(now, &mut device, &mut self.set) != PollResult::None {}
        if !stack.link.wire.has_room() {
            return None;
        }
        self.is_parked = self.socket().state() == State::TimeWait;
        let due = stack.interface.poll_at(now, &self.set)?;
        Some(Duration::from_micros(due.total_micros().max(0) as u64))
    }

    /// Whether it has nothing more to send, not even a reset.
    pub fn is_over(&self) -> bool {
        self.is_parked || self.set.get::<Socket>(self.handle).remote_endpoint().is_none()
    }
}

/// It has at most one packet to receive, and sends to one MAC.
struct Device<'a, W> {
    link: &'a mut Link<W>,
    hop: Hop,
    packet: Option<&'a [u8]>,
}

struct Received<'a>(&'a [u8]);

struct Sending<'a, W> {
    link: &'a mut Link<W>,
    hop: Hop,
    segment_size: Option<u16>,
}

impl phy::RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl<W: Wire> phy::TxToken for Sending<'_, W> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, size: usize, fill: F) -> R {
        self.link.send_tcp(self.hop, size, self.segment_size, fill)
    }

    fn set_meta(&mut self, meta: PacketMeta) {
        self.segment_size = meta.segmentation_offload_size.map(Into::into);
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
        Some((received, Sending { link: self.link, hop: self.hop, segment_size: None }))
    }

    fn transmit(&mut self, _: Instant) -> Option<Sending<'_, W>> {
        let has_room = self.link.wire.has_room();
        has_room.then_some(Sending { link: self.link, hop: self.hop, segment_size: None })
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
