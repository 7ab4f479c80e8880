//! What a Mover does, apart from its channel. It reaches a domain only through [`Hypervisor`], so
//! its tests run without Xen.
#![no_std]

extern crate alloc;

mod bitmap;
mod capture;
mod core_file;
mod hypervisor;
mod receive;
mod send;
mod subject;

use alloc::boxed::Box;
use alloc::vec::Vec;

use age_stream::{Encryptor, Identity, derive};
use capture::Capture;
pub use hypervisor::Hypervisor;
use mover_protocol::{Answer, Error, Keys, Outcome, Purpose, Request};
use receive::Receiver;
use send::Sender;
use subject::Subject;
use xen_abi::{DomId, sys};

pub struct Mover<H: Hypervisor> {
    xen: H,
    keys: Keys,
    seed: [u8; 32],
    work: Work<H>,
}

enum Work<H: Hypervisor> {
    Waiting,
    Failed,
    Capturing(Box<Capture<H>>),
    Sending(Box<Sender<H>>),
    Receiving(Box<Receiver<H>>),
}

impl<H: Hypervisor + Clone> Mover<H> {
    /// The `seed` is secret, and no other Mover's.
    pub fn new(xen: H, keys: Keys, seed: [u8; 32]) -> Self {
        Self { xen, keys, seed, work: Work::Waiting }
    }

    /// Hands `output` the bytes for the window, if there are any. After an error every request fails,
    /// so a Toolstack cannot try a stream piece by piece, or have one seed used twice.
    pub fn serve(&mut self, request: Request, input: &[u8], output: impl FnOnce(&[u8])) -> Outcome {
        let served = self.step(request, input).map(|(answer, bytes)| (answer, output(bytes)).0);
        served.inspect_err(|_| self.work = Work::Failed)
    }

    fn step(&mut self, request: Request, input: &[u8]) -> Result<(Answer, &[u8]), Error> {
        if let Work::Waiting = self.work
            && let Some(answer) = self.begin(request, input)?
        {
            return Ok((answer, &[]));
        }
        let done = |()| (Answer::Done, &[][..]);
        match (&mut self.work, request) {
            (Work::Capturing(capture), Request::Read) => Ok((Answer::Done, capture.read()?)),
            (Work::Sending(sender), Request::Round { is_last }) => sender.round(is_last).map(done),
            (Work::Sending(sender), Request::Read) => Ok((Answer::Done, sender.read()?)),
            (Work::Receiving(receiver), Request::Write) => {
                Ok(receiver.write(input)?.map_or(done(()), |config| (Answer::Config, config)))
            }
            (Work::Receiving(receiver), Request::Fill { guest, on_demand }) => {
                receiver.fill(self.xen.clone(), guest, on_demand).map(done)
            }
            (Work::Receiving(receiver), Request::Seal) => receiver.seal().map(done),
            _ => Err(Error::OutOfOrder),
        }
    }

    /// Chooses the Mover's one work. It returns `None` if the request has yet to be served.
    fn begin(&mut self, request: Request, input: &[u8]) -> Result<Option<Answer>, Error> {
        let (identity, ticket) = match request {
            Request::Send(domid, purpose) => return self.send(domid, purpose, input).map(Some),
            Request::Invite => {
                let identity = Identity(derive(&self.seed, &[], "migration key"));
                let ticket = self.keys.vouch(identity.recipient());
                (identity, Some(ticket))
            }
            _ => (self.keys.host.clone(), None),
        };
        self.work = Work::Receiving(Receiver::new(identity, ticket.map(|it| it.id())).into());
        Ok(ticket.map(Answer::Invited))
    }

    fn send(&mut self, domid: DomId, purpose: Purpose, config: &[u8]) -> Result<Answer, Error> {
        let Keys { host, analysts, .. } = &self.keys;
        let (number, recipients) = match purpose {
            Purpose::Capture { .. } => (sys::XOAR_PURPOSE_capture, analysts.clone()),
            Purpose::Save => {
                (sys::XOAR_PURPOSE_save, [&[host.recipient()], &analysts[..]].concat())
            }
            Purpose::Migrate(ticket) => {
                (sys::XOAR_PURPOSE_migrate, Vec::from([self.keys.admit(ticket)?]))
            }
        };
        let out = Encryptor::new(&recipients, &self.seed)?;
        let id = if let Purpose::Migrate(ticket) = purpose { ticket.id() } else { out.id() };
        let subject = Subject::begin(self.xen.clone(), domid, (number, id), &recipients)?;
        let mut bytes = None;
        self.work = match purpose {
            Purpose::Capture { copy_first } => {
                let capture = Capture::new(subject, out, copy_first)?;
                bytes = Some(capture.bytes);
                Work::Capturing(capture.into())
            }
            _ => Work::Sending(Sender::new(subject, out, config)?.into()),
        };
        Ok(Answer::Sending { id, bytes })
    }
}
