//! The Gate's end of a guest's connection. It takes the guest's bytes, and has none of its own to
//! send: the server's reach the guest in the server's own segments.

use core::time::Duration;

use manifest::splice::{MAX_LAG, capped};
use smoltcp::storage::{Assembler, RingBuffer};
use smoltcp::wire::{TcpControl, TcpRepr};

use crate::link::{Link, Wire};
use crate::segment::{Call, bare, buffer, gap, number};

/// The scale of the Gate's window, if the guest knows scales.
const ROOM_SHIFT: u8 = 2;
/// The size of a segment if the guest names none, and the least that NetBack cuts.
const DEFAULT_SEGMENT: u16 = 536;
const MIN_SEGMENT: u16 = 48;
/// The headers of IP and TCP.
const HEADERS: u16 = 40;

pub struct Caller {
    /// To a stand-in.
    pub call: Call,
    /// What the guest's SYN has said.
    pub guests_first: u32,
    pub shift: Option<u8>,
    pub segment_size: u16,
    has_sack: bool,
    /// The number of the Gate's SYN.
    pub own_first: u32,
    /// The guest's bytes that have not gone on yet, and the number of its next.
    pub stream: RingBuffer<'static, u8>,
    pub received: u32,
    /// Those that have come early.
    early: Assembler,
    /// The latest that the Gate has seen. With a splice the guest may be far ahead of them.
    pub ack: u32,
    pub window: u16,
    pub heard: Duration,
    /// The end of the window that the guest has last been told.
    edge: u32,
    is_owed_answer: bool,
    pub is_established: bool,
    pub has_finished: bool,
    /// It has sent a reset.
    pub is_gone: bool,
}

impl Caller {
    /// `None` if there is no memory for `size` bytes.
    pub fn new(call: Call, syn: &TcpRepr, own_first: u32, size: usize, mtu: u16) -> Option<Self> {
        let guests_first = number(syn.seq_number);
        let wanted = syn.max_seg_size.unwrap_or(DEFAULT_SEGMENT);
        Some(Self {
            call,
            guests_first,
            shift: syn.window_scale,
            segment_size: wanted.min(mtu.saturating_sub(HEADERS)).max(MIN_SEGMENT),
            has_sack: syn.sack_permitted,
            own_first,
            stream: buffer(size)?,
            received: guests_first.wrapping_add(1),
            early: Assembler::new(),
            ack: own_first.wrapping_add(1),
            window: 0,
            heard: Duration::ZERO,
            edge: guests_first,
            is_owed_answer: true,
            is_established: false,
            has_finished: false,
            is_gone: false,
        })
    }

    /// How many bytes the guest may have sent that the server has not acknowledged, and the scale
    /// in which it is told.
    pub fn room(&self) -> (u32, u8) {
        let size = self.stream.capacity() as u32;
        self.shift.map_or((capped(size).into(), 0), |_| (size, ROOM_SHIFT))
    }

    /// True for a segment that does nothing but acknowledge, and so is for the server.
    pub fn take(&mut self, tcp: &TcpRepr, now: Duration) -> bool {
        let ahead = gap(number(tcp.seq_number), self.received);
        match (tcp.control, tcp.ack_number.map(number)) {
            _ if ahead.unsigned_abs() > MAX_LAG => {
                self.is_owed_answer |= tcp.control != TcpControl::Rst
            }
            (TcpControl::Rst, _) => self.is_gone = true,
            (TcpControl::Syn, _) => self.is_owed_answer = true,
            (_, Some(ack)) if self.is_established || ack == self.ack => {
                (self.ack, self.window, self.heard) = (ack, tcp.window_len, now);
                self.is_established = true;
                if tcp.is_empty() && ahead >= 0 {
                    return true;
                }
                self.is_owed_answer = true;
                if !self.has_finished {
                    self.store(tcp, ahead);
                }
            }
            _ => {}
        }
        false
    }

    /// A byte that has been acknowledged never changes, whatever the guest sends again.
    fn store(&mut self, tcp: &TcpRepr, ahead: i32) {
        let (skipped, offset) = (ahead.min(0).unsigned_abs() as usize, ahead.max(0) as usize);
        let Some(new) = tcp.payload.get(skipped..) else { return };
        let fitting = &new[..new.len().min(self.stream.window().saturating_sub(offset))];
        if !fitting.is_empty()
            && let Ok(in_order) = self.early.add_then_remove_front(offset, fitting.len())
        {
            let _ = self.stream.write_unallocated(offset, fitting);
            self.stream.enqueue_unallocated(in_order);
            self.received = self.received.wrapping_add(in_order as u32);
        }
        let end = number(tcp.seq_number).wrapping_add(tcp.payload.len() as u32);
        if tcp.control == TcpControl::Fin && end == self.received {
            self.has_finished = true;
            self.received = end.wrapping_add(1);
            self.early.clear();
        }
    }

    pub fn misses_bytes(&self) -> bool {
        !self.early.is_empty()
    }

    pub fn is_answered(&self) -> bool {
        !self.is_owed_answer
    }

    /// The window while the server has yet to acknowledge `on_the_way` bytes.
    fn free(&self, on_the_way: usize) -> u32 {
        self.room().0.saturating_sub((self.stream.len() + on_the_way) as u32)
    }

    /// Acknowledges what has come, or tells of a window that has grown by a quarter.
    pub fn answer(&mut self, link: &mut Link<impl Wire>, on_the_way: usize) {
        let ((room, shift), free) = (self.room(), self.free(on_the_way));
        let edge = self.received.wrapping_add(free);
        let has_grown = !self.has_finished && gap(edge, self.edge) >= room as i32 / 4;
        if !(self.is_owed_answer || has_grown) || self.is_gone || !link.wire.has_room() {
            return;
        }
        let mut tcp = bare(self.call.back(), self.ack, self.received, capped(free >> shift));
        if !self.is_established {
            (tcp.control, tcp.seq_number) = (TcpControl::Syn, tcp.seq_number - 1);
            (tcp.window_len, tcp.window_scale) = (capped(free), self.shift.map(|_| shift));
            tcp.max_seg_size = Some(link.mtu.saturating_sub(HEADERS));
            tcp.sack_permitted = self.has_sack;
        } else if self.has_sack {
            let at = |offset| self.received.wrapping_add(offset as u32);
            for (range, (start, end)) in tcp.sack_ranges.iter_mut().zip(self.early.iter_data()) {
                *range = Some((at(start), at(end)));
            }
        }
        link.send_segment(link.inward(), self.call.back(), &tcp, None);
        (self.edge, self.is_owed_answer) = (edge, false);
    }

    /// Makes the guest answer: with where it is in the server's bytes, or else with a reset.
    pub fn probe(&mut self, link: &mut Link<impl Wire>, on_the_way: usize) {
        if !self.is_established {
            return self.is_owed_answer = true;
        }
        let window = capped(self.free(on_the_way) >> self.room().1);
        let tcp = bare(self.call.back(), self.ack.wrapping_sub(1), self.received, window);
        link.send_segment(link.inward(), self.call.back(), &tcp, None);
    }

    /// The guest heeds this only if [`Self::ack`] is its latest.
    pub fn reset(&self, link: &mut Link<impl Wire>) {
        let tcp = bare(self.call.back(), self.ack, self.received, 0);
        let tcp = TcpRepr { control: TcpControl::Rst, ..tcp };
        link.send_segment(link.inward(), self.call.back(), &tcp, None);
    }
}
