//! The Toolstack's end of a Mover's channel. A Mover reads streams that anybody may have made, so
//! all that comes from it is bounded.

use std::sync::Arc;
use std::time::{Duration, Instant};

use linux_agent::{EventChannel, SharedPages};
use mover_protocol::{self as protocol, Answer, Outcome, Purpose, Request};
use xen_abi::{DomId, Errno};
use xoar_guests::domain::{Domain, is_live};
use xoar_guests::{Guests, MoverVm, PATIENCE};

use super::error::Error;
use crate::error::Result;
use crate::vm::Vm;

/// How often a Mover is looked at while it starts, and while it works.
const STARTING: Duration = Duration::from_millis(5);
const WORKING: Duration = Duration::from_secs(1);

/// The pages come first, so that they are unmapped before the VM is destroyed.
pub struct Mover {
    pages: SharedPages,
    port: EventChannel,
    vm: Arc<Vm>,
    pub domain: Domain,
    _owned: Option<MoverVm>,
}

impl Mover {
    pub fn build(
        vm: &Arc<Vm>,
        guests: &Guests,
        memory_mib: u32,
        is_incoming: bool,
    ) -> Result<Self> {
        let owned = guests.build_mover(memory_mib, is_incoming)?;
        Self::start(vm, owned.domain).map(|mover| Self { _owned: Some(owned), ..mover })
    }

    /// Starts a Mover that somebody else destroys.
    pub fn start(vm: &Arc<Vm>, domain: Domain) -> Result<Self> {
        vm.xen().unpause(domain.id)?;
        let (references, deadline) =
            (Vec::from_iter(protocol::grant_references()), Instant::now() + PATIENCE);
        // It grants the last page last.
        while SharedPages::map(domain.id, &references[references.len() - 1..]).is_err() {
            require_alive(vm, domain, deadline)?;
            std::thread::sleep(STARTING);
        }
        let pages = SharedPages::map(domain.id, &references)?;
        let port = EventChannel::bind(domain.id, pages.load_u32(protocol::PORT).token())?;
        Ok(Self { pages, port, vm: vm.clone(), domain, _owned: None })
    }

    /// Lets an outgoing Mover read a VM, until either of them ends.
    pub fn attach(&self, id: DomId) -> Result<()> {
        self.vm.xen().attach(id, self.domain.id).map_err(|errno| match errno {
            Errno::EBUSY => Error::Busy.into(),
            _ => errno.into(),
        })
    }

    /// Begins to send the VM that is attached, and returns the length of a capture.
    pub fn send(&self, id: DomId, purpose: Purpose, config: &str) -> Result<Option<u64>> {
        match self.ask(Request::Send(id, purpose), config.as_bytes())? {
            Answer::Sending { bytes, .. } => Ok(bytes),
            _ => Err(Error::MoverFailed.into()),
        }
    }

    /// Returns the stream's next bytes, or `None` at the end of a round or a capture.
    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        self.ask(Request::Read, &[])?;
        Ok(Some(self.window()?).filter(|bytes| !bytes.is_empty()))
    }

    pub fn ask(&self, request: Request, input: &[u8]) -> Result<Answer> {
        let Self { pages, port, .. } = self;
        if input.len() > protocol::WINDOW_SIZE {
            return Err(Error::UnknownConfig.into());
        }
        pages.write(protocol::MESSAGE, &protocol::encode(&request));
        pages.write(protocol::WINDOW, input);
        pages.store_u32(protocol::FILLED, input.len() as u32);
        let number = pages.load_u32(protocol::POSTED).token().wrapping_add(1);
        pages.store_u32(protocol::POSTED, number);
        port.notify()?;
        let deadline = Instant::now() + PATIENCE;
        while !pages.load_u32(protocol::ANSWERED).is(number) {
            if !port.wait(Some(WORKING))? || Instant::now() >= deadline {
                require_alive(&self.vm, self.domain, deadline)?;
            }
        }
        let message = &mut [0; protocol::MESSAGE_SIZE];
        let message = pages.read_into(protocol::MESSAGE, message);
        let outcome: Outcome =
            message.validate(|it| protocol::decode(it).ok_or(Error::MoverFailed))?;
        Ok(outcome.map_err(Error::from)?)
    }

    /// Returns the bytes of the last answer.
    pub fn window(&self) -> Result<Vec<u8>> {
        let filled = self.pages.load_u32(protocol::FILLED).at_most(protocol::WINDOW_SIZE as u32);
        let mut bytes = vec![0; filled.ok_or(Error::MoverFailed)? as usize];
        self.pages.read_into(protocol::WINDOW, &mut bytes).opaque();
        Ok(bytes)
    }
}

fn require_alive(vm: &Vm, domain: Domain, deadline: Instant) -> Result<()> {
    let is_alive = vm.hypervisor().find(domain)?.as_ref().is_some_and(is_live);
    if is_alive && Instant::now() < deadline { Ok(()) } else { Err(Error::MoverFailed.into()) }
}
