//! Feeds images to the Builder, which is trusted to check them and to make the domain.

use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::Context;
use builder_protocol::{Client, ClientError, Content, Guest, Part, Request, WINDOW_SIZE};
use xen_abi::{Class, DomId};
use xoar_guests::host::{self, Image, Payload};
use xoar_guests::sync::Monitor;

use crate::channel::Channel;
use crate::error::{Error, Result, is_about_kernel};
use crate::vm::Vm;

pub struct Builder {
    id: DomId,
    client: Monitor<Client<Channel>>,
    /// Whether a build may still be open from before the Toolstack's restart.
    is_stale: AtomicBool,
}

/// The sole use of the Builder, until it is dropped.
pub struct Turn<'a>(MutexGuard<'a, Client<Channel>>);

impl Builder {
    pub fn open(vm: &Vm) -> Result<Self> {
        let id = vm.linked(Class::Builder).context("this Toolstack is linked to no Builder")?;
        let references =
            Vec::from_iter(builder_protocol::grant_references(vm.settings().slot.into()));
        let channel = Channel::open(id, &references, builder_protocol::OPEN)?;
        Ok(Self { id, client: Monitor::new(Client(channel)), is_stale: (vm.restarts() > 0).into() })
    }

    pub fn id(&self) -> DomId {
        self.id
    }

    /// Waits until the Builder is free.
    pub fn take_turn(&self) -> Result<Turn<'_>> {
        let mut client = self.client.lock();
        if self.is_stale.load(SeqCst) {
            client.abort().map_err(|error| explain(error, ""))?;
            self.is_stale.store(false, SeqCst);
        }
        Ok(Turn(client))
    }
}

impl host::Builder for Builder {
    fn abort_stale_build(&self) -> xoar_guests::Result<()> {
        if self.is_stale.load(SeqCst) {
            self.take_turn()?;
        }
        Ok(())
    }

    fn build(&self, domain: Guest, payload: Payload) -> xoar_guests::Result<DomId> {
        Ok(self.take_turn()?.build(Request::Create(domain, content(&payload)), payload)?)
    }

    fn build_for_move(&self, request: Request) -> xoar_guests::Result<DomId> {
        Ok(self.take_turn()?.build(request, Payload::default())?)
    }
}

impl Turn<'_> {
    /// Loads and starts a service VM that Xen has stopped for an upgrade.
    pub fn refill(mut self, service: DomId, payload: Payload) -> Result<()> {
        self.build(Request::Refill(service, content(&payload)), payload).map(drop)
    }

    fn build(&mut self, request: Request, payload: Payload) -> Result<DomId> {
        let Payload { kernel_name, mut kernel, mut ramdisk, .. } = payload;
        let mut window = vec![0; WINDOW_SIZE];
        let built = self.0.build(request, |part, offset, size, write| {
            let image = match part {
                Part::Kernel => kernel.as_mut(),
                Part::Module => ramdisk.as_mut(),
                Part::SecondModule => None,
            };
            let image = image.filter(|image| offset.saturating_add(size as u64) <= image.size());
            let image = image.ok_or(Error::BuilderAsksTooMuch)?;
            image.read_at(offset, &mut window[..size]).map_err(Error::from)?;
            write(&window[..size]);
            Ok(())
        });
        built.map_err(|error| explain(error, kernel_name))
    }
}

fn content<'a>(payload: &Payload<'a>) -> Content<'a> {
    let size = |image: &Option<&mut dyn Image>| image.as_ref().map_or(0, |image| image.size());
    let (kernel_size, module_size) = (size(&payload.kernel), size(&payload.ramdisk));
    Content { kernel_size, module_size, command_line: payload.cmdline }
}

fn explain(error: ClientError<Box<Error>>, kernel: &str) -> Error {
    match error {
        ClientError::Transport(error) => *error,
        ClientError::Refused(refusal) if is_about_kernel(refusal) => {
            Error::Builder(error).about(format_args!("`{kernel}`"))
        }
        _ => Error::Builder(error),
    }
}
