//! Makes a stored guest and its volumes of a backup in a request's body, which is not trusted.
//!
//! Every conflict is refused before the first volume is read, and no volume shows or changes until
//! the last one has arrived whole.

use std::io::Read;
use std::sync::Arc;

use linux_agent::log;
use volumes::Stamp;
use volumes::protocol::Finish;
use xoar_api::stream::{Decoder, Summary, expect_end};
use xoar_api::{BackupVolume, GuestBackup, JobKind, RecoverQuery};
use xoar_config::MAX_DEVICES;
use xoar_guests::Guests;
use xoar_guests::services::ServiceVm;

use super::catalog::{Catalog, Located};
use super::jobs::{Jobs, Running};
use super::needs::Needs;
use super::reading::Reader;
use super::reverts::Reverts;
use super::unfinished::{Draft, random, temporary_name};
use super::writing::{Filling, Writer};
use crate::error::{Error, Result};
use crate::stored::configs::StoredConfigs;
use crate::stored::definition::{Definition, Identity};

pub struct Recovery {
    catalog: Arc<Catalog>,
    needs: Arc<Needs>,
    reader: Arc<Reader>,
    writer: Arc<Writer>,
    reverts: Arc<Reverts>,
    configs: Arc<StoredConfigs>,
    guests: Arc<Guests>,
}

/// Where a volume of the backup goes.
pub enum Place {
    New(ServiceVm, String),
    /// The guest only reads it, and the host has the same bytes.
    Shared(Located),
    Replaced(Located),
}

impl Place {
    fn address(&self) -> (&ServiceVm, &str) {
        match self {
            Self::New(backend, name) => (backend, name),
            Self::Shared(it) | Self::Replaced(it) => (&it.backend, &it.volume.name),
        }
    }
}

/// What a guest's volume is called on a host where another has its name.
pub fn own_name(guest: &str, volume: &str) -> String {
    volumes::names_for(&format!("{guest}+{volume}")).remove(0)
}

/// Finds the volume that a config's `path` means, where the guest uses it as `role`.
pub fn position_of(volumes: &[BackupVolume], role: &str, path: &str) -> Option<usize> {
    let names = volumes::names_for(path);
    volumes.iter().position(|it| it.uses.iter().any(|it| it == role) && names.contains(&it.name))
}

impl Recovery {
    pub fn new(
        catalog: &Arc<Catalog>,
        needs: &Arc<Needs>,
        reader: &Arc<Reader>,
        writer: &Arc<Writer>,
        reverts: &Arc<Reverts>,
        configs: &Arc<StoredConfigs>,
        guests: &Arc<Guests>,
    ) -> Self {
        Self {
            catalog: catalog.clone(),
            needs: needs.clone(),
            reader: reader.clone(),
            writer: writer.clone(),
            reverts: reverts.clone(),
            configs: configs.clone(),
            guests: guests.clone(),
        }
    }

    /// Returns the stored guest's name, and its volumes in the backup's order.
    pub fn recover(
        &self,
        jobs: &Arc<Jobs>,
        query: &RecoverQuery,
        mut body: impl Read,
    ) -> Result<(String, Vec<Located>)> {
        let backup = GuestBackup::read_from(&mut body).map_err(Error::BadUpload)?;
        jobs.run(JobKind::Recover, query.name.as_ref().unwrap_or(&backup.guest), |job| {
            if backup.volumes.len() > MAX_DEVICES + 2 {
                return Err(volumes::Error::TooManyTogether.into());
            }
            let (guest, mut definition) = self.definition(&backup, query)?;
            let is_copy = guest != backup.guest;
            let place = |volume| self.place(volume, (&guest, is_copy), query, job);
            let places = backup.volumes.iter().map(place).collect::<Result<Vec<_>>>()?;
            self.point(&mut definition, &backup.volumes, &places)?;

            job.expect(backup.volumes.iter().fold(0, |sum, it| it.size_bytes.saturating_add(sum)));
            let mut drafts = Vec::new();
            for (volume, place) in backup.volumes.iter().zip(&places) {
                let received = self.receive(volume, place, &mut body, job);
                drafts
                    .push(received.map_err(|it| it.about(format_args!("volume {}", volume.name)))?);
            }
            expect_end(body).map_err(Error::BadUpload)?;

            let mut made = Vec::new();
            let done = self
                .commit(&places, drafts, &mut made)
                .and_then(|()| self.configs.restore(&guest, definition, query.replace));
            done.inspect_err(|_| made.iter().for_each(|located| self.take_back(located)))?;
            let find = |place: &Place| {
                let (backend, name) = place.address();
                self.catalog.finished(name, Some(&backend.name))
            };
            Ok((guest, places.iter().map(find).collect::<Result<_>>()?))
        })
    }

    /// A guest that gets another name is a copy, which may run beside its original.
    fn definition(
        &self,
        backup: &GuestBackup,
        query: &RecoverQuery,
    ) -> Result<(String, Definition)> {
        let GuestBackup { config, overrides, autostart, order, .. } = backup.clone();
        let mut definition = Definition { config, overrides, autostart, order };
        query.name.iter().for_each(|name| definition.rename(name));
        let config = definition.parse()?;
        config.runnable()?;
        if config.name != backup.guest {
            let mut uses = backup.volumes.iter().flat_map(|volume| &volume.uses);
            definition.make_distinct(uses.any(|role| role == "nvram"))?;
        }
        definition.keep(&Identity::default())?;
        if self.guests.get(&config.name).is_some() {
            return Err(Error::RecoverRunning(config.name));
        }
        match self.configs.get(&config.name) {
            Ok(_) if !query.replace => Err(Error::RecoverStored(config.name)),
            Ok(_) | Err(Error::NotStored(_)) => Ok((config.name, definition)),
            Err(error) => Err(error),
        }
    }

    /// A volume keeps its name where it can, and is otherwise called `GUEST+NAME`.
    pub fn place(
        &self,
        volume: &BackupVolume,
        (guest, is_copy): (&str, bool),
        query: &RecoverQuery,
        job: &Running,
    ) -> Result<Place> {
        volumes::check_name(&volume.name)?;
        let backend = match &query.backend {
            Some(name) => self.catalog.first_backend(Some(name))?,
            None => (self.catalog.first_backend(Some(&volume.backend)))
                .or_else(|_| self.catalog.first_backend(None))?,
        };
        let own_name = own_name(guest, &volume.name);
        let names = match (volume.writable, is_copy) {
            (true, false) => vec![volume.name.clone()],
            (true, true) => vec![own_name],
            (false, _) => vec![volume.name.clone(), own_name],
        };
        // A config cannot say which BlkBack has its kernel, its ramdisk or its private files.
        let is_used_as = |role| volume.uses.iter().any(|it| it == role);
        let is_private = is_used_as(xoar_config::PRIVATE_ROLE);
        let boots = is_private || is_used_as("kernel") || is_used_as("ramdisk");
        let mut taken = None;
        for name in names {
            let found = match self.catalog.locate(&name, (!boots).then_some(&backend.name)) {
                Ok(mut found) => found.remove(0),
                Err(Error::NoSuchVolume { .. } | Error::Volume(volumes::Error::Incomplete(_))) => {
                    return Ok(Place::New(backend.clone(), name));
                }
                Err(error) => return Err(error),
            };
            // An operator can make any other volume pass for the same bytes.
            let is_trusted = !is_private || found.volume.origin == volumes::Origin::PRIVATE;
            if !volume.writable && is_trusted && self.holds(&found, volume.content, job)? {
                return Ok(Place::Shared(found));
            }
            taken = Some(found);
        }
        let taken = taken.ok_or(volumes::Error::Protocol)?;
        let name = taken.volume.name.clone();
        let users = self.needs.guests(&self.needs.all()?, &taken.backend, &name)?;
        match users.into_iter().find(|user| user != guest) {
            Some(user) => Err(Error::RecoverOthersVolume { name, user }),
            None if !query.replace => Err(Error::RecoverVolume(name)),
            None => self.reverts.require_writable(&taken).map(|()| Place::Replaced(taken)),
        }
    }

    fn holds(&self, located: &Located, content: Option<Summary>, job: &Running) -> Result<bool> {
        let Some(content) = content.filter(|it| it.size_bytes == located.volume.bytes) else {
            return Ok(false);
        };
        Ok(self.reader.summary(self.reader.freeze(located)?.located(), job)? == content)
    }

    /// Has the config name each volume as it is called here. A path that the operator has
    /// overridden with another stays.
    pub fn point(
        &self,
        to: &mut Definition,
        volumes: &[BackupVolume],
        places: &[Place],
    ) -> Result<()> {
        let has_choice = self.catalog.backends(None)?.len() > 1;
        to.redirect(|role, path, backend| {
            let Some(position) = position_of(volumes, role, path) else { return };
            let (home, name) = places[position].address();
            *path = name.into();
            if has_choice || backend.is_some() {
                *backend = Some(home.name.clone());
            }
        })
    }

    fn receive(
        &self,
        volume: &BackupVolume,
        place: &Place,
        body: impl Read,
        job: &Running,
    ) -> Result<Option<(Draft, Summary)>> {
        let mut stream = Decoder::new(body).map_err(Error::BadUpload)?;
        let (header, (backend, name)) = (stream.header(), place.address());
        let check = |content| match header.base.is_none()
            && volume.content.is_none_or(|it| it == content)
        {
            true => Ok(content),
            false => Err(Error::NotAsDescribed),
        };
        let name = match place {
            Place::New(..) => name.into(),
            Place::Replaced(_) => temporary_name()?,
            Place::Shared(_) => {
                check(stream.finish().map_err(Error::BadUpload)?)?;
                return job.advance(header.size).map(|()| None);
            }
        };
        let fill = |filling: &mut Filling| check(filling.take(&mut stream)?);
        let (draft, content) = self.writer.create((backend, &name, header.size), job, fill)?;
        draft.inherit_origin(&volume.name, volume.origin.into())?;
        Ok(Some((draft, content)))
    }

    /// Notes in `made` the volumes that it has added. Those that one BlkBack replaces change together.
    fn commit(
        &self,
        places: &[Place],
        drafts: Vec<Option<(Draft, Summary)>>,
        made: &mut Vec<Located>,
    ) -> Result<()> {
        let mut replaced = Vec::new();
        for (place, draft) in places.iter().zip(drafts) {
            let Some((draft, content)) = draft else { continue };
            if let Place::Replaced(target) = place {
                replaced.push((draft, target));
                continue;
            }
            let stamp = Some(Stamp(random()?));
            self.reader.remember(stamp, content.fingerprint);
            let finish = Finish { stamp, ..Finish::of(&draft.located.volume) };
            made.push(draft.finish(finish)?);
        }
        let mut pairs =
            Vec::from_iter(replaced.iter().map(|(draft, target)| (&draft.located, *target)));
        pairs.sort_by_key(|(_, target)| target.backend.domain.id);
        let mut by_backend = pairs.chunk_by(|a, b| a.1.backend.name == b.1.backend.name);
        by_backend.try_for_each(|pairs| self.reverts.revert(pairs).map(drop))
    }

    fn take_back(&self, Located { backend, volume }: &Located) {
        let deleted =
            self.catalog.change(backend.domain.id).and_then(|mut it| Ok(it.delete(volume)?));
        if let Err(error) = deleted {
            log!("volume {} is left over from a recovery: {error}", volume.name);
        }
    }
}
