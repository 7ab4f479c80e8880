//! Cuts a TCP stream that travels as one large frame into the packets that a wire would carry.
//! The stream may be inside IP-in-IP or GRE tunnels. The frame is not trusted.

use crate::checksum::{self, set16};
use crate::frame::{self, ETHERNET_HEADER, Ip, TCP, be16, field};

const IP_IN_IP: u8 = 4;
const IPV6_IN_IP: u8 = 41;
const GRE: u8 = 47;
const GRE_CHECKSUM: u16 = 0x8000;
const GRE_KEY: u16 = 0x2000;
/// What a GRE header names when it carries whole Ethernet frames.
const BRIDGED: u16 = 0x6558;
/// Linux coalesces through one tunnel, and a NIC through no more than two.
const MAX_LAYERS: usize = 3;

/// Makes each packet only when it is asked for, since a small size makes thousands.
pub struct Segments {
    frame: Vec<u8>,
    /// The IP headers, from the outermost to the one that carries TCP.
    layers: Vec<Ip>,
    /// Where the stream's bytes start.
    data: usize,
    size: usize,
    next: usize,
}

impl Segments {
    /// Each packet gets `size` bytes of the stream. `None` if the frame holds no TCP.
    pub fn new(mut frame: Vec<u8>, size: u16) -> Option<Self> {
        let mut layers = vec![Ip::parse(&frame)?];
        let data = loop {
            let ip = layers.last().filter(|ip| !ip.fragment && layers.len() <= MAX_LAYERS)?;
            frame.truncate(ip.end);
            if ip.protocol == TCP {
                break ip.transport + frame::tcp_header_size(&frame, ip)?;
            }
            layers.push(inner(&frame, ip)?);
        };
        let size = usize::from(size);
        (size > 0 && data <= frame.len()).then_some(Self { frame, layers, data, size, next: 0 })
    }
}

/// The packet that a tunnel carries.
fn inner(frame: &[u8], outer: &Ip) -> Option<Ip> {
    let (mut kind, mut start) = match outer.protocol {
        IP_IN_IP => (frame::IPV4, outer.transport),
        IPV6_IN_IP => (frame::IPV6, outer.transport),
        GRE => {
            // Packets with any other flag, such as a sequence number, are never coalesced.
            let flags = be16(frame, outer.transport)?;
            let words = (flags & !(GRE_CHECKSUM | GRE_KEY) == 0).then(|| 1 + flags.count_ones())?;
            (be16(frame, outer.transport + 2)?, outer.transport + 4 * words as usize)
        }
        _ => return None,
    };
    if kind == BRIDGED {
        start += ETHERNET_HEADER;
        kind = be16(frame, start - 2)?;
    }
    Ip::at(frame, kind, start)
}

impl Iterator for Segments {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        const CWR: u8 = 0x80;
        const PSH_FIN: u8 = 0x09;

        let (headers, data) = self.frame.split_at(self.data);
        let (number, from) = (self.next, self.next * self.size);
        if number > 0 && from >= data.len() {
            return None;
        }
        self.next += 1;
        let to = data.len().min(from + self.size);
        let mut frame = [headers, &data[from..to]].concat();

        let tcp = self.layers.last()?.transport;
        let sequence = u32::from_be_bytes(field(&frame, tcp + 4)?).wrapping_add(from as u32);
        frame[tcp + 4..tcp + 8].copy_from_slice(&sequence.to_be_bytes());
        if number > 0 {
            frame[tcp + 13] &= !CWR;
        }
        if to < data.len() {
            frame[tcp + 13] &= !PSH_FIN;
        }
        // An outer checksum covers the inner headers, so those come first.
        for ip in self.layers.iter().rev() {
            let ip = Ip { end: frame.len(), ..*ip };
            if ip.protocol == TCP {
                checksum::fill_transport(&mut frame, &ip, 16);
            } else if ip.protocol == GRE && be16(&frame, ip.transport)? & GRE_CHECKSUM != 0 {
                checksum::fill(&mut frame, ip.transport..ip.end, 4);
            }
            let length = ip.end - ip.start;
            if ip.source.is_ipv6() {
                set16(&mut frame, ip.start + 4, (length - 40) as u16);
            } else {
                let identification = be16(&frame, ip.start + 4)?.wrapping_add(number as u16);
                set16(&mut frame, ip.start + 2, length as u16);
                set16(&mut frame, ip.start + 4, identification);
                checksum::fill(&mut frame, ip.start..ip.transport, 10);
            }
        }
        Some(frame)
    }
}
