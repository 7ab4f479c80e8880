//! The Gate: carries out one guest's rules by name.
//!
//! It answers the guest's DNS queries itself, with stand-in addresses for the names that are
//! allowed. When the guest connects to one, the Gate looks the name up, makes a connection of its
//! own from the guest's address, and copies the guest's bytes to that. So no packet of the guest's
//! leaves. The server's segments need no check, and reach the guest with only their headers changed.
//! NetBack does that for the Gate while it has a [splice](manifest::splice).
//!
//! It trusts its rules, NetBack's word on which frames are the guest's, and the network's DHCP
//! server and resolver with their answers. It trusts the guest with nothing.
#![no_std]

extern crate alloc;

mod callee;
mod caller;
mod connection;
pub mod dns;
pub mod http;
pub mod inspection;
mod lease;
mod link;
mod neighbours;
mod outside;
mod resolver;
mod segment;
mod stand_ins;
pub mod tls;

use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use manifest::{Carrier, DNS_PORT, Direction, Party, Rules, Sighting, Tally, Verdict};
use smoltcp::wire::{ArpOperation, EthernetAddress, TcpControl};
use tainted::Tainted;

use callee::Stack;
use connection::{Connection, TCP};
use inspection::Inspection;
pub use lease::Settings;
use link::{Content, Link, Origin};
pub use link::{MAX_FRAME, Wire};
use outside::Outside;
use segment::Segment;
use stand_ins::StandIns;

/// What the Gate has allowed and refused.
#[derive(Default)]
pub struct Log {
    pub tally: Tally,
    pub refusals: u64,
}

impl Log {
    fn add(&mut self, verdict: Verdict, carrier: Carrier, peer: Party, port: u16) {
        self.refusals += u64::from(verdict == Verdict::Refused);
        self.tally.add(Sighting { verdict, direction: Direction::Out, carrier, peer, port }, 1);
    }
}

pub struct Gate<W> {
    stack: Stack<W>,
    rules: Rules,
    stand_ins: StandIns,
    outside: Outside,
    connections: Vec<Connection>,
    random: fn() -> u64,
    pub log: Log,
}

impl<W: Wire> Gate<W> {
    /// It allows nothing until it has rules.
    pub fn new(wire: W, mac: [u8; 6], settings: Settings, random: fn() -> u64) -> Self {
        let stack = Stack::new(Link::new(wire, EthernetAddress(mac), settings.mtu), random());
        let (rules, stand_ins, connections, log) = Default::default();
        Self {
            stack,
            rules,
            stand_ins,
            outside: Outside::new(settings, random),
            connections,
            random,
            log,
        }
    }

    pub fn wire(&mut self) -> &mut W {
        &mut self.stack.link.wire
    }

    /// Resets the connections that the new rules do not allow.
    pub fn set_rules(&mut self, rules: Rules) {
        self.connections.iter_mut().for_each(|connection| connection.review(&rules));
        self.stand_ins.follow(&rules);
        self.rules = rules;
    }

    /// Takes a frame. With `is_checked`, its checksum of TCP or UDP is known to be right.
    pub fn receive(&mut self, frame: Tainted<&[u8]>, is_checked: bool, now: Duration) {
        self.stack.now = now;
        let link = &mut self.stack.link;
        let Ok((origin, content)) = frame.validate(|it| link.read(it, is_checked).ok_or(())) else {
            return;
        };
        match (origin == Origin::Guest, content) {
            (true, Content::Arp(ArpOperation::Request, (_, asker), wanted)) => {
                link.stand_in(asker, wanted)
            }
            (true, Content::Udp(from, to, query)) if to.port() == DNS_PORT => {
                if let Some(answer) = self.answer(query) {
                    self.stack.link.send_to_guest(to, from, &answer);
                }
            }
            (true, Content::Tcp(segment)) => self.take_from_guest(segment),
            (false, Content::Arp(ArpOperation::Reply, (mac, address), _)) => {
                self.outside.neighbours.learn(address, mac, now)
            }
            (false, Content::Udp(from, to, data)) => {
                self.outside.take_datagram(from, to, data, now)
            }
            (false, Content::Tcp(segment)) => {
                if let Some(it) = self.connections.iter_mut().find(|it| it.is_own_call(&segment)) {
                    it.take_from_server(&mut self.stack, &segment, origin == Origin::Splice);
                }
            }
            _ => {}
        }
    }

    /// Does all that can be done now, and says when there is more even if no frame comes.
    pub fn poll(&mut self, now: Duration) -> Option<Duration> {
        let Self { stack, rules, outside, connections, log, .. } = self;
        stack.now = now;
        let due =
            connections.iter_mut().filter_map(|it| it.advance(stack, rules, outside, log)).min();
        connections.retain_mut(|connection| !connection.is_over(outside));
        due.filter(|_| stack.link.wire.has_room())
    }

    /// No query goes further than this, whatever it asks.
    fn answer(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        let Some(query) = dns::Query::parse(message) else {
            self.log.add(Verdict::Refused, Carrier::Dns, Party::Unknown, 0);
            return None;
        };
        let is_allowed = self.rules.mentions_name(&query.name);
        // Many programs ask for the name of an address by themselves.
        if is_allowed || ![".in-addr.arpa", ".ip6.arpa"].iter().any(|it| query.name.ends_with(it)) {
            let verdict = if is_allowed { Verdict::Allowed } else { Verdict::Refused };
            self.log.add(verdict, Carrier::Dns, Party::named(query.name.as_bytes()), 0);
        }
        Some(query.answer(is_allowed.then(|| self.stand_ins.address_of(&query.name))))
    }

    fn take_from_guest(&mut self, segment: Segment) {
        let opens = segment.tcp.control == TcpControl::Syn && segment.tcp.ack_number.is_none();
        if let Some(known) = self.connections.iter_mut().find(|it| it.call() == segment.call) {
            known.take_from_guest(&mut self.stack, &segment);
        } else if opens && let Some(connection) = self.accept(&segment) {
            self.connections.push(connection);
        } else {
            self.stack.link.refuse(&segment);
        }
    }

    fn accept(&mut self, syn: &Segment) -> Option<Connection> {
        let (address, port) = (*syn.call.to.ip(), syn.call.to.port());
        let (name, inspection) = (self.stand_ins.name_of(address), Inspection::on(port));
        let peer = name.map_or(Party::Address(address.into()), |it| Party::named(it.as_bytes()));
        // An earlier Gate may have given the address out. On the web's ports the name is said again.
        let is_allowed = match name {
            Some(name) => self.rules.allows_name(name, port),
            None => inspection.carrier().is_some() && self.rules.has_names_on(port),
        };
        if !is_allowed {
            self.log.add(Verdict::Refused, TCP, peer, port);
            return None;
        }
        let name = name.filter(|_| inspection.carrier().is_none()).map(String::from);
        let first = (self.random)() as u32;
        let connection = Connection::accept(syn, first, name, &self.connections, &self.stack);
        if connection.is_none() {
            self.log.add(Verdict::Unreachable, TCP, peer, port);
        }
        connection
    }
}
