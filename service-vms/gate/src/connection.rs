//! One of the guest's connections, and the Gate's own that carries it on.

mod relay;

use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;

use manifest::splice::{Splice, capped};
use manifest::{Carrier, Party, Rules, Verdict};
use smoltcp::socket::tcp::State;

use crate::Log;
use crate::callee::{Callee, Stack};
use crate::caller::Caller;
use crate::inspection::{Finding, Flaw, Inspection, MAX_HEAD};
use crate::link::{Hop, Wire};
use crate::outside::Outside;
use crate::segment::{Call, Segment};

pub const TCP: Carrier = Carrier::Ip(6);
/// How long the guest has to name a server, the resolver to find it, and its last address to answer.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long an address has to answer if there is another to try.
const FIRST_PATIENCE: Duration = Duration::from_secs(4);
/// How often a connection that waits for a resolver or a neighbour looks again.
const TICK: Duration = Duration::from_millis(250);

/// How often a guest is sent a reset that it does not answer.
const RESETS: u8 = 8;

/// How many connections get buffers of each size, in KiB. Each has one from the guest and one to the
/// server, so together they take 10 MiB. Three quarters of the smallest must hold [`MAX_HEAD`].
const TIERS: [(usize, usize); 3] = [(6, 192), (26, 64), (96, 24)];

enum Stage {
    /// The guest has yet to name its server.
    Reading,
    Resolving,
    /// The first of these addresses is being tried.
    Calling(Vec<Ipv4Addr>),
    Open,
    /// The guest is sent that many more resets.
    Reset(u8),
    /// Both ends have finished, and know it.
    Closed,
}

pub struct Connection {
    /// The Gate's own call, once it has been made.
    own: Option<(Call, Hop)>,
    name: String,
    stage: Stage,
    /// When that stage fails, unless it is open.
    deadline: Duration,
    /// When the guest is next asked whether it is there.
    next_probe: Duration,
    tier: usize,
    guest: Caller,
    server: Callee,
    /// The guest's number for the end of the server's stream.
    servers_end: Option<u32>,
    /// The splice that NetBack has been given, and whether it seems to have forgotten it.
    ordered: Option<Splice>,
    is_forgotten: bool,
    inspection: Inspection,
    /// How many more of the guest's bytes may go on.
    cleared: u64,
    /// How many were too few to read when it last tried.
    incomplete: usize,
}

impl Connection {
    /// `None` if the Gate is full. The Gate numbers its own SYN `first`. With no `name`, the stream
    /// must give one.
    pub fn accept(
        syn: &Segment,
        first: u32,
        name: Option<String>,
        others: &[Self],
        stack: &Stack<impl Wire>,
    ) -> Option<Self> {
        let in_use = |tier| others.iter().filter(|other| other.tier == tier).count();
        let tier = (0..TIERS.len()).find(|tier| in_use(*tier) < TIERS[*tier].0)?;
        let size = TIERS[tier].1 << 10;
        Some(Self {
            own: None,
            stage: if name.is_some() { Stage::Resolving } else { Stage::Reading },
            name: name.unwrap_or_default(),
            deadline: stack.now + PATIENCE,
            next_probe: stack.now,
            tier,
            guest: Caller::new(syn.call, &syn.tcp, first, size, stack.link.mtu)?,
            server: Callee::new(size)?,
            servers_end: None,
            ordered: None,
            is_forgotten: false,
            inspection: Inspection::on(syn.call.to.port()),
            cleared: 0,
            incomplete: 0,
        })
    }

    /// The guest's, to a stand-in.
    pub fn call(&self) -> Call {
        self.guest.call
    }

    pub fn is_own_call(&self, answer: &Segment) -> bool {
        self.own.is_some_and(|(call, _)| call == answer.call.back())
    }

    pub fn review(&mut self, rules: &Rules) {
        if !matches!(self.stage, Stage::Reading | Stage::Reset(_))
            && !rules.allows_name(&self.name, self.guest.call.to.port())
        {
            self.reset();
        }
    }

    fn reset(&mut self) {
        self.server.socket().abort();
        (self.stage, self.next_probe) = (Stage::Reset(RESETS), Duration::ZERO);
    }

    fn fail(&mut self, verdict: Verdict, log: &mut Log) {
        self.note(verdict, log);
        self.reset();
    }

    fn note(&self, verdict: Verdict, log: &mut Log) {
        let port = self.guest.call.to.port();
        let carrier = Inspection::on(port).carrier().unwrap_or(TCP);
        log.add(verdict, carrier, Party::named(self.name.as_bytes()), port);
    }

    /// Gives its port back if it is.
    pub fn is_over(&mut self, outside: &mut Outside) -> bool {
        let is_over = self.ordered.is_none()
            && match self.stage {
                Stage::Reset(left) => {
                    (left == 0 || self.guest.is_gone)
                        && (self.own.is_none() || self.server.is_over())
                }
                _ => matches!(self.stage, Stage::Closed),
            };
        if let (true, Some((call, _))) = (is_over, self.own) {
            outside.free_port(call.from.port());
        }
        is_over
    }

    /// Does all that can be done now, and says when there is more even if no frame comes.
    pub fn advance(
        &mut self,
        stack: &mut Stack<impl Wire>,
        rules: &Rules,
        outside: &mut Outside,
        log: &mut Log,
    ) -> Option<Duration> {
        let is_late = stack.now >= self.deadline;
        if !self.guest.is_established {
            if (is_late || self.guest.is_gone) && !matches!(self.stage, Stage::Reset(_)) {
                self.reset();
            }
        } else if let Stage::Reading = self.stage {
            self.inspect(rules, log);
            let has_left = self.guest.has_finished || self.guest.is_gone;
            match self.stage {
                Stage::Reading if self.cleared > 0 => {
                    self.enter(Stage::Resolving, stack.now + PATIENCE)
                }
                Stage::Reading if is_late || has_left => self.reset(),
                _ => {}
            }
        } else if let (Stage::Resolving, true) = (&self.stage, is_late) {
            self.fail(Verdict::Unresolved, log);
        }
        if let (Stage::Resolving, true) = (&self.stage, self.guest.is_established)
            && let Some(addresses) =
                outside.resolve(&mut stack.link, *self.guest.call.from.ip(), &self.name, stack.now)
        {
            self.try_next(addresses, Verdict::Unresolved, stack.now, log);
        }
        if let Stage::Calling(addresses) = &self.stage {
            self.dial(addresses.clone(), stack, outside, log);
        }
        if let Stage::Open = self.stage {
            self.copy(rules, log);
        }

        if let Some((call, hop)) = &mut self.own {
            *hop = outside
                .hop(&mut stack.link, *call.from.ip(), *call.to.ip(), stack.now)
                .unwrap_or(*hop);
        }
        let due = self.send(stack);
        let is_settled = matches!(self.stage, Stage::Open | Stage::Closed);
        Some(if is_settled { due } else { due.min(stack.now + TICK) })
    }

    fn enter(&mut self, stage: Stage, deadline: Duration) {
        (self.stage, self.deadline) = (stage, deadline);
    }

    fn try_next(
        &mut self,
        addresses: Vec<Ipv4Addr>,
        failure: Verdict,
        now: Duration,
        log: &mut Log,
    ) {
        match addresses.len() {
            0 => self.fail(failure, log),
            1 => self.enter(Stage::Calling(addresses), now + PATIENCE),
            _ => self.enter(Stage::Calling(addresses), now + FIRST_PATIENCE),
        }
    }

    fn dial(
        &mut self,
        mut addresses: Vec<Ipv4Addr>,
        stack: &mut Stack<impl Wire>,
        outside: &mut Outside,
        log: &mut Log,
    ) {
        let socket = self.server.socket();
        let is_calling = matches!(socket.state(), State::SynSent | State::SynReceived);
        if self.own.is_some() && !is_calling && socket.is_open() {
            self.stage = Stage::Open;
            return self.note(Verdict::Allowed, log);
        }
        if self.own.is_some() && !is_calling || stack.now >= self.deadline {
            socket.abort();
            self.own.take().into_iter().for_each(|(call, _)| outside.free_port(call.from.port()));
            addresses.remove(0);
            return self.try_next(addresses, Verdict::Unreachable, stack.now, log);
        }
        let (own, server) = (*self.guest.call.from.ip(), addresses[0]);
        if self.own.is_none()
            && let Some(hop) = outside.hop(&mut stack.link, own, server, stack.now)
        {
            let from = SocketAddrV4::new(own, outside.take_port());
            let call = Call { from, to: SocketAddrV4::new(server, self.guest.call.to.port()) };
            // A socket that refuses stays closed, which counts as no answer.
            let _ = socket.connect(stack.interface.context(), call.to, call.from);
            self.own = Some((call, hop));
            let (stamp, shift) = (&mut self.server.stamp, self.guest.shift.unwrap_or(0));
            (stamp.segment_size, stamp.shift) = (self.guest.segment_size, shift);
            stamp.latest = (0, capped(u32::from(self.guest.window) << shift));
        }
    }

    /// Clears more of what the guest has sent, if all that was cleared has gone on.
    fn inspect(&mut self, rules: &Rules, log: &mut Log) {
        let waiting = self.guest.stream.len().min(MAX_HEAD);
        if self.cleared > 0 || waiting == self.incomplete {
            return;
        }
        let mut stream = vec![0; waiting];
        let _ = self.guest.stream.read_allocated(0, &mut stream);
        let (port, carrier) = (self.guest.call.to.port(), self.inspection.carrier().unwrap_or(TCP));
        let is_allowed =
            |name: &[u8]| str::from_utf8(name).is_ok_and(|it| rules.allows_name(it, port));
        let refused = match self.inspection.read(&stream) {
            Err(Flaw::Incomplete) => return self.incomplete = waiting,
            Err(Flaw::Malformed) => Party::Unknown,
            Ok(Finding { name: Some(name), .. }) if !is_allowed(&name) => Party::named(&name),
            Ok(Finding { bytes, name }) => {
                if let (Stage::Reading, Some(name)) = (&self.stage, name) {
                    self.name = String::from_utf8_lossy(&name).into();
                }
                return (self.cleared, self.incomplete) = (bytes, 0);
            }
        };
        log.add(Verdict::Refused, carrier, refused, port);
        self.reset();
    }

    /// Moves the bytes that are cleared, and then the end of the stream. A reset is passed on as a
    /// reset, so that nobody takes a stream that was cut short for a whole one.
    fn copy(&mut self, rules: &Rules, log: &mut Log) {
        loop {
            self.inspect(rules, log);
            let (server, most) =
                (self.server.socket(), self.cleared.try_into().unwrap_or(usize::MAX));
            let (moved, ()) = self.guest.stream.dequeue_many_with(|bytes| {
                (server.send_slice(&bytes[..bytes.len().min(most)]).unwrap_or(0), ())
            });
            self.cleared -= moved as u64;
            if moved == 0 {
                break;
            }
        }
        let Caller { stream, has_finished, is_gone, .. } = &mut self.guest;
        // What the guest has left unfinished goes nowhere.
        if self.incomplete > 0 && (*has_finished || *is_gone) {
            stream.clear();
            self.incomplete = 0;
        }
        let server = self.server.socket();
        if stream.is_empty() && *has_finished {
            server.close();
        }
        let is_acked = server.send_queue() == 0 && server.state() != State::FinWait1;
        if stream.is_empty() && *is_gone && is_acked {
            self.reset();
        }
    }
}
