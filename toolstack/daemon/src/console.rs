//! Guests' consoles and service VMs' logs, through the Console. Their text is passed on unread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use console_protocol::{ACTIVITY, Client, MAX_READ};
use xen_abi::DomId;
use xoar_api::{ConsoleChunk, ConsoleQuery, ConsoleType, InputQuery};

use crate::Toolstack;
use crate::channel::{Channel, Shared};
use crate::error::{Error, Result, refusal};
use crate::followers::Followers;
use crate::sync::{Monitor, poll_deadline};

/// How long a guest may leave its input unread.
const INPUT_PATIENCE: Duration = Duration::from_secs(30);

pub struct Console {
    client: Monitor<Client<Channel>>,
    shared: Arc<Shared>,
    followers: Followers,
}

impl From<console_protocol::Error<Error>> for Error {
    fn from(error: console_protocol::Error<Error>) -> Self {
        match error {
            console_protocol::Error::Unknown => refusal!(NotFound, "{error}"),
            console_protocol::Error::Silent => refusal!(Timeout, "{error}"),
            _ => refusal!(Internal, "{error}"),
        }
    }
}

impl Console {
    pub fn open(domid: DomId, slot: u8) -> Result<Self> {
        let references = console_protocol::grant_references(slot.into());
        let channel = Channel::open(domid, &references, console_protocol::OPEN)?;
        let (shared, followers) = (channel.shared.clone(), Followers::default());
        Ok(Self { shared, client: Monitor::new(Client::new(channel)), followers })
    }

    fn activity(&self) -> u32 {
        self.shared.pages.load_u32(ACTIVITY).opaque()
    }

    /// Wakes the readers whose VMs have written or ended, for good.
    pub fn wake_followers(&self) -> ! {
        loop {
            let before = self.activity();
            self.followers
                .refresh(|serial| self.client.lock().read(serial, u64::MAX, &mut []).ok());
            drop(self.shared.events.lock_when(|_| self.activity() != before));
        }
    }

    /// What there is from `offset` on. It waits until `deadline` for there to be something.
    fn read(&self, serial: u64, offset: u64, deadline: Instant) -> Result<ConsoleChunk> {
        let follower = self.followers.follow(serial);
        loop {
            let (seen, mut client) = (follower.changes(), self.client.lock());
            let mut data = vec![0; MAX_READ];
            let output = client.read(serial, offset, &mut data)?;
            data.truncate(output.length);
            data.shrink_to_fit();
            drop(client);
            if output.length > 0 || output.ended || !follower.wait(seen, deadline) {
                return Ok(ConsoleChunk {
                    serial,
                    offset: output.position,
                    data,
                    ended: output.ended,
                    restarting_from: None,
                });
            }
        }
    }

    fn length(&self, serial: u64) -> Result<u64> {
        Ok(self.client.lock().read(serial, u64::MAX, &mut [])?.total)
    }

    /// All that the Console has kept of a VM's output.
    pub fn history(&self, serial: u64) -> Result<Vec<u8>> {
        let end = self.length(serial)?;
        let (mut text, mut offset) = (Vec::new(), 0);
        while offset < end {
            let chunk = self.read(serial, offset, Instant::now())?;
            offset = if chunk.data.is_empty() { end } else { chunk.next_offset() };
            text.extend(chunk.data);
        }
        Ok(text)
    }
}

impl Toolstack {
    fn require_console(&self) -> Result<&Console> {
        let missing = || refusal!(Unsupported, "this host has no Console; add one to its folder");
        self.console.as_ref().ok_or_else(missing)
    }

    /// Has the Console keep a guest's output from its first byte.
    pub fn attach_console(&self, serial: u64) -> Result<()> {
        match self.console.as_ref().map(|console| console.client.lock().attach(serial)) {
            Some(Err(console_protocol::Error::Unknown)) => Err(refusal!(
                Exhausted,
                "the Console has no room for another VM; stop a guest, or leave the Console out \
                 of the host's folder"
            )),
            attached => Ok(attached.unwrap_or(Ok(()))?),
        }
    }

    /// How many bytes a run has written to its usual console.
    pub fn console_length(&self, run: u64) -> Result<u64> {
        let holder = self.console_holder(run, None)?;
        self.console.as_ref().map_or(Ok(0), |console| console.length(holder))
    }

    pub fn read_console(&self, guest: &str, query: ConsoleQuery) -> Result<ConsoleChunk> {
        let console = self.require_console()?;
        let serial = match query.serial {
            Some(serial) => serial,
            None if query.previous => self.previous_run_of(guest)?,
            None => self.run_of(guest).or_else(|e| console.client.lock().find(guest).or(Err(e)))?,
        };
        // Before the wait, in which the run may go.
        let restarting_from = self.ledger.lock().restarting_from(serial);
        let holder = self.console_holder(serial, query.kind)?;
        let chunk = console.read(holder, query.offset, poll_deadline(query.wait_ms))?;
        Ok(ConsoleChunk { serial, restarting_from, ..chunk })
    }

    /// Whose console a run's is: a serial port is that of its QemuVM.
    fn console_holder(&self, run: u64, kind: Option<ConsoleType>) -> Result<u64> {
        match (kind, self.ledger.lock().serial_port(run)) {
            (Some(ConsoleType::Pv), _) | (None, None) => Ok(run),
            (_, Some(qemu)) => Ok(qemu),
            (_, None) => Err(refusal!(NotFound, "the guest has no serial port; use the type pv")),
        }
    }

    pub fn write_console(&self, guest: &str, query: InputQuery, mut input: &[u8]) -> Result<()> {
        let console = self.require_console()?;
        let run = query.serial.map_or_else(|| self.guest(guest).map(|it| it.serial), Ok)?;
        // The Console would also let this Toolstack type to a service VM, or to itself.
        if !self.ledger.lock().records.contains_key(&run) {
            return Err(refusal!(NotFound, "that run of `{guest}` has ended"));
        }
        let serial = self.console_holder(run, query.kind)?;
        let deadline = Instant::now() + INPUT_PATIENCE;
        loop {
            input = &input[console.client.lock().write(serial, input)?..];
            if input.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return Err(refusal!(Timeout, "{guest} does not read its console"));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
