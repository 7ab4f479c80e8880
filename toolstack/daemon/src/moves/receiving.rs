//! The target of a migration. All that can be refused is refused with the invitation, while the
//! guest still runs at its source. The description and the rounds are not trusted.

use std::collections::BTreeMap;
use std::io::Read;

use mover_protocol::{Answer, Request, WINDOW_SIZE};
use volumes::protocol::Finish;
use xoar_api::stream::{Buffer, MAX_RUN, expect_end};
use xoar_api::{BackupVolume, DefineGuest, Invitation, JobKind, Migrant, MigrantVolume, MoveState};
use xoar_api::{RecoverQuery, Role, SnapshotId, StoredMigrant};
use xoar_config::Format;
use xoar_guests::Arrival;
use xoar_guests::guest::Config;
use xoar_guests::handover::Entry;
use xoar_guests::host::StoredGuests;

use super::error::Error;
use super::frames::Frame;
use super::ledger::{definition, noted};
use super::mover::Mover;
use super::parts::{Moves, Session, Work};
use crate::error::Error::{BadUpload, RecoverOthersVolume, RecoverVolume};
use crate::error::Result;
use crate::storage::catalog::Located;
use crate::storage::direct::DirectDisk;
use crate::storage::jobs::Running;
use crate::storage::recovery::{Place, position_of};
use crate::storage::unfinished::Draft;
use crate::stored::definition::Definition;

const SECTOR: u64 = 512;

/// The disk comes first, since it is one of the drafts.
pub struct Receiving {
    /// The volume that was written last stays attached, because the next round is likely to have it.
    attached: Option<(u64, DirectDisk)>,
    /// The key is a volume's position among the guest's.
    drafts: BTreeMap<u64, Draft>,
    /// The guest's disks that this host had already.
    shared: Vec<Located>,
    mover: Mover,
    buffer: Buffer,
}

impl Moves {
    pub fn invite(&self, migrant: Migrant, role: Role) -> Result<Invitation> {
        let Migrant { name, config, layout, stored, volumes } = migrant;
        let mut live = Definition::new(DefineGuest { config, overrides: Vec::new() });
        live.check(&name)?;
        if self.guests.domain(&name).is_some() {
            return Err(xoar_guests::Error::NameTaken(name).into());
        } else if self.configs.contains(&name)? {
            return Err(Error::NameStored(name).into());
        } else if volumes.len() > xoar_config::MAX_DEVICES + 2 {
            return Err(volumes::Error::TooManyTogether.into());
        }
        let described = Vec::from_iter(volumes.iter().map(as_in_a_backup));
        let disks = disk_positions(&live.parse()?, &described)?;
        let places =
            self.jobs.run(JobKind::Migrate, &name, |job| self.place(&name, &described, job))?;
        let job = self.jobs.begin(JobKind::Migrate, &name);
        self.require_room(&volumes, &places)?;
        self.recovery.point(&mut live, &described, &places)?;
        let stored = stored.map(|stored| {
            let (is_newer, mut stored) = (stored.is_newer, definition(stored));
            stored.check(&name)?;
            self.recovery.point(&mut stored, &described, &places)?;
            let Definition { config, overrides, autostart, order } = stored;
            Result::Ok(StoredMigrant { config, overrides, autostart, order, is_newer })
        });
        let stored = stored.transpose()?;

        let mover = Mover::build(
            &self.vm,
            &self.guests,
            mover_protocol::memory_mib(layout.seen_mib),
            true,
        )?;
        let Answer::Invited(ticket) = mover.ask(Request::Invite, &[])? else {
            return Err(Error::MoverFailed.into());
        };
        let (id, is_outdated) =
            (hex::encode(ticket.id()), stored.as_ref().is_some_and(|it| it.is_newer));
        let turn = self.sessions.open(&id)?;
        let arrival = Arrival {
            id: &id,
            mover: mover.domain.id,
            layout: &layout,
            awaits_disks: true,
            is_outdated,
        };
        let fill = self.guests.begin_arrival(live.parse()?, &arrival)?;
        mover.ask(fill, &[])?;

        let drafts = self.make_drafts(&volumes, &places)?;
        let (state, volumes) =
            (MoveState::Receiving, drafts.values().map(|it| noted(&it.located)).collect());
        self.guests.expect(&Entry { id: id.clone(), guest: name, state, volumes, stored })?;
        let volumes = drafts.keys().map(|position| *position as u32).collect();
        let shared = disks.iter().filter_map(|position| match &places[*position] {
            Place::Shared(located) => Some(located.clone()),
            _ => None,
        });
        let shared = shared.collect();
        let receiving =
            Receiving { attached: None, drafts, shared, mover, buffer: Buffer::default() };
        turn.park(Session { role, work: Work::Receiving(receiving), job });
        Ok(Invitation { id, ticket: hex::encode(mover_protocol::encode(&ticket)), volumes })
    }

    fn place(&self, guest: &str, volumes: &[BackupVolume], job: &Running) -> Result<Vec<Place>> {
        let place =
            |volume| self.recovery.place(volume, (guest, false), &RecoverQuery::default(), job);
        volumes.iter().map(place).collect::<Result<_>>().map_err(|error| match error {
            RecoverVolume(name) | RecoverOthersVolume { name, .. } => {
                Error::VolumeTaken(name).into()
            }
            _ => error,
        })
    }

    fn require_room(&self, volumes: &[MigrantVolume], places: &[Place]) -> Result<()> {
        let mut needs = BTreeMap::<_, u64>::new();
        for (volume, place) in volumes.iter().zip(places) {
            if let Place::New(backend, _) = place {
                let needed = needs.entry((backend.domain.id, &backend.name)).or_default();
                *needed = needed.saturating_add(volume.used_bytes);
            }
        }
        for ((id, backend), needed) in needs {
            let room = self.catalog.ask(id)?.space()?.available;
            if needed > room {
                return Err(Error::NoRoom { backend: backend.clone(), needed, room }.into());
            }
        }
        Ok(())
    }

    fn make_drafts(
        &self,
        volumes: &[MigrantVolume],
        places: &[Place],
    ) -> Result<BTreeMap<u64, Draft>> {
        let mut drafts = BTreeMap::new();
        for (position, (volume, place)) in (0..).zip(volumes.iter().zip(places)) {
            let Place::New(backend, name) = place else { continue };
            let draft = self.unfinished.create(backend, name, volume.size_bytes)?;
            draft.inherit_origin(&volume.name, volume.origin.into())?;
            drafts.insert(position, draft);
        }
        Ok(drafts)
    }
}

/// Finds each disk and the UEFI variables among `volumes`. The guest would otherwise get whichever
/// volume has that name by the end of the migration.
fn disk_positions(config: &Config, volumes: &[BackupVolume]) -> Result<Vec<usize>> {
    let disks = config.disks.iter().filter(|disk| disk.format != Format::Empty);
    let disks = disks.map(|disk| (disk.vdev.as_str(), disk.target.clone()));
    let find = |(role, path): (&str, String)| {
        Ok(position_of(volumes, role, &path).ok_or_else(|| Error::Undescribed(role.into()))?)
    };
    disks.chain(config.nvram().map(|path| ("nvram", path))).map(find).collect()
}

/// BlkBack attaches a volume by its name, which another may have got since the invitation.
fn require_same(moves: &Moves, Located { backend, volume }: &Located) -> Result<()> {
    match moves.catalog.find(backend.domain.id, &volume.name)? {
        Some(now) if now.id == volume.id => Ok(()),
        _ => Err(Error::Replaced(volume.name.clone()).into()),
    }
}

fn as_in_a_backup(volume: &MigrantVolume) -> BackupVolume {
    let MigrantVolume { name, backend, uses, size_bytes, origin, content, .. } = volume.clone();
    let (writable, snapshot) = (content.is_none(), SnapshotId(String::new()));
    BackupVolume {
        name,
        backend,
        uses,
        writable,
        size_bytes,
        origin,
        snapshot,
        is_difference: false,
        since: None,
        content,
    }
}

impl Receiving {
    /// After the last round the guest is ready to be taken.
    pub fn round(
        &mut self,
        moves: &Moves,
        id: &str,
        mut body: impl Read,
        job: &Running,
    ) -> Result<()> {
        loop {
            let done = match Frame::read(&mut body)? {
                Frame::Memory { length } if length <= WINDOW_SIZE as u64 => {
                    let bytes = &mut self.buffer[..length as usize];
                    body.read_exact(bytes).map_err(BadUpload)?;
                    self.mover.ask(Request::Write, bytes).map(|_| length)?
                }
                Frame::Data { volume, offset, length } if length <= MAX_RUN as u64 => {
                    let sectors = &mut self.buffer[..length.next_multiple_of(SECTOR) as usize];
                    sectors[length as usize..].fill(0);
                    body.read_exact(&mut sectors[..length as usize]).map_err(BadUpload)?;
                    let (disk, buffer) = self.disk(moves, volume, offset, length)?;
                    disk.write(offset, &buffer[..length.next_multiple_of(SECTOR) as usize])
                        .map(|()| length)?
                }
                Frame::Zeros { length: 0, .. } => 0,
                Frame::Zeros { volume, offset, length } => self
                    .disk(moves, volume, offset, length)?
                    .0
                    .discard(offset..offset + length)
                    .map(|()| 0)?,
                Frame::End { is_last } => {
                    expect_end(body).map_err(BadUpload)?;
                    return if is_last { self.complete(moves, id) } else { Ok(()) };
                }
                _ => return Err(Error::BadRound.into()),
            };
            job.advance(done)?;
        }
    }

    /// Attaches a volume that has that range.
    fn disk(
        &mut self,
        moves: &Moves,
        volume: u64,
        offset: u64,
        length: u64,
    ) -> Result<(&DirectDisk, &Buffer)> {
        let fits = |draft: &&Draft| {
            let size = draft.located.volume.bytes;
            let is_aligned = |at: u64| at.is_multiple_of(SECTOR) || at == size;
            offset
                .checked_add(length)
                .is_some_and(|end| end <= size && is_aligned(offset) && is_aligned(end))
        };
        let draft = self.drafts.get(&volume).filter(fits).ok_or(Error::BadRound)?;
        self.attached.take_if(|(attached, _)| *attached != volume);
        let (_, disk) = match &mut self.attached {
            Some(attached) => attached,
            none => {
                let disk = DirectDisk::attach(&moves.catalog, &draft.located, true)?;
                require_same(moves, &draft.located)?;
                none.insert((volume, disk))
            }
        };
        Ok((disk, &self.buffer))
    }

    fn complete(&mut self, moves: &Moves, id: &str) -> Result<()> {
        self.shared.iter().try_for_each(|located| require_same(moves, located))?;
        self.mover.ask(Request::Seal, &[])?;
        self.attached = None;
        while let Some((_, draft)) = self.drafts.pop_first() {
            let finish = Finish::of(&draft.located.volume);
            draft.finish(finish)?;
        }
        Ok(moves.guests.make_ready(id)?)
    }
}
