//! Holds one vif to its manifest, in both directions. It trusts the rules, and nothing in a frame.
//!
//! TCP needs no memory: a connection opens only in its rule's direction, and then its segments pass
//! both ways. So a rollback or a migration breaks none. For the other protocols it remembers who
//! began, and a rollback makes it refuse answers until that end has sent again.

mod flows;
mod recent;
mod segment;
pub mod splices;
mod upkeep;

use std::net::IpAddr;
use std::time::Duration;

use manifest::Direction::{self, In, Out};
use manifest::splice::Splice;
use manifest::{Carrier, DNS_PORT, GATE_PORTS, Party, Protocol, Rules, Sighting, Tally, Verdict};

use crate::dhcp;
use crate::frame::{self, Ethernet, Ip, TCP, UDP, UDP_HEADER, be16, is_multicast};
use crate::neighbour::Arp;
use flows::{Flow, Flows};
use recent::Recent;
use segment::Segment;

const TCP_HEADER: usize = 20;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// Where a frame may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    /// On its way.
    Open,
    /// To the guest's Gate, and nowhere else.
    Gate,
    /// To the guest, and to its Gate too.
    Both,
    /// Nowhere. It is the network's own chatter, which nobody asked for.
    Ignored,
    Refused,
}

/// An IP packet as the guest sees it.
struct Packet<'a> {
    ip: Ip,
    direction: Direction,
    peer: IpAddr,
    payload: &'a [u8],
    /// The source's and the destination's, or zeros.
    ports: [u16; 2],
}

impl<'a> Packet<'a> {
    fn parse(frame: &'a [u8], direction: Direction) -> Option<Self> {
        let ip = Ip::parse(frame)?;
        let payload = if ip.continued { &[][..] } else { ip.payload(frame) };
        let peer = if direction == Out { ip.destination } else { ip.source };
        let port = |at| be16(payload, at).filter(|_| matches!(ip.protocol, TCP | UDP)).unwrap_or(0);
        Some(Self { ip, direction, peer, payload, ports: [port(0), port(2)] })
    }

    /// Whether it shows its whole transport header. Fragments of TCP could rewrite its flags.
    fn is_sound(&self) -> bool {
        match self.ip.protocol {
            TCP => !self.ip.fragment && self.payload.len() >= TCP_HEADER,
            UDP => self.ip.continued || self.payload.len() >= UDP_HEADER,
            _ => true,
        }
    }

    /// Whether it has no options or extension headers, which could route it on from its destination.
    fn is_plain(&self) -> bool {
        let plain = if self.peer.is_ipv4() { 20 } else { 40 + 8 * usize::from(self.ip.fragment) };
        self.ip.transport - self.ip.start == plain
    }

    fn tcp_flags(&self) -> Option<u8> {
        self.payload.get(13).copied().filter(|_| self.ip.protocol == TCP)
    }

    /// Whether it is a TCP segment that no machine takes for the start of a connection.
    fn continues(&self) -> bool {
        self.tcp_flags().is_some_and(|flags| flags & ACK != 0 || flags & (SYN | RST) == RST)
    }

    fn sighting(&self, verdict: Verdict) -> Sighting {
        let (carrier, peer) = (Carrier::Ip(self.ip.protocol), Party::Address(self.peer));
        Sighting { verdict, direction: self.direction, carrier, peer, port: self.ports[1] }
    }
}

pub struct Guard {
    rules: Rules,
    has_names: bool,
    flows: Flows,
    /// By direction.
    recent: Box<[Recent; 2]>,
    pub tally: Tally,
}

impl Guard {
    pub fn new(rules: Rules) -> Self {
        let (flows, recent, tally) = Default::default();
        Self { has_names: rules.has_names(), rules, flows, recent, tally }
    }

    /// The new rules also hold for what is under way.
    pub fn set_rules(&mut self, rules: Rules) {
        self.flows.forget_fragments();
        *self.recent = Default::default();
        (self.has_names, self.rules) = (rules.has_names(), rules);
    }

    pub fn has_gate(&self) -> bool {
        self.has_names
    }

    /// Judges a frame that the guest sends. `reaches` says whether the frame's MAC may be given a
    /// packet for that address.
    #[inline]
    pub fn outgoing(
        &mut self,
        frame: &[u8],
        now: Duration,
        reaches: impl Fn(IpAddr) -> bool,
    ) -> Passage {
        if let Some(segment) = Segment::parse(frame)
            && let Some(passage) = self.recent[Out as usize].get(segment)
            && (passage == Passage::Gate || reaches((*segment.destination().ip()).into()))
        {
            return passage;
        }
        let passage = self.judge_outgoing(frame, now, reaches);
        self.recent[Out as usize].note(frame, passage)
    }

    /// Judges a frame that is on its way to the guest.
    #[inline]
    pub fn incoming(&mut self, frame: &[u8], now: Duration) -> Passage {
        Segment::parse(frame).and_then(|it| self.recent[In as usize].get(it)).unwrap_or_else(|| {
            let passage = self.judge_incoming(frame, now);
            self.recent[In as usize].note(frame, passage)
        })
    }

    fn judge_outgoing(
        &mut self,
        frame: &[u8],
        now: Duration,
        reaches: impl Fn(IpAddr) -> bool,
    ) -> Passage {
        let Some(packet) = Packet::parse(frame, Out) else {
            return match Arp::parse(frame).filter(|_| upkeep::is_arp(frame)) {
                Some(arp) if self.has_names && manifest::is_stand_in(arp.target) => Passage::Gate,
                Some(_) => Passage::Open,
                None => {
                    let (verdict, carrier, peer) =
                        (Verdict::Refused, Carrier::Ethernet, Party::Unknown);
                    self.tally.add(Sighting { verdict, direction: Out, carrier, peer, port: 0 }, 1);
                    Passage::Refused
                }
            };
        };
        if self.has_names && is_for_gate(&packet) {
            return Passage::Gate;
        }
        let upkeep = upkeep::outgoing(&packet, &self.rules);
        // An allowed address must not carry a packet to other machines than its own.
        let is_group = is_multicast_frame(frame);
        let is_direct = if is_group { upkeep::is_group(packet.peer) } else { reaches(packet.peer) };
        if upkeep == Some(Passage::Open)
            || is_direct && packet.is_plain() && self.allows(&packet, now)
        {
            return Passage::Open;
        }
        upkeep.map_or_else(|| self.refuse(&packet), |_| Passage::Ignored)
    }

    fn judge_incoming(&mut self, frame: &[u8], now: Duration) -> Passage {
        let shared = if self.has_names { Passage::Both } else { Passage::Open };
        let Some(packet) = Packet::parse(frame, In) else {
            return match Arp::parse(frame).filter(|_| be16(frame, 12) == Some(frame::ARP)) {
                Some(arp) if arp.is_reply => shared,
                Some(_) => Passage::Open,
                None => Passage::Ignored,
            };
        };
        let [from, to] = packet.ports;
        let is_answer = packet.ip.protocol == UDP || packet.continues();
        if self.has_names && is_answer && self.is_gates(&packet, to, from) {
            Passage::Gate
        } else if packet.ip.protocol == UDP && packet.ports == [dhcp::SERVER, dhcp::CLIENT] {
            shared
        } else if upkeep::is_welcome(&packet, frame, &self.rules) || self.allows(&packet, now) {
            Passage::Open
        } else if upkeep::is_group(packet.ip.destination) || is_multicast_frame(frame) {
            Passage::Ignored
        } else {
            self.refuse(&packet)
        }
    }

    /// Whether the guest's Gate may send this in the guest's name. A guest that has taken its Gate
    /// over gains any address on those ports, and no more.
    pub fn lets_gate_send(&self, frame: &[u8]) -> bool {
        let Some(packet) = Packet::parse(frame, Out) else { return upkeep::is_arp(frame) };
        let [from, to] = packet.ports;
        upkeep::asks_for_lease(&packet) || packet.is_plain() && self.is_gates(&packet, from, to)
    }

    /// Whether the Gate could itself send all that NetBack would send for this splice.
    pub fn lets_gate_splice(&self, splice: &Splice) -> bool {
        GATE_PORTS.contains(&splice.port) && self.rules.has_names_on(splice.server.port())
    }

    fn is_gates(&self, packet: &Packet, own: u16, peers: u16) -> bool {
        GATE_PORTS.contains(&own)
            && packet.peer.is_ipv4()
            && !packet.ip.fragment
            && match packet.ip.protocol {
                TCP => self.rules.has_names_on(peers),
                _ => peers == DNS_PORT,
            }
    }

    fn allows(&mut self, packet: &Packet, now: Duration) -> bool {
        let &Packet { ip, direction, peer, ports: [from, to], .. } = packet;
        if !packet.is_sound() {
            return false;
        } else if ip.continued {
            return self.flows.knows(Flow::fragments(direction, peer, ip.protocol), now);
        }
        let protocol = Protocol::numbered(ip.protocol);
        let calls = self.rules.allows(direction, protocol, peer, to);
        let may_answer = || self.rules.allows(direction.opposite(), protocol, peer, from);
        let (is_allowed, is_new) = match packet.tcp_flags() {
            Some(flags) => {
                (calls || packet.continues() && may_answer(), flags & (SYN | ACK) == SYN)
            }
            None => {
                let answered = Flow::new(direction.opposite(), peer, ip.protocol, [to, from]);
                let is_answer = protocol != Protocol::Icmp || upkeep::is_echo_reply(packet);
                if is_answer && may_answer() && self.flows.knows(answered, now) {
                    self.flows.note(answered, now);
                    (true, false)
                } else {
                    let flow = Flow::new(direction, peer, ip.protocol, packet.ports);
                    (calls, calls && self.flows.note(flow, now))
                }
            }
        };
        if is_allowed && is_new {
            self.tally.add(packet.sighting(Verdict::Allowed), 1);
        }
        if is_allowed && ip.fragment {
            self.flows.note(Flow::fragments(direction, peer, ip.protocol), now);
        }
        is_allowed
    }

    fn refuse(&mut self, packet: &Packet) -> Passage {
        self.tally.add(packet.sighting(Verdict::Refused), 1);
        Passage::Refused
    }
}

fn is_multicast_frame(frame: &[u8]) -> bool {
    Ethernet::parse(frame).is_some_and(|it| is_multicast(it.destination))
}

/// A Gate gets every DNS query, whichever resolver the guest believes in.
fn is_for_gate(packet: &Packet) -> bool {
    let IpAddr::V4(peer) = packet.peer else { return false };
    let is_query = packet.ip.protocol == UDP && packet.ports[1] == DNS_PORT;
    let is_call = packet.ip.protocol == TCP && manifest::is_stand_in(peer);
    !packet.ip.fragment && (is_query || is_call)
}
