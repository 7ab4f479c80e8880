//! The source of a migration. Each round has the memory and the blocks that have changed since the
//! last, and a volume's changes are those between two snapshots.

use mover_protocol::{Purpose, Request, Ticket};
use xoar_api::{JobKind, Migrant, MigrantVolume, Migrate, Move, MoveState, Role, StoredMigrant};
use xoar_guests::Description;
use xoar_guests::handover::NotedVolume;

use super::error::Error;
use super::frames::Frame;
use super::ledger::noted;
use super::mover::Mover;
use super::parts::{Moves, Session, Work};
use crate::error::{Error::NotStored, Result};
use crate::storage::backups::Needed;
use crate::storage::catalog::Located;
use crate::storage::jobs::Running;
use crate::storage::reading::Walk;
use crate::storage::unfinished::Draft;
use crate::stored::definition::Definition;

/// The walk comes first, since it has a snapshot attached.
pub struct Sending {
    /// It stays after its end, because detaching it would add to the downtime.
    walk: Option<Walk>,
    /// These snapshots are of no more use, and go before the next round for the same reason.
    spent: Vec<Draft>,
    mover: Mover,
    name: String,
    volumes: Vec<Outgoing>,
    stage: Stage,
    is_last: bool,
}

struct Outgoing {
    needed: Needed,
    /// This is its position among the guest's volumes.
    position: u64,
    /// The target has this content, or is getting it.
    sent: Option<Draft>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Memory,
    /// The volume with that index is next.
    Before(usize),
    /// That volume is being walked. The flag says that the target has only zeros of it.
    Within(usize, bool),
    Done,
}

impl Moves {
    pub fn describe(&self, guest: &str) -> Result<Migrant> {
        let (mut migrant, needed) = self.survey(self.guests.describe_for_move(guest)?)?;
        self.jobs.run(JobKind::Migrate, &migrant.name.clone(), |job| {
            for (volume, needed) in
                migrant.volumes.iter_mut().zip(needed).filter(|it| !it.1.writable)
            {
                let frozen = self.reader.freeze(&needed.located)?;
                volume.content = Some(self.reader.summary(frozen.located(), job)?);
            }
            Ok(migrant)
        })
    }

    /// Describes a guest but for the content of its volumes.
    fn survey(&self, guest: Description) -> Result<(Migrant, Vec<Needed>)> {
        let Description { name, config, layout, is_outdated, .. } = guest;
        let needed = self.needed_by(config.clone())?;
        let stored = match self.configs.get(&name) {
            Err(NotStored(_)) => None,
            Ok(stored) if !self.backups.needs_just(&stored, &needed) => {
                return Err(Error::StoredDiffers(name).into());
            }
            stored => Some(stored?),
        };
        let stored = stored.map(|Definition { config, overrides, autostart, order }| {
            StoredMigrant { config, overrides, autostart, order, is_newer: is_outdated }
        });
        let mut volumes = Vec::new();
        for Needed { located: Located { backend, volume }, uses, .. } in &needed {
            let volume = self.catalog.ask(backend.domain.id)?.find(&volume.name)?;
            volumes.push(MigrantVolume {
                name: volume.name,
                backend: backend.name.clone(),
                uses: uses.clone(),
                size_bytes: volume.bytes,
                used_bytes: volume.mapped_bytes,
                origin: volume.origin.into(),
                content: None,
            });
        }
        Ok((Migrant { name, config, layout, stored, volumes }, needed))
    }

    pub fn depart(
        &self,
        guest: &str,
        Migrate { migrant, invitation }: Migrate,
        role: Role,
    ) -> Result<Move> {
        let ticket = hex::decode(invitation.ticket).ok().and_then(|it| mover_protocol::decode(&it));
        let (ticket, state): (Ticket, _) = (ticket.ok_or(Error::BadTicket)?, MoveState::Sending);
        let id = hex::encode(ticket.id());
        let turn = self.sessions.open(&id)?;
        let guest = self.guests.begin_leaving(guest, &id, state)?;
        let (domain, (mut now, needed)) = (guest.domain, self.survey(guest)?);
        for (now, then) in now.volumes.iter_mut().zip(&migrant.volumes) {
            (now.used_bytes, now.content) = (then.used_bytes, then.content);
        }
        if now != migrant {
            return Err(Error::Changed(now.name).into());
        }
        let (name, job) = (now.name, self.jobs.begin(JobKind::Migrate, &migrant.name));
        let memory_mib = mover_protocol::memory_mib(now.layout.seen_mib);
        let mover = Mover::build(&self.vm, &self.guests, memory_mib, false)?;
        mover.attach(domain.id)?;
        mover.send(domain.id, Purpose::Migrate(ticket), "")?;

        let volumes =
            (0..).zip(needed).filter(|(at, it)| it.writable || invitation.volumes.contains(at));
        let volumes = volumes
            .map(|(at, needed)| Outgoing { needed, position: at.into(), sent: None })
            .collect();
        let (walk, spent, is_last) = Default::default();
        let sending = Sending {
            walk,
            spent,
            mover,
            name: name.clone(),
            volumes,
            stage: Stage::Done,
            is_last,
        };
        turn.park(Session { role, work: Work::Sending(Box::new(sending)), job });
        Ok(Move { id, guest: name, state })
    }
}

impl Sending {
    pub fn begin_round(&mut self, moves: &Moves, id: &str, is_last: bool) -> Result<()> {
        self.walk = None;
        self.spent.clear();
        if is_last {
            moves.guests.suspend(id)?;
        }
        (self.stage, self.is_last) = (Stage::Memory, is_last);
        self.mover.ask(Request::Round { is_last }, &[]).map(drop)
    }

    /// Returns the round's next frame.
    pub fn next(&mut self, moves: &Moves, job: &Running) -> Result<Option<Vec<u8>>> {
        loop {
            job.advance(0)?;
            self.stage = match self.stage {
                Stage::Memory => match self.mover.read()? {
                    Some(bytes) => {
                        let length = bytes.len() as u64;
                        return job
                            .advance(length)
                            .map(|()| Some(Frame::Memory { length }.with(&bytes)));
                    }
                    None => Stage::Before(0),
                },
                Stage::Before(index) if index < self.volumes.len() => self.open(moves, index)?,
                Stage::Before(_) => {
                    self.stage = Stage::Done;
                    return Ok(Some(Frame::End { is_last: self.is_last }.with(&[])));
                }
                Stage::Within(index, is_blank) => {
                    let step = self.walk.as_mut().map_or(Ok(None), |walk| walk.step(job))?;
                    let Some((range, bytes)) = step else {
                        self.stage = Stage::Before(index + 1);
                        continue;
                    };
                    let (volume, offset, length) =
                        (self.volumes[index].position, range.start, bytes.len() as u64);
                    if bytes.iter().any(|byte| *byte != 0) {
                        return Ok(Some(Frame::Data { volume, offset, length }.with(bytes)));
                    }
                    // A long run of zeros must not look like a source that has fallen silent.
                    let length = if is_blank { 0 } else { length };
                    return Ok(Some(Frame::Zeros { volume, offset, length }.with(&[])));
                }
                Stage::Done => return Ok(None),
            };
        }
    }

    /// Takes the next snapshot of a volume, unless it is as it was sent.
    fn open(&mut self, moves: &Moves, index: usize) -> Result<Stage> {
        let Outgoing { needed: Needed { located, .. }, sent, .. } = &mut self.volumes[index];
        let now = moves.catalog.ask(located.backend.domain.id)?.find(&located.volume.name)?;
        if (now.id, now.bytes) != (located.volume.id, located.volume.bytes) {
            return Err(Error::Changed(self.name.clone()).into());
        } else if sent.as_ref().is_some_and(|sent| sent.located.volume.stamp == now.stamp) {
            return Ok(Stage::Before(index + 1));
        }
        self.walk = None;
        let snapshot = moves.unfinished.snapshot(located)?;
        self.walk =
            Some(moves.reader.walk(&snapshot.located, sent.as_ref().map(|it| &it.located))?);
        let is_blank = sent.is_none();
        self.spent.extend(sent.replace(snapshot));
        Ok(Stage::Within(index, is_blank))
    }

    /// Returns the volumes that the guest writes to, once all of it has been sent.
    pub fn written(&self) -> Result<Vec<NotedVolume>> {
        if !self.is_last || self.stage != Stage::Done {
            return Err(xoar_guests::Error::OutOfStep.into());
        }
        let written = self.volumes.iter().filter(|volume| volume.needed.writable);
        Ok(written.map(|volume| noted(&volume.needed.located)).collect())
    }
}
