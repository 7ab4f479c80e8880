//! Saves a guest. It stays suspended until its client has stored the file, and the snapshots of its
//! disks stay unfinished until then.

use mover_protocol::{Purpose, Request};
use volumes::protocol::{Finish, Pair};
use xoar_api::{JobKind, Move, MoveState, MoveStep, SavedDisk, SavedGuest};

use super::mover::Mover;
use super::parts::{Moves, Session, Work};
use crate::error::Result;
use crate::storage::backup_names::tag;
use crate::storage::backups::id_of;
use crate::storage::catalog::Located;
use crate::storage::jobs::Running;
use crate::storage::unfinished::{Draft, random};

pub struct Saving {
    mover: Mover,
    /// Each writable disk, and its snapshot.
    disks: Vec<(Located, Draft)>,
    is_sent: bool,
}

impl Moves {
    pub fn save(&self, guest: &str) -> Result<Move> {
        let (id, state) = (hex::encode(random::<16>()?), MoveState::Saving);
        let turn = self.sessions.open(&id)?;
        let guest = self.guests.begin_leaving(guest, &id, state)?;
        let job = self.jobs.begin(JobKind::Save, &guest.name);
        let needed = self.needed_by(guest.config.clone())?;
        let memory_mib = mover_protocol::memory_mib(guest.layout.seen_mib);
        let mover = Mover::build(&self.vm, &self.guests, memory_mib, false)?;
        mover.attach(guest.domain.id)?;
        self.guests.suspend(&id)?;

        // The guest repeats each request that it has had no answer to, so BlkBack need not drain.
        let (mut saved, mut disks) =
            (SavedGuest { layout: guest.layout, disks: Vec::new() }, Vec::new());
        for mut disk in needed.into_iter().filter(|disk| disk.writable) {
            let (vdev, Located { backend, volume }) = (disk.uses.remove(0), &disk.located);
            let snapshot = format!("saved+{}+{}+{}", tag(&guest.name), &id[..8], disks.len());
            let draft = self
                .unfinished
                .snapshots(backend, vec![Pair::new(&volume.name, &snapshot)])?
                .remove(0);
            let content = id_of(&draft.located).ok_or(volumes::Error::Protocol)?;
            saved.disks.push(SavedDisk { vdev, snapshot, content });
            disks.push((disk.located, draft));
        }
        mover.send(guest.domain.id, Purpose::Save, &saved.before(&guest.config))?;
        mover.ask(Request::Round { is_last: true }, &[])?;
        let work = Work::Saving(Saving { mover, disks, is_sent: false });
        turn.park(Session { role: xoar_api::Role::Admin, work, job });
        Ok(Move { id, guest: guest.name, state })
    }
}

impl Saving {
    pub fn next(&mut self, job: &Running) -> Result<Option<Vec<u8>>> {
        let piece = self.mover.read()?;
        self.is_sent = piece.is_none();
        job.advance(piece.as_ref().map_or(0, Vec::len) as u64).map(|()| piece)
    }

    /// Keeps the snapshots, and then destroys the guest or resumes it.
    pub fn end(self, moves: &Moves, id: &str, step: MoveStep) -> Result<MoveState> {
        if !self.is_sent {
            return Err(xoar_guests::Error::OutOfStep.into());
        }
        // A guest that was destroyed meanwhile may have been started again on these disks.
        if moves.guests.moves()?.iter().all(|it| it.id != id) {
            return Err(xoar_guests::Error::MoveOver.into());
        }
        let mut kept = Vec::new();
        for (disk, draft) in self.disks {
            let finish = Finish::of(&draft.located.volume);
            kept.push((disk, draft.finish(finish)?.volume));
        }
        let state = moves.guests.step(id, step, &[])?;
        // A request that BlkBack has served late would otherwise count as a change.
        for (Located { backend, volume }, snapshot) in
            kept.iter().filter(|_| step == MoveStep::Finish)
        {
            if moves.catalog.ask(backend.domain.id)?.find(&volume.name)?.stamp != snapshot.stamp {
                let pair = Pair::new(&snapshot.name, &volume.name);
                moves.catalog.change(backend.domain.id)?.revert(vec![pair], false)?;
            }
        }
        Ok(state)
    }
}
