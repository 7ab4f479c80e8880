//! One of the guest's connections, and the Gate's own that carries it on.

use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;

use manifest::{Carrier, Party, Rules, Verdict};
use smoltcp::socket::tcp::{CongestionControl, RecvError, Socket, State};

use crate::Log;
use crate::end::{End, Stack};
use crate::inspection::{Finding, Flaw, Inspection, MAX_HEAD};
use crate::link::{Hop, Segment, Wire};
use crate::outside::Outside;

pub const TCP: Carrier = Carrier::Ip(6);
/// How long the guest has to name a server, the resolver to find it, and its last address to answer.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long an address has to answer if there is another to try.
const FIRST_PATIENCE: Duration = Duration::from_secs(4);
/// How often a connection that waits for a resolver or a neighbour looks again.
const TICK: Duration = Duration::from_millis(250);

/// How many connections get buffers of each size, in KiB: from the server, to the guest, from the
/// guest and to the server. Together they take 11 MiB.
const TIERS: [(usize, [usize; 4]); 3] =
    [(6, [256, 128, 64, 128]), (26, [64, 16, 16, 16]), (96, [16, 8, 16, 8])];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
}

enum Stage {
    /// The guest has yet to name its server.
    Reading,
    Resolving,
    /// The first of these addresses is being tried.
    Calling(Vec<Ipv4Addr>),
    Open,
    Reset,
}

pub struct Connection {
    /// The guest's, to a stand-in.
    pub call: Call,
    /// The Gate's own, once it has been made.
    own: Option<(Call, Hop)>,
    name: String,
    stage: Stage,
    /// When that stage fails, unless it is open.
    deadline: Duration,
    tier: usize,
    guest: End,
    server: End,
    inspection: Inspection,
    /// How many more of the guest's bytes may go on.
    cleared: u64,
    /// How many were too few to read when it last tried.
    incomplete: usize,
}

impl Connection {
    /// `None` if the Gate is full. With no `name`, the stream must give one.
    pub fn accept(
        call: Call,
        name: Option<String>,
        inspection: Inspection,
        others: &[Self],
        now: Duration,
    ) -> Option<Self> {
        let in_use = |tier| others.iter().filter(|other| other.tier == tier).count();
        let tier = (0..TIERS.len()).find(|tier| in_use(*tier) < TIERS[*tier].0)?;
        let [from_server, to_guest, from_guest, to_server] = TIERS[tier].1.map(|kib| kib << 10);
        let (mut guest, mut server) =
            (End::new(from_guest, to_guest)?, End::new(from_server, to_server)?);
        guest.socket().set_congestion_control(CongestionControl::None);
        server.socket().set_congestion_control(CongestionControl::Reno);
        guest.socket().listen(call.to).ok()?;
        let stage = if name.is_some() { Stage::Resolving } else { Stage::Reading };
        let (name, deadline) = (name.unwrap_or_default(), now + PATIENCE);
        Some(Self {
            call,
            own: None,
            name,
            stage,
            deadline,
            tier,
            guest,
            server,
            inspection,
            cleared: 0,
            incomplete: 0,
        })
    }

    pub fn is_own_call(&self, answer: &Segment) -> bool {
        self.own.is_some_and(|(call, _)| call == Call { from: answer.to, to: answer.from })
    }

    pub fn take_from_guest(&mut self, stack: &mut Stack<impl Wire>, packet: &[u8]) {
        self.guest.take(stack, stack.link.inward(), packet);
    }

    pub fn take_from_server(&mut self, stack: &mut Stack<impl Wire>, packet: &[u8]) {
        self.own.into_iter().for_each(|(_, hop)| self.server.take(stack, hop, packet));
    }

    pub fn review(&mut self, rules: &Rules) {
        if !matches!(self.stage, Stage::Reading)
            && !rules.allows_name(&self.name, self.call.to.port())
        {
            self.reset();
        }
    }

    fn reset(&mut self) {
        self.guest.socket().abort();
        self.server.socket().abort();
        self.stage = Stage::Reset;
    }

    fn fail(&mut self, verdict: Verdict, log: &mut Log) {
        self.note(verdict, log);
        self.reset();
    }

    fn note(&self, verdict: Verdict, log: &mut Log) {
        let port = self.call.to.port();
        let carrier = Inspection::on(port).carrier().unwrap_or(TCP);
        log.add(verdict, carrier, Party::named(self.name.as_bytes()), port);
    }

    fn ends_over(&self) -> [bool; 2] {
        [self.guest.is_over(), self.own.is_none() || self.server.is_over()]
    }

    /// Gives its port back if it is.
    pub fn is_over(&self, outside: &mut Outside) -> bool {
        let is_over = self.ends_over() == [true; 2];
        self.own
            .iter()
            .filter(|_| is_over)
            .for_each(|(call, _)| outside.free_port(call.from.port()));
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
        if let Stage::Reading = self.stage {
            self.inspect(rules, log);
            let has_left =
                !matches!(self.guest.socket().state(), State::SynReceived | State::Established);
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
        if let Stage::Resolving = self.stage
            && let Some(addresses) =
                outside.resolve(&mut stack.link, *self.call.from.ip(), &self.name, stack.now)
        {
            self.try_next(addresses, Verdict::Unresolved, stack.now, log);
        }
        if let Stage::Calling(addresses) = &self.stage {
            self.dial(addresses.clone(), stack, outside, log);
        }
        if matches!(self.stage, Stage::Open) && self.guest.socket().state() != State::SynReceived {
            self.copy(rules, log);
        }

        if let Some((call, hop)) = &mut self.own {
            *hop = outside
                .hop(&mut stack.link, *call.from.ip(), *call.to.ip(), stack.now)
                .unwrap_or(*hop);
        }
        let server = self.own.and_then(|(_, hop)| self.server.poll(stack, hop));
        let guest = self.guest.poll(stack, stack.link.inward());
        // A socket that has timed out just now has its other side reset at the next look.
        let is_settled = match self.stage {
            Stage::Open => self.ends_over() == [false; 2],
            _ => matches!(self.stage, Stage::Reset),
        };
        [server, guest, (!is_settled).then_some(stack.now + TICK)].into_iter().flatten().min()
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
        if self.own.is_some() && !is_calling && (socket.is_open() || socket.can_recv()) {
            self.stage = Stage::Open;
            return self.note(Verdict::Allowed, log);
        }
        if self.own.is_some() && !is_calling || stack.now >= self.deadline {
            socket.abort();
            self.own.take().into_iter().for_each(|(call, _)| outside.free_port(call.from.port()));
            addresses.remove(0);
            return self.try_next(addresses, Verdict::Unreachable, stack.now, log);
        }
        let (own, server) = (*self.call.from.ip(), addresses[0]);
        if self.own.is_none()
            && let Some(hop) = outside.hop(&mut stack.link, own, server, stack.now)
        {
            let from = SocketAddrV4::new(own, outside.take_port());
            let call = Call { from, to: SocketAddrV4::new(server, self.call.to.port()) };
            // A socket that refuses stays closed, which counts as no answer.
            let _ = socket.connect(stack.interface.context(), call.to, call.from);
            self.own = Some((call, hop));
        }
    }

    /// Clears more of what the guest has sent, if all that was cleared has gone on.
    fn inspect(&mut self, rules: &Rules, log: &mut Log) {
        let waiting = self.guest.socket().recv_queue().min(MAX_HEAD);
        if self.cleared > 0 || waiting == self.incomplete {
            return;
        }
        let mut stream = vec![0; waiting];
        let _ = self.guest.socket().peek_slice(&mut stream);
        let (port, carrier) = (self.call.to.port(), self.inspection.carrier().unwrap_or(TCP));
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

    fn copy(&mut self, rules: &Rules, log: &mut Log) {
        loop {
            self.inspect(rules, log);
            let moved = pass(self.guest.socket(), self.server.socket(), self.cleared);
            self.cleared -= moved;
            if moved == 0 {
                break;
            }
        }
        while pass(self.server.socket(), self.guest.socket(), u64::MAX) > 0 {}
        let guest = self.guest.socket();
        // What the guest has left unfinished goes nowhere.
        if self.incomplete > 0
            && !matches!(guest.state(), State::Established | State::FinWait1 | State::FinWait2)
        {
            while guest.recv(|bytes| (bytes.len(), bytes.len())).is_ok_and(|dropped| dropped > 0) {}
            self.incomplete = 0;
            pass(guest, self.server.socket(), 0);
        }
    }
}

/// Moves up to `most` bytes, or else the end of the stream. A reset is passed on as a reset, so that
/// nobody takes a stream that was cut short for a whole one.
fn pass(from: &mut Socket, to: &mut Socket, most: u64) -> u64 {
    let moved = from.recv(|bytes| {
        let most = bytes.len().min(most.try_into().unwrap_or(usize::MAX));
        let sent = to.send_slice(&bytes[..most]);
        (sent.unwrap_or(0), sent.map_err(|_| bytes.is_empty()))
    });
    match moved {
        Ok(Ok(moved)) => return moved as u64,
        Ok(Err(false)) => from.abort(),
        Err(RecvError::Finished) => to.close(),
        Err(RecvError::InvalidState) if to.send_queue() == 0 => to.abort(),
        Ok(Err(true)) | Err(RecvError::InvalidState) => {}
    }
    0
}
