//! Makes a guest from a saved one in a request's body, which is not trusted. No disk changes before
//! the Mover has found the whole file genuine.

use std::io::Read;

use mover_protocol::{Answer, Request, WINDOW_SIZE};
use volumes::protocol::Pair;
use xen_abi::DomId;
use xoar_api::{Created, JobKind, MoveStep, RestoreQuery, SavedDisk, SavedGuest};
use xoar_config::Source;
use xoar_guests::Arrival;
use xoar_guests::guest::Config;

use super::error::Error;
use super::mover::Mover;
use super::parts::Moves;
use crate::error::{Error::BadUpload, Result};
use crate::storage::backups::id_of;
use crate::storage::catalog::Located;
use crate::storage::jobs::Running;
use crate::storage::unfinished::random;

/// A guest whose domain exists.
struct Begun {
    name: String,
    warnings: Vec<String>,
    /// Each has a BlkBack, and a snapshot there with the volume that is to get its content.
    reverts: Vec<(DomId, Pair)>,
}

impl Moves {
    pub fn restore(&self, query: &RestoreQuery, body: impl Read) -> Result<Created> {
        let id = hex::encode(random::<16>()?);
        let _turn = self.sessions.open(&id)?;
        self.jobs.run(JobKind::Restore, "", |job| {
            self.receive_saved(&id, query, body, job).inspect_err(|_| {
                // Whatever this leaves is cancelled in the background.
                let _ = self.guests.step(&id, MoveStep::Cancel, &[]);
            })
        })
    }

    fn receive_saved(
        &self,
        id: &str,
        query: &RestoreQuery,
        mut body: impl Read,
        job: &Running,
    ) -> Result<Created> {
        // Only the Mover can read how large the guest is, so it gets room for the largest.
        let host_mib = xoar_guests::domain::mib(self.vm.xen().host()?.total_pages);
        let memory_mib = mover_protocol::memory_mib(host_mib as u32);
        let mover = Mover::build(&self.vm, &self.guests, memory_mib, true)?;
        let (mut begun, mut piece) = (None, Vec::new());
        while body.by_ref().take(WINDOW_SIZE as u64).read_to_end(&mut piece).map_err(BadUpload)? > 0
        {
            if mover.ask(Request::Write, &piece)? == Answer::Config {
                begun = Some(self.begin_restore(id, query, &mover)?);
            }
            job.advance(piece.len() as u64)?;
            piece.clear();
        }
        mover.ask(Request::Seal, &[])?;
        let Begun { name, warnings, reverts } = begun.ok_or(Error::MoverFailed)?;
        for (backend, pair) in reverts {
            self.catalog.change(backend)?.revert(vec![pair], false)?;
        }
        self.guests.make_ready(id)?;
        self.guests.start_restored(id, query.paused)?;
        Ok(Created { guest: self.guests.describe(&name)?, warnings })
    }

    fn begin_restore(&self, id: &str, query: &RestoreQuery, mover: &Mover) -> Result<Begun> {
        let text = String::from_utf8(mover.window()?).map_err(|_| Error::UnknownConfig)?;
        let saved = SavedGuest::of(&text).ok_or(Error::UnknownConfig)?;
        let text = format!("{text}\n{}\n", query.settings.as_deref().unwrap_or_default());
        let checked = Config::parse(&Source::new("config", &text), &[])?;
        let warnings = checked.warnings.iter().map(|it| format!("{}; {}", it.message, it.help));
        let (warnings, name) = (warnings.collect(), checked.value.name.clone());
        let (layout, mover_id) = (&saved.layout, mover.domain.id);
        let arrival =
            Arrival { id, mover: mover_id, layout, awaits_disks: false, is_outdated: false };
        let fill = self.guests.begin_arrival(checked.value, &arrival)?;

        // The guest has reserved its volumes, so nothing else changes them from here on.
        let mut reverts = Vec::new();
        for disk in self.needed_by(self.guests.config_without_secrets(&name)?)? {
            let saved = saved.disks.iter().find(|saved| disk.uses.contains(&saved.vdev));
            if let Some(saved) = saved.filter(|_| !query.keep_disks) {
                let Located { backend, volume } = disk.located;
                let volume = self.catalog.ask(backend.domain.id)?.find(&volume.name)?;
                reverts.extend(self.check_disk(
                    saved,
                    &Located { backend, volume },
                    query.revert,
                )?);
            }
        }
        mover.ask(fill, &[])?;
        Ok(Begun { name, warnings, reverts })
    }

    /// Returns the revert that a disk needs, if it needs one.
    fn check_disk(
        &self,
        saved: &SavedDisk,
        disk: &Located,
        may_revert: bool,
    ) -> Result<Option<(DomId, Pair)>> {
        let is_as_saved = |located: &Located| id_of(located).as_ref() == Some(&saved.content);
        let SavedDisk { vdev, snapshot, .. } = saved.clone();
        if is_as_saved(disk) {
            Ok(None)
        } else if !self.catalog.snapshot(&snapshot, &disk.backend).is_ok_and(|it| is_as_saved(&it))
        {
            Err(Error::SnapshotGone { vdev, snapshot }.into())
        } else if may_revert {
            Ok(Some((disk.backend.domain.id, Pair::new(&snapshot, &disk.volume.name))))
        } else {
            Err(Error::DiskChanged { vdev }.into())
        }
    }
}
