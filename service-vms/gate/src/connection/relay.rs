//! Passes a server's segments to the guest and the guest's acknowledgements back, and has NetBack
//! do that whenever it can. The two ends themselves repair what is lost in that direction.

use core::time::Duration;

use manifest::splice::{Order, Splice};
use smoltcp::socket::tcp::State;
use smoltcp::wire::{TcpControl, TcpRepr};

use super::{Connection, Stage, TICK};
use crate::callee::{KEEP_ALIVE, SILENCE, Stack};
use crate::link::{Link, Wire};
use crate::segment::{Segment, bare, number};

/// Each probe renews the splice, which brings the Gate a copy of the server's next segment. So the
/// server of a long download never seems silent.
const PROBE_INTERVAL: Duration = KEEP_ALIVE.saturating_sub(Duration::from_secs(20));

impl Connection {
    /// How the two connections belong together, while they are open.
    fn splice(&self) -> Option<Splice> {
        let Stage::Open = self.stage else { return None };
        let (guest, greeting, (call, hop)) = (&self.guest, self.server.greeting?, self.own?);
        let (room, room_shift) = guest.room();
        Some(Splice {
            guest: guest.call.from,
            stand_in: *guest.call.to.ip(),
            port: call.from.port(),
            server: call.to,
            next_hop: hop[1].0,
            servers_bytes: guest.own_first.wrapping_sub(greeting.servers_first),
            guests_bytes: guest.guests_first.wrapping_sub(greeting.own_first),
            received: guest.received,
            room,
            room_shift,
            window_shift: guest.shift.filter(|_| greeting.shift.is_none()).unwrap_or(0),
        })
    }

    /// Whether the guest has finished and has all of the server's stream, so that it may have
    /// forgotten the connection.
    fn is_guest_done(&self) -> bool {
        self.guest.has_finished && self.servers_end == Some(self.guest.ack)
    }

    pub fn take_from_guest(&mut self, stack: &mut Stack<impl Wire>, segment: &Segment) {
        let (link, tcp) = (&mut stack.link, &segment.tcp);
        if let Stage::Reset(_) = self.stage {
            self.guest.is_gone |= tcp.control == TcpControl::Rst;
            return link.refuse(segment);
        } else if self.is_guest_done() && tcp.control == TcpControl::Rst {
            return;
        }
        let was_established = self.guest.is_established;
        let is_for_server = self.guest.take(tcp, stack.now);
        if self.guest.is_established && !was_established {
            self.next_probe = stack.now + PROBE_INTERVAL;
        }
        if self.guest.misses_bytes() {
            self.guest.answer(link, self.server.socket().send_queue());
        }
        let (true, Some(splice), Some(own)) = (is_for_server, self.splice(), self.own) else {
            return;
        };
        let has_sack = self.server.greeting.is_some_and(|it| it.has_sack);
        let servers = |edge: u32| edge.wrapping_sub(splice.servers_bytes);
        let range = |it: Option<(u32, u32)>| {
            it.filter(|_| has_sack).map(|(start, end)| (servers(start), servers(end)))
        };
        self.server.stamp.latest = splice.for_server(self.guest.ack, self.guest.window);
        self.server.acknowledge(link, own, tcp.sack_ranges.map(range));
    }

    /// With `is_copy`, the guest has the segment already.
    pub fn take_from_server(
        &mut self,
        stack: &mut Stack<impl Wire>,
        segment: &Segment,
        is_copy: bool,
    ) {
        let (tcp, Some((_, hop))) = (&segment.tcp, self.own) else { return };
        let Some(splice) = self.splice().filter(|_| tcp.control != TcpControl::Syn) else {
            return self.server.take_greeting(stack, hop, segment);
        };
        let is_progress = self.server.take_ack(stack, hop, segment);
        if self.guest.is_gone || self.is_guest_done() {
            if tcp.control == TcpControl::Rst || self.guest.is_gone && !tcp.payload.is_empty() {
                self.reset();
            } else if !tcp.is_empty() {
                self.server.stamp.told = None;
            }
            return;
        }
        // A server gives up by itself on a guest that takes none of its data.
        if !tcp.payload.is_empty() {
            self.guest.heard = stack.now;
        }
        if is_copy || is_progress && tcp.is_empty() {
            return;
        }
        let (first, ack, window) =
            splice.for_guest(number(tcp.seq_number), tcp.ack_number.map_or(0, number));
        match tcp.control {
            TcpControl::Fin => {
                self.servers_end = Some(first.wrapping_add(tcp.segment_len() as u32));
                self.order(&mut stack.link);
            }
            // Only the guest knows whether its number is right. The probe brings its verdict.
            TcpControl::Rst => self.next_probe = Duration::ZERO,
            _ => self.is_forgotten |= !tcp.is_empty(),
        }
        let (call, link) = (self.guest.call.back(), &mut stack.link);
        let mut passed = TcpRepr {
            control: tcp.control,
            payload: tcp.payload,
            ..bare(call, first, ack, window)
        };
        passed.ack_number = passed.ack_number.filter(|_| tcp.ack_number.is_some());
        link.send_segment(link.inward(), call, &passed, Some(self.guest.segment_size));
    }

    /// Brings NetBack's splice up to date.
    fn order(&mut self, link: &mut Link<impl Wire>) {
        let wanted = self.splice().filter(|_| self.servers_end.is_none() && !self.guest.is_gone);
        let order = match (wanted, self.ordered) {
            (Some(splice), _) if wanted != self.ordered || self.is_forgotten => Order::Join(splice),
            (None, Some(splice)) => Order::Part(splice.port),
            _ => return,
        };
        if link.wire.has_room() {
            link.send_order(order);
            (self.ordered, self.is_forgotten) = (wanted, false);
        }
    }

    /// Sends what it has to, and says when it has more even if no frame comes.
    pub(super) fn send(&mut self, stack: &mut Stack<impl Wire>) -> Duration {
        if matches!(self.stage, Stage::Open) && stack.now >= self.guest.heard + SILENCE {
            self.reset();
        }
        let is_due = stack.now >= self.next_probe;
        self.is_forgotten |= is_due;
        self.order(&mut stack.link);

        let splice = self.splice();
        if let Some(splice) = splice {
            self.server.stamp.latest = splice.for_server(self.guest.ack, self.guest.window);
        }
        let due = self.own.and_then(|(_, hop)| self.server.poll(stack, hop));
        let link = &mut stack.link;
        if let (Some(_), Some(own)) = (splice, self.own) {
            if !self.server.socket().is_open() {
                self.reset();
            } else if self.server.stamp.told != Some(self.server.stamp.latest) {
                self.server.acknowledge(link, own, [None; 3]);
            }
        }

        let on_the_way = self.server.socket().send_queue();
        if is_due && link.wire.has_room() {
            let is_there = !self.guest.is_gone && !self.is_guest_done();
            let is_settled = self.guest.is_established && !matches!(self.stage, Stage::Reset(_));
            self.next_probe = stack.now + if is_settled { PROBE_INTERVAL } else { TICK };
            if let Stage::Reset(left) = &mut self.stage {
                *left = if is_there { left.saturating_sub(1) } else { 0 };
                is_there.then(|| self.guest.reset(link));
            }
            if is_there {
                self.guest.probe(link, on_the_way);
            }
        }
        if !matches!(self.stage, Stage::Reset(_)) {
            self.guest.answer(link, on_the_way);
        }
        let stamp = &self.server.stamp;
        let is_told = stamp.told == Some(stamp.latest) && self.guest.is_answered();
        if is_told && self.is_guest_done() && self.server.socket().state() == State::FinWait2 {
            self.stage = Stage::Closed;
        }
        due.map_or(self.next_probe, |due| due.min(self.next_probe))
    }
}
