//! A splice lets NetBack do two things that a Gate would otherwise do for one open connection: give
//! the guest the server's data, and give the server the guest's acknowledgements. The guest's own
//! bytes always go through the Gate.
//!
//! The Gate orders one with a frame of type [`ORDER`], from its own MAC to its guest's. It does the
//! same work for the segments that still reach it, so NetBack may forget a splice at any time.

use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};

/// IEEE 802's first EtherType for local use.
pub const ORDER: u16 = 0x88b5;
/// As many as a Gate has connections.
pub const MAX_SPLICES: usize = 128;
/// No acknowledgement of a live connection is further behind than this.
pub const MAX_LAG: u32 = 1 << 20;
/// TCP's largest scale of a window.
const MAX_SHIFT: u8 = 14;

/// The first byte of an order. Another layout would take another number.
const JOIN: u8 = 1;
const PART: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Splice {
    pub guest: SocketAddrV4,
    /// The guest has called it on the server's port.
    pub stand_in: Ipv4Addr,
    /// The Gate has called the server from this port of the guest's address.
    pub port: u16,
    pub server: SocketAddrV4,
    pub next_hop: [u8; 6],
    /// How much higher the guest numbers the server's bytes than the server does, and its own.
    pub servers_bytes: u32,
    pub guests_bytes: u32,
    /// What the Gate has acknowledged to the guest.
    pub received: u32,
    /// How far the guest may send beyond what the server has acknowledged, and that window's scale.
    pub room: u32,
    pub room_shift: u8,
    /// The scale of the guest's window, if the server knows no scales.
    pub window_shift: u8,
}

impl Splice {
    /// The sequence number, acknowledgement and window that the guest gets for the server's.
    pub fn for_guest(&self, sequence: u32, ack: u32) -> (u32, u32, u16) {
        let ack = ack.wrapping_add(self.guests_bytes);
        // Some stacks drop a segment that acknowledges less than an earlier one.
        let lag = Some(self.received.wrapping_sub(ack)).filter(|it| *it <= MAX_LAG).unwrap_or(0);
        let window = self.room.saturating_sub(lag) >> self.room_shift;
        (sequence.wrapping_add(self.servers_bytes), ack.wrapping_add(lag), capped(window))
    }

    /// The acknowledgement and window that the server gets for the guest's.
    pub fn for_server(&self, ack: u32, window: u16) -> (u32, u16) {
        (ack.wrapping_sub(self.servers_bytes), capped(u32::from(window) << self.window_shift))
    }
}

/// The most of a window that fits its field.
pub fn capped(window: u32) -> u16 {
    window.try_into().unwrap_or(u16::MAX)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// It replaces any splice that has the same port.
    Join(Splice),
    /// It ends the splice that has this port.
    Part(u16),
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let first;
    (first, *bytes) = bytes.split_first_chunk()?;
    Some(*first)
}

impl Order {
    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let ([kind], port) = (take(bytes)?, u16::from_be_bytes(take(bytes)?));
        if kind != JOIN {
            return (kind == PART).then_some(Self::Part(port));
        }
        let mut end =
            || Some(SocketAddrV4::new(take(bytes)?.into(), u16::from_be_bytes(take(bytes)?)));
        let (guest, server) = (end()?, end()?);
        let (stand_in, next_hop) = (take(bytes)?.into(), take(bytes)?);
        let mut number = || take(bytes).map(u32::from_be_bytes);
        let (servers_bytes, guests_bytes) = (number()?, number()?);
        let (received, room) = (number()?, number()?);
        let [room_shift, window_shift] = take(bytes)?;
        (room_shift.max(window_shift) <= MAX_SHIFT).then_some(Self::Join(Splice {
            guest,
            stand_in,
            port,
            server,
            next_hop,
            servers_bytes,
            guests_bytes,
            received,
            room,
            room_shift,
            window_shift,
        }))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let it = match self {
            Self::Part(port) => return [&[PART][..], &port.to_be_bytes()].concat(),
            Self::Join(splice) => splice,
        };
        let numbers = [it.servers_bytes, it.guests_bytes, it.received, it.room];
        [
            &[JOIN][..],
            &it.port.to_be_bytes(),
            &it.guest.ip().octets(),
            &it.guest.port().to_be_bytes(),
            &it.server.ip().octets(),
            &it.server.port().to_be_bytes(),
            &it.stand_in.octets(),
            &it.next_hop,
            numbers.map(u32::to_be_bytes).as_flattened(),
            &[it.room_shift, it.window_shift],
        ]
        .concat()
    }
}
