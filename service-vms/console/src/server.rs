//! Takes the Console's events, and answers the Toolstacks. Trusts none of them: which one asks
//! follows from the channel, never from the request.

use alloc::string::String;
use alloc::vec::Vec;

use console_protocol::{self as protocol, Reply, Request, operation, status};
use xen_abi::{Class, Errno, Info};
use zerocopy::{FromBytes, IntoBytes};

use crate::consoles::Consoles;
use crate::keyboard::Keyboard;
use crate::machine::{Link, Machine};
use crate::ring;

struct Channel<L> {
    toolstack: Info,
    link: L,
    answered: u32,
    activity: u32,
}

/// The whole Console, driven by its events.
pub struct Server<M: Machine> {
    machine: M,
    channels: Vec<Channel<M::Link>>,
    consoles: Consoles<M::Link>,
    keyboard: Keyboard,
}

impl<M: Machine> Server<M> {
    /// Opens a channel for each Toolstack. They all exist before the Console first runs.
    /// `heap` is the memory that the Console may use, in bytes, from which its limits follow.
    pub fn start(machine: M, heap: usize) -> Result<Self, Errno> {
        let (mut channels, mut consoles) = (Vec::new(), Consoles::new(heap));
        for domain in machine.domains() {
            let toolstack = domain?;
            consoles.follow(&machine, toolstack.domid);
            if toolstack.class() == Class::Toolstack {
                let references = protocol::grant_references(channels.len());
                let link = machine.offer(toolstack.domid, &references)?;
                link.pages().store(protocol::PORT, link.port());
                link.pages().store(protocol::MAGIC, protocol::OPEN);
                channels.push(Channel { toolstack, link, answered: 0, activity: 0 });
            }
        }
        Ok(Self { machine, channels, consoles, keyboard: Keyboard::default() })
    }

    pub fn on_domains_changed(&mut self) {
        self.consoles.follow_changes(&self.machine);
        self.wake_watchers();
    }

    /// Passes the lines that `keys` complete to the host's Toolstack.
    pub fn on_serial_input(&mut self, keys: &[u8]) {
        let host = self.channels.iter().map(|channel| &channel.toolstack).find(|vm| vm.is_host());
        let mut echo = String::new();
        for &key in keys {
            let Some(line) = self.keyboard.press(key, &mut echo) else { continue };
            let console = host.and_then(|host| self.consoles.open(host, host.serial));
            // Half a line could be another command.
            match console.and_then(|console| console.ring.as_ref()) {
                Some(ring) if ring::room(ring) >= line.len() => {
                    _ = ring::feed(ring, line.as_bytes())
                }
                _ => echo += "(console) the host's Toolstack takes no commands now\r\n",
            }
        }
        self.machine.write_serial(&echo);
    }

    /// Gives one turn to each client that sent an event.
    pub fn poll(&mut self) {
        self.consoles.poll(&self.machine);
        (0..self.channels.len()).for_each(|slot| self.serve(slot));
        self.wake_watchers();
    }

    fn wake_watchers(&mut self) {
        while let Some(slot) = self.consoles.to_wake.pop_first() {
            let channel = &mut self.channels[slot];
            channel.activity = channel.activity.wrapping_add(1);
            channel.link.pages().store(protocol::ACTIVITY, channel.activity);
            channel.link.notify();
        }
    }

    fn serve(&mut self, slot: usize) {
        let channel = &mut self.channels[slot];
        if !channel.link.take_event() {
            return;
        }
        let asked = channel.link.pages().load(protocol::ASKED).token();
        if asked == channel.answered {
            return;
        }
        channel.answered = asked;
        let mut bytes = [0; size_of::<Request>()];
        let request =
            channel.link.pages().read(protocol::REQUEST, &mut bytes).validate(well_formed);
        let reply = request
            .and_then(|request| self.answer(slot, request).ok_or(status::UNKNOWN))
            .unwrap_or_else(|status| Reply { status, ..Reply::default() });

        let link = &self.channels[slot].link;
        link.pages().write(protocol::REPLY, reply.as_bytes());
        link.pages().store(protocol::ANSWERED, asked);
        link.notify();
    }

    fn answer(&mut self, slot: usize, request: Request) -> Option<Reply> {
        let Channel { toolstack, link, .. } = &self.channels[slot];
        let consoles = &mut self.consoles;
        let mut input = [0; protocol::MAX_WRITE];
        let length = if request.operation == operation::READ { 0 } else { request.length as usize };
        let input = link.pages().read(protocol::INPUT, &mut input[..length]);
        // A request can overtake Xen's word of a new VM.
        if consoles.open(toolstack, request.serial).is_none() {
            consoles.follow_changes(&self.machine);
        }
        let serial = match request.operation {
            operation::FIND => {
                input.validate(|name| consoles.find(toolstack, name).ok_or(())).ok()?
            }
            _ => request.serial,
        };
        consoles.open(toolstack, serial)?;
        // The last words of a VM that crashed may have come with no event.
        consoles.drain(&self.machine, serial);

        let mut reply = Reply { serial, total: consoles.history.total(serial), ..Reply::default() };
        if request.operation == operation::READ {
            let (position, pieces) =
                consoles.history.read(serial, request.position, request.length as usize);
            reply.position = position;
            for piece in pieces {
                link.pages().write(protocol::OUTPUT + reply.length as usize, piece);
                reply.length += piece.len() as u32;
            }
        }
        let console = consoles.open(toolstack, serial)?;
        match (&console.ring, request.operation) {
            (None, _) => reply.status = status::ENDED,
            (Some(ring), operation::WRITE) => {
                reply.length = ring::feed(ring, input.opaque()) as u32
            }
            (Some(_), operation::READ)
                if reply.position + u64::from(reply.length) == reply.total =>
            {
                console.watchers.insert(slot);
            }
            _ => {}
        }
        Some(reply)
    }
}

fn well_formed(bytes: &[u8]) -> Result<Request, u32> {
    let request = Request::read_from_bytes(bytes).map_err(|_| status::MALFORMED)?;
    match (request.operation, request.length as usize) {
        (operation::READ, ..=protocol::MAX_READ)
        | (operation::WRITE | operation::FIND, ..=protocol::MAX_WRITE) => Ok(request),
        _ => Err(status::MALFORMED),
    }
}
