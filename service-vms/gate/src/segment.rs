//! What both ends of a connection need of TCP. Sequence numbers are plain `u32`s here, since the
//! difference of two of smoltcp's can panic.

use alloc::vec::Vec;
use core::net::SocketAddrV4;

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::storage::RingBuffer;
use smoltcp::wire::{
    IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
};

pub const HOPS: u8 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
}

impl Call {
    pub fn back(self) -> Self {
        Self { from: self.to, to: self.from }
    }
}

pub struct Segment<'a> {
    pub call: Call,
    pub tcp: TcpRepr<'a>,
}

pub fn number(sequence: TcpSeqNumber) -> u32 {
    sequence.0.cast_unsigned()
}

pub fn sequence(number: u32) -> TcpSeqNumber {
    TcpSeqNumber(number.cast_signed())
}

/// How far `later` is after `earlier`.
pub fn gap(later: u32, earlier: u32) -> i32 {
    later.wrapping_sub(earlier).cast_signed()
}

/// A segment that only acknowledges.
pub fn bare(call: Call, number: u32, ack: u32, window: u16) -> TcpRepr<'static> {
    TcpRepr {
        src_port: call.from.port(),
        dst_port: call.to.port(),
        control: TcpControl::None,
        seq_number: sequence(number),
        ack_number: Some(sequence(ack)),
        window_len: window,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

/// Writes a whole packet, except for TCP's checksum.
pub fn emit(packet: &mut [u8], call: Call, tcp: &TcpRepr) {
    let (src_addr, dst_addr, payload_len) = (*call.from.ip(), *call.to.ip(), tcp.buffer_len());
    let mut packet = Ipv4Packet::new_unchecked(packet);
    Ipv4Repr { src_addr, dst_addr, next_header: IpProtocol::Tcp, payload_len, hop_limit: HOPS }
        .emit(&mut packet, &ChecksumCapabilities::default());
    let mut segment = TcpPacket::new_unchecked(packet.payload_mut());
    tcp.emit(&mut segment, &src_addr.into(), &dst_addr.into(), &ChecksumCapabilities::ignored());
}

/// `None` if there is no memory for it.
pub fn buffer(size: usize) -> Option<RingBuffer<'static, u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size).ok()?;
    bytes.resize(size, 0);
    Some(RingBuffer::new(bytes))
}
