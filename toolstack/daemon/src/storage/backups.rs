//! Sends a guest's config and all of its volumes from one instant.
//!
//! The snapshots stay unfinished until the last byte is read, so a backup that breaks off leaves
//! none. Those of the writable disks are then kept, as the bases of the next backup.

use std::collections::VecDeque;
use std::sync::Arc;

use linux_agent::log;
use volumes::protocol::Finish;
use xoar_api::body::Download;
use xoar_api::stream::{Encoder, Header, Summary};
use xoar_api::{BackUp, BackupVolume, DefineGuest, GuestBackup, JobKind, SnapshotId};
use xoar_config::Format;
use xoar_guests::Guests;

use super::backup_names::BackupNames;
use super::catalog::{Catalog, Located};
use super::exports::Parts;
use super::instant::Instants;
use super::jobs::{Jobs, Running};
use super::reading::{Reader, Stream};
use super::unfinished::{Draft, random};
use crate::error::{Error, Result};
use crate::stored::{configs::StoredConfigs, definition::Definition};
use crate::vm::Vm;

pub struct Backups {
    vm: Arc<Vm>,
    catalog: Arc<Catalog>,
    instants: Instants,
    reader: Arc<Reader>,
    configs: Arc<StoredConfigs>,
    guests: Arc<Guests>,
    jobs: Arc<Jobs>,
}

/// A volume that a guest needs.
pub struct Needed {
    pub located: Located,
    pub uses: Vec<String>,
    pub writable: bool,
}

/// What a volume's stream is made of.
enum Sent {
    Whole,
    /// The client has this content already.
    Unchanged(Summary),
    Since(Located, Summary),
}

/// A backup on its way. The stream comes first, since it has snapshots attached.
struct Sending {
    stream: Option<Stream>,
    description: Option<Vec<u8>>,
    waiting: VecDeque<(Located, Sent)>,
    /// Each says whether it is to be kept.
    snapshots: Vec<(Draft, bool)>,
    bases: Vec<String>,
    names: BackupNames,
    catalog: Arc<Catalog>,
    reader: Arc<Reader>,
}

impl Backups {
    pub fn new(
        vm: &Arc<Vm>,
        catalog: &Arc<Catalog>,
        instants: Instants,
        reader: &Arc<Reader>,
        configs: &Arc<StoredConfigs>,
        guests: &Arc<Guests>,
        jobs: &Arc<Jobs>,
    ) -> Self {
        let (vm, catalog, reader) = (vm.clone(), catalog.clone(), reader.clone());
        let (configs, guests, jobs) = (configs.clone(), guests.clone(), jobs.clone());
        Self { vm, catalog, instants, reader, configs, guests, jobs }
    }

    pub fn send(&self, guest: &str, request: &BackUp) -> Result<Download> {
        let (mut backup, needed) = self.describe(guest)?;
        let job = self.jobs.begin(JobKind::Backup, &backup.guest);
        let names = BackupNames::new(&backup.guest, request.series);
        let mut earlier =
            if request.since.is_empty() { Vec::new() } else { self.catalog.all(None)? };
        earlier.retain(|located| names.is_in_series(&located.volume));

        let wanted = needed.iter().map(|it| Ok((&it.located, it.writable, names.name(random()?))));
        let snapshots = self.instants.take(&backup.guest, &wanted.collect::<Result<Vec<_>>>()?)?;
        backup.time_s = self.vm.xen().host()?.wallclock_ns / 1_000_000_000;
        let mut waiting = VecDeque::new();
        for (Needed { located, uses, writable }, Draft { located: snapshot, .. }) in
            needed.iter().zip(&snapshots)
        {
            let sent = choose(request, &located.volume.name, snapshot, &mut earlier);
            backup.volumes.push(BackupVolume {
                name: located.volume.name.clone(),
                backend: located.backend.name.clone(),
                uses: uses.clone(),
                writable: *writable,
                size_bytes: snapshot.volume.bytes,
                origin: located.volume.origin.into(),
                snapshot: id_of(snapshot).ok_or(volumes::Error::Protocol)?,
                is_difference: !matches!(sent, Sent::Whole),
                since: if let Sent::Since(base, _) = &sent {
                    Some(base.volume.name.clone())
                } else {
                    None
                },
                content: None,
            });
            waiting.push_back((snapshot.clone(), sent));
        }
        job.expect(backup.volumes.iter().map(|volume| volume.size_bytes).sum());
        let is_kept = needed.iter().map(|needed| request.keep && needed.writable);
        let mut sending = Sending {
            stream: None,
            description: Some(backup.to_bytes()?),
            waiting,
            snapshots: snapshots.into_iter().zip(is_kept).collect(),
            bases: backup.volumes.into_iter().filter_map(|volume| volume.since).collect(),
            names,
            catalog: self.catalog.clone(),
            reader: self.reader.clone(),
        };
        let parts = Parts::new(move |job: &Running| sending.part(job), (), job);
        Ok(Download::new(None, parts))
    }

    /// A guest that runs keeps its stored config, which is in its user's words, if that has the
    /// same volumes.
    fn describe(&self, guest: &str) -> Result<(GuestBackup, Vec<Needed>)> {
        let running = self.guests.get(guest);
        running.iter().try_for_each(|running| running.require_lasting())?;
        let running = running.map(|running| running.config.name);
        let name = running.as_deref().unwrap_or(guest);
        let (stored, mut warnings) = (self.configs.get(name), Vec::new());
        let (definition, needed) = if running.is_some() {
            let live = Definition::new(DefineGuest {
                config: self.guests.config(name)?,
                overrides: vec![],
            });
            let needed = self.needed(&live, Some(&mut warnings))?;
            let definition = match stored {
                Ok(stored) if self.needs_just(&stored, &needed) => stored,
                Ok(Definition { autostart, order, .. }) => Definition { autostart, order, ..live },
                Err(_) => live,
            };
            (definition, needed)
        } else {
            let stored = stored?;
            let needed = self.needed(&stored, None)?;
            (stored, needed)
        };
        let Definition { config, overrides, autostart, order } = definition;
        let (guest, was_running, volumes) = (name.into(), running.is_some(), Vec::new());
        let backup = GuestBackup {
            guest,
            time_s: 0,
            was_running,
            config,
            overrides,
            autostart,
            order,
            volumes,
            warnings,
        };
        Ok((backup, needed))
    }

    /// Whether a config has exactly those volumes, in those places.
    pub fn needs_just(&self, definition: &Definition, needed: &[Needed]) -> bool {
        let key = |it: &Needed| (it.located.volume.id, it.uses.clone(), it.writable);
        let own = self.needed(definition, None);
        own.is_ok_and(|own| own.iter().map(key).eq(needed.iter().map(key)))
    }

    /// With `warnings`, a kernel or ramdisk may be gone, as it can be under a guest that runs.
    pub fn needed(
        &self,
        definition: &Definition,
        mut warnings: Option<&mut Vec<String>>,
    ) -> Result<Vec<Needed>> {
        let (config, mut needed) = (definition.parse()?, Vec::<Needed>::new());
        let mut add = |located: Located, role: &str, writable| match needed
            .iter_mut()
            .find(|it| it.located.volume.id == located.volume.id)
        {
            Some(same) => same.uses.push(role.into()),
            None => needed.push(Needed { located, uses: vec![role.into()], writable }),
        };
        for disk in config.disks.iter().filter(|disk| disk.format != Format::Empty) {
            let found = self.catalog.only(&disk.target, disk.backend.as_deref());
            add(
                found.map_err(|it| it.about(format_args!("disk {}", disk.vdev)))?,
                &disk.vdev,
                disk.writable,
            );
        }
        for (role, path) in config.other_volumes() {
            match (self.catalog.locate(&path, None), &mut warnings) {
                (Ok(mut found), _) => add(found.remove(0), role, role == "nvram"),
                // The guest's first start makes it.
                (Err(Error::NoSuchVolume { .. }), _) if role == "nvram" => {}
                (Err(Error::NoSuchVolume { .. }), Some(warnings)) => {
                    warnings
                        .push(format!("the backup lacks the {role} `{path}`, which is deleted"));
                }
                (Err(error), _) => return Err(error.about(role)),
            }
        }
        Ok(needed)
    }
}

pub fn id_of(snapshot: &Located) -> Option<SnapshotId> {
    snapshot.volume.stamp.map(|stamp| SnapshotId(stamp.to_string()))
}

/// Takes the base out of `earlier`, if there is one for the volume `name`.
fn choose(request: &BackUp, name: &str, snapshot: &Located, earlier: &mut Vec<Located>) -> Sent {
    let size = snapshot.volume.bytes;
    for base in request.since.iter().filter(|base| base.volume == name) {
        let has_content = |it: &Located| {
            id_of(it).as_ref() == Some(&base.snapshot) && it.volume.bytes == base.content.size_bytes
        };
        let is_base = |it: &Located| {
            has_content(it) && it.backend.name == snapshot.backend.name && it.volume.bytes <= size
        };
        if has_content(snapshot) {
            return Sent::Unchanged(base.content);
        } else if let Some(position) = earlier.iter().position(is_base) {
            return Sent::Since(earlier.swap_remove(position), base.content);
        }
    }
    Sent::Whole
}

impl Sending {
    fn part(&mut self, job: &Running) -> Result<Option<Vec<u8>>> {
        if let Some(description) = self.description.take() {
            return Ok(Some(description));
        } else if let Some(part) = self.stream.as_mut().map_or(Ok(None), |it| it.part(job))? {
            return Ok(Some(part));
        }
        self.stream = None;
        let Some((snapshot, sent)) = self.waiting.pop_front() else {
            // The client has a whole backup even if this fails, and its next one is then full.
            if let Err(error) = self.keep_snapshots() {
                log!("cannot keep the snapshots of a backup: {error}");
            }
            return Ok(None);
        };
        let base = match &sent {
            Sent::Whole => None,
            Sent::Since(base, content) => Some((base, *content)),
            Sent::Unchanged(content) => {
                let header = Header { size: content.size_bytes, base: Some(*content) };
                return job.advance(header.size).map(|()| Some(Encoder::new(header).finish().0));
            }
        };
        self.stream.insert(self.reader.stream(&snapshot, base)?).part(job)
    }

    /// The bases stay too, since the client may yet fail to store this backup.
    fn keep_snapshots(&mut self) -> Result<()> {
        let mut kept = std::mem::take(&mut self.bases);
        for (snapshot, _) in self.snapshots.drain(..).filter(|(_, is_kept)| *is_kept) {
            let finish = Finish::of(&snapshot.located.volume);
            kept.push(snapshot.finish(finish)?.volume.name);
        }
        let (all, kept) =
            (self.catalog.all(None)?, Vec::from_iter(kept.iter().map(String::as_str)));
        let outdated = self.names.outdated(&Vec::from_iter(all.iter().map(|it| &it.volume)), &kept);
        for Located { backend, volume } in &all {
            // One that is attached is left to a later backup.
            if outdated.contains(&volume) && !volume.attached {
                self.catalog.change(backend.domain.id)?.abandon(volume)?;
            }
        }
        Ok(())
    }
}
