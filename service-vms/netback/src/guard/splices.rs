//! One Gate's splices, which [`manifest::splice`] describes. It trusts nothing in a frame, and is
//! given only frames that the guest's guard has sent to that Gate.

use manifest::splice::{MAX_SPLICES, Order, Splice};

use super::ACK;
use super::segment::*;
use crate::checksum::{self, fold, set16, sum};
use crate::frame::{Ip, TCP};
use crate::offload::{Offload, Pending};

const FIN: u8 = 0x01;
const PUSH: u8 = 0x08;
const NO_OPTION: u8 = 1;
const HOPS: u8 = 64;

struct Entry {
    splice: Splice,
    /// The server's acknowledgement and window that the Gate has last been given.
    shown: Option<(u32, u16)>,
}

/// Who gets a server's frame.
#[derive(Debug, PartialEq, Eq)]
pub enum Crossing {
    /// It is unchanged.
    Gate,
    /// It has been rewritten. If it has news of the guest's bytes, the Gate gets this copy of the original.
    Guest(Option<Vec<u8>>),
}

#[derive(Default)]
pub struct Splices(Vec<Entry>);

impl Splices {
    /// A Gate that orders too many does the work of the others itself.
    pub fn obey(&mut self, order: Order) {
        let (Order::Join(Splice { port, .. }) | Order::Part(port)) = order;
        self.0.retain(|entry| entry.splice.port != port);
        if let Order::Join(splice) = order {
            if self.0.len() >= MAX_SPLICES {
                self.0.remove(0);
            }
            self.0.push(Entry { splice, shown: None });
        }
    }

    pub fn inward(&mut self, frame: &mut [u8], offload: Offload) -> Crossing {
        let Some(segment) = Segment::parse(frame) else { return Crossing::Gate };
        let (from, to) = (segment.source(), segment.destination());
        let is_its = |Entry { splice, .. }: &Entry| {
            splice.port == to.port() && splice.server == from && splice.guest.ip() == to.ip()
        };
        let Some(index) = self.0.iter().position(is_its) else { return Crossing::Gate };
        let (data, flags) = (segment.data(), segment.flags());
        // The Gate sees a connection's end, and so needs the guest's last acknowledgements.
        if flags & (FIN | super::RST) != 0 {
            self.0.remove(index);
            return Crossing::Gate;
        }
        let Entry { splice, shown } = &mut self.0[index];
        let latest = (segment.be32(ACKNOWLEDGED), segment.be16(WINDOW));
        let is_news = shown.replace(latest) != Some(latest);
        if !(OPTIONS..segment.end()).contains(&data) {
            return Crossing::Gate;
        }
        let (sequence, ack, window) = splice.for_guest(segment.be32(SEQUENCE), latest.0);
        let copy = is_news.then(|| frame.to_vec());

        let before = [sum(&frame[SOURCE..DESTINATION]), sum(&frame[SOURCE..data])];
        put(frame, SOURCE, &splice.stand_in.octets());
        set16(frame, PORTS + 2, splice.guest.port());
        put(frame, SEQUENCE, [sequence, ack].map(u32::to_be_bytes).as_flattened());
        frame[FLAGS] = flags & (ACK | PUSH);
        set16(frame, WINDOW, window);
        // They are about the Gate's own sending.
        frame[OPTIONS..data].fill(NO_OPTION);
        let after = [sum(&frame[SOURCE..DESTINATION]), sum(&frame[SOURCE..data])];
        adjust(frame, IP_CHECKSUM, before[0], after[0]);
        match offload {
            Offload::Pending(work) => _ = Pending::prepare(frame, work.segment_size),
            _ => adjust(frame, CHECKSUM, before[1], after[1]),
        }
        Crossing::Guest(copy)
    }

    /// Turns a guest's bare acknowledgement into the Gate's, and says whether it has. Nothing of the
    /// guest's choice is left in it but the acknowledgement and the window.
    pub fn outward(&self, frame: &mut [u8], offload: Offload) -> bool {
        let Some(segment) = Segment::parse(frame) else { return false };
        let (from, to) = (segment.source(), segment.destination());
        let is_its = |Entry { splice, .. }: &&Entry| {
            splice.guest == from && (&splice.stand_in, splice.server.port()) == (to.ip(), to.port())
        };
        let Some(Entry { splice, shown: Some((sequence, _)) }) = self.0.iter().find(is_its) else {
            return false;
        };
        let is_bare = segment.end() == OPTIONS && segment.flags() == ACK;
        // While the Gate has bytes to send, it needs the acknowledgements to put on them.
        let is_idle = segment.be32(SEQUENCE) == sequence.wrapping_add(splice.guests_bytes);
        if !is_bare || !is_idle || offload.segments(frame.len()) > 0 {
            return false;
        }
        let (ack, window) = splice.for_server(segment.be32(ACKNOWLEDGED), segment.be16(WINDOW));

        put(frame, 0, &splice.next_hop);
        frame[IP..].fill(0);
        put(frame, IP, &[0x45, 0, 0, (OPTIONS - IP) as u8, 0, 0, 0x40, 0, HOPS, TCP]);
        put(frame, SOURCE, [from.ip().octets(), splice.server.ip().octets()].as_flattened());
        put(frame, PORTS, [splice.port, to.port()].map(u16::to_be_bytes).as_flattened());
        put(frame, SEQUENCE, [*sequence, ack].map(u32::to_be_bytes).as_flattened());
        put(frame, HEADER_SIZE, &[0x50, ACK]);
        set16(frame, WINDOW, window);
        checksum::fill(frame, IP..PORTS, IP_CHECKSUM - IP);
        if let Offload::Pending(_) = offload {
            Pending::prepare(frame, None);
        } else if let Some(ip) = Ip::parse(frame) {
            checksum::fill_transport(frame, &ip, CHECKSUM - PORTS);
        }
        true
    }
}

fn put(frame: &mut [u8], at: usize, bytes: &[u8]) {
    frame[at..][..bytes.len()].copy_from_slice(bytes);
}

/// Follows a change in the sum of the bytes that a checksum covers, so a wrong one stays wrong.
fn adjust(frame: &mut [u8], at: usize, before: u64, after: u64) {
    let old = u16::from_be_bytes([frame[at], frame[at + 1]]);
    set16(frame, at, !fold(u64::from(!old) + u64::from(!fold(before)) + after));
}
