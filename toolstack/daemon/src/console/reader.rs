//! Guests' consoles and service VMs' logs, through the Console. Their text is passed on unread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use console_protocol::{ACTIVITY, Client, MAX_READ};
use xen_abi::Class;
use xoar_api::{ConsoleChunk, ConsoleQuery, InputQuery};
use xoar_guests::domain::Domain;
use xoar_guests::sync::{Monitor, poll_deadline};
use xoar_guests::{Guests, host};

use super::followers::Followers;
use crate::channel::{Channel, Shared};
use crate::error::{Error, Result};
use crate::vm::Vm;

/// How long a guest may leave its input unread.
const INPUT_PATIENCE: Duration = Duration::from_secs(30);

/// It holds nothing on a host that has no Console.
pub struct Console(Option<Connection>);

struct Connection {
    client: Monitor<Client<Channel>>,
    shared: Arc<Shared>,
    followers: Followers,
}

impl Console {
    pub fn open(vm: &Vm) -> Result<Self> {
        let Some(id) = vm.linked(Class::Console) else { return Ok(Self(None)) };
        let references = console_protocol::grant_references(vm.settings().slot.into());
        let channel = Channel::open(id, &references, console_protocol::OPEN)?;
        let (shared, followers) = (channel.shared.clone(), Followers::default());
        Ok(Self(Some(Connection { shared, client: Monitor::new(Client::new(channel)), followers })))
    }

    /// Wakes the readers whose VMs have written or ended. It returns only if there is no Console.
    pub fn wake_followers(&self) {
        if let Some(console) = &self.0 {
            console.wake_followers();
        }
    }

    pub fn read_guest(
        &self,
        guests: &Guests,
        guest: &str,
        query: ConsoleQuery,
    ) -> Result<ConsoleChunk> {
        let console = self.0.as_ref().ok_or(Error::NoConsole)?;
        let serial = match query.serial {
            Some(serial) => serial,
            None if query.previous => guests.previous_run(guest)?,
            None => (guests.private_run(guest))
                .unwrap_or_else(|| guests.latest_run(guest))
                .or_else(|it| console.client.lock().find(guest).or(Err(it)))?,
        };
        // This is asked before the wait, in which the run may go.
        let run = guests.console(serial, query.kind)?;
        let chunk = console.read(run.writer, query.offset, poll_deadline(query.wait_ms))?;
        Ok(ConsoleChunk { serial, restarting_from: run.restarting_from, ..chunk })
    }

    pub fn write_guest(
        &self,
        guests: &Guests,
        guest: &str,
        query: InputQuery,
        mut input: &[u8],
    ) -> Result<()> {
        let console = self.0.as_ref().ok_or(Error::NoConsole)?;
        let private = guests.private_run(guest).transpose()?;
        let serial = query.serial.or(private);
        let serial = serial.map_or_else(|| guests.describe(guest).map(|it| it.serial), Ok)?;
        // The Console would also let this Toolstack type to a service VM, or to itself.
        if private != Some(serial) && !guests.console(serial, None)?.is_current {
            return Err(Error::RunEnded(guest.into()));
        }
        let writer = guests.console(serial, query.kind)?.writer;
        let deadline = Instant::now() + INPUT_PATIENCE;
        loop {
            input = &input[console.client.lock().write(writer, input)?..];
            if input.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return Err(Error::ConsoleUnread(guest.into()));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl host::Console for Console {
    fn attach(&self, domain: Domain) -> xoar_guests::Result<()> {
        match self.0.as_ref().map(|console| console.client.lock().attach(domain.serial)) {
            Some(Err(console_protocol::Error::Unknown)) => Err(Error::ConsoleFull.into()),
            Some(Err(error)) => Err(Error::Console(error).into()),
            Some(Ok(())) | None => Ok(()),
        }
    }

    fn length(&self, domain: Domain) -> xoar_guests::Result<u64> {
        Ok(self.0.as_ref().map_or(Ok(0), |console| console.length(domain.serial))?)
    }

    fn history(&self, domain: Domain) -> xoar_guests::Result<Vec<u8>> {
        Ok(self.0.as_ref().map_or(Ok(Vec::new()), |console| console.history(domain.serial))?)
    }
}

impl Connection {
    fn activity(&self) -> u32 {
        self.shared.pages.load_u32(ACTIVITY).token()
    }

    fn wake_followers(&self) -> ! {
        loop {
            let before = self.activity();
            self.followers
                .refresh(|serial| self.client.lock().read(serial, u64::MAX, &mut []).ok());
            drop(self.shared.events.lock_when(|_| self.activity() != before));
        }
    }

    /// Returns what there is from `offset` on. It waits until `deadline` for there to be something.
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

    fn history(&self, serial: u64) -> Result<Vec<u8>> {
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
