//! Keeps the capture of a guest that has crashed in the volume `core+GUEST`, until it is fetched.

use std::sync::Arc;

use mover_protocol::Purpose;
use volumes::protocol::Finish;
use xoar_api::body::Download;
use xoar_api::{ErrorKind, Fault, JobKind};
use xoar_guests::domain::Domain;
use xoar_guests::host::Cores;

use super::error::Error;
use super::mover::Mover;
use crate::error::Result;
use crate::storage::backup_names::tag;
use crate::storage::catalog::{Catalog, Located};
use crate::storage::jobs::Jobs;
use crate::storage::unfinished::Unfinished;
use crate::storage::writing::{Filling, Writer};
use crate::vm::Vm;

pub struct KeptCores {
    vm: Arc<Vm>,
    catalog: Arc<Catalog>,
    writer: Writer,
    jobs: Arc<Jobs>,
}

fn volume_of(guest: &str) -> String {
    format!("core+{}", tag(guest))
}

impl KeptCores {
    pub fn new(
        vm: &Arc<Vm>,
        catalog: &Arc<Catalog>,
        unfinished: &Arc<Unfinished>,
        jobs: &Arc<Jobs>,
    ) -> Self {
        let writer = Writer::new(catalog, unfinished);
        Self { vm: vm.clone(), catalog: catalog.clone(), writer, jobs: jobs.clone() }
    }

    pub fn read(&self, guest: &str) -> Result<Download> {
        Ok(Download::reading(self.catalog.read(&self.find(guest)?)?))
    }

    pub fn delete(&self, guest: &str) -> Result<()> {
        let Located { backend, volume } = self.find(guest)?;
        self.catalog.delete_once_free(backend.domain.id, &volume)
    }

    fn find(&self, guest: &str) -> Result<Located> {
        self.catalog.finished(&volume_of(guest), None).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::NoCore(guest.into()).into(),
            _ => error,
        })
    }
}

impl Cores for KeptCores {
    fn has(&self, guest: &str) -> xoar_guests::Result<bool> {
        Ok(self.catalog.has(&volume_of(guest), None)?)
    }

    fn keep(&self, guest: &str, domain: Domain, mover: Domain) -> xoar_guests::Result<()> {
        Ok(self.jobs.run(JobKind::Capture, guest, |job| {
            let mover = Mover::start(&self.vm, mover)?;
            mover.attach(domain.id)?;
            let bytes = mover.send(domain.id, Purpose::Capture { copy_first: false }, "")?;
            let bytes = bytes.ok_or(Error::MoverFailed)?;
            job.expect(bytes);
            let fill = |filling: &mut Filling| {
                let mut offset = 0;
                while let Some(piece) = mover.read()? {
                    filling.write(offset, &piece)?;
                    offset += piece.len() as u64;
                }
                Ok(())
            };
            let place = (self.catalog.first_backend(None)?, &*volume_of(guest), bytes);
            let (draft, ()) = self.writer.create(place, job, fill)?;
            let finish = Finish { read_only: true, ..Finish::of(&draft.located.volume) };
            draft.finish(finish).map(drop)
        })?)
    }
}
