//! Carries a guest from one host to another, and finds out afterwards which of them has it. The
//! hosts' [hand-over](xoar_api::handover) keeps it from running twice. Every call blocks.

use std::collections::BTreeSet;
use std::io::{self, Read};

use xoar_api::handover::{self, Outcome};
use xoar_api::{ExportQuery, ImportQuery};
use xoar_api::{Invitation, Migrant, Migrate, Move, MoveState, MoveStep, RoundQuery, Route};
use xoar_config::quoted;

use crate::line::Line;
use crate::names::{Identity, image_volume};
use crate::resources::{Format, ImageSpec, Place};
use crate::toolstack::Result;

/// One end of a migration. A silent host has no line.
pub struct End {
    pub line: Option<Line>,
    pub place: Place,
}

struct Counted(Box<dyn Read>, u64);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1 += *count as u64)
    }
}

/// Describes the guest as it will be at its new place, with that pair's backends and boot files.
fn replant(mut migrant: Migrant, image: &ImageSpec, from: &Place, to: &Place) -> Migrant {
    let moved = |line: &str, from, to| {
        line.replace(&format!("\"backend={from},"), &format!("\"backend={to},"))
    };
    let lines = migrant.config.lines().map(|line| match line.split_once(" = ") {
        Some(("vif", _)) => moved(line, &from.netback, &to.netback) + "\n",
        Some(("disk", _)) => moved(line, &from.blkback, &to.blkback) + "\n",
        _ => format!("{line}\n"),
    });
    migrant.config = lines.collect();
    migrant.volumes.iter_mut().for_each(|volume| volume.backend = to.blkback.clone());
    for (key, file) in image.boot_files() {
        let name = image_volume(file, Format::Raw, &to.blkback);
        migrant.config += &format!("{key} = {}\n", quoted(&name));
        let mut volumes = migrant.volumes.iter_mut();
        volumes
            .find(|it| it.uses.iter().any(|it| it == key))
            .into_iter()
            .for_each(|it| it.name = name.clone());
    }
    migrant
}

/// However this ends, [`judge`] must follow.
pub fn carry(
    id: &Identity,
    image: &ImageSpec,
    (source, from): (&Line, &Place),
    (target, to): (&Line, &Place),
) -> Result<()> {
    let migrant: Migrant = source.call(Route::Migrant(id.vm.clone()))?;
    let invitation: Invitation =
        target.send(Route::Invite, &replant(migrant.clone(), image, from, to))?;
    let begun: Move =
        source.send(Route::Migrate(id.vm.clone()), &Migrate { migrant, invitation })?;
    let (mut rounds, mut last) = (Vec::new(), false);
    while !last {
        last = handover::is_time_to_stop(&rounds);
        let mut round =
            Counted(source.download(Route::SendRound(begun.id.clone(), RoundQuery { last }))?, 0);
        target.upload(Route::ReceiveRound(begun.id.clone()), &mut round)?;
        rounds.push(round.1);
    }
    handover::hand_over(&|step| source.step(&begun.id, step), &|step| target.step(&begun.id, step))
        .map(drop)
}

/// Moves the `count` disks of a guest that does not run. The first arrives last and leaves first, so
/// [`judge`] can tell by it, and must follow however this ends.
pub fn carry_disks(
    id: &Identity,
    count: usize,
    (source, from): (&Line, &Place),
    (target, to): (&Line, &Place),
) -> Result<()> {
    for name in (0..count).rev().map(|index| id.disk(index)) {
        let export =
            ExportQuery { backend: Some(from.blkback.clone()), stream: true, ..Default::default() };
        let import =
            ImportQuery { backend: Some(to.blkback.clone()), stream: true, ..Default::default() };
        let mut content = source.download(Route::ExportVolume(name.clone(), export))?;
        target.upload(Route::ImportVolume(name, import), &mut content)?;
    }
    source.volume(&id.disk(0), &from.blkback)?.map_or(Ok(()), |first| source.delete_volume(first))
}

/// Ends the guest's move as far as the hosts that answer allow, and says where the guest is.
pub fn judge(id: &Identity, source: &End, target: &End) -> Result<Outcome> {
    let outcome = locate(id, source, target)?;
    let other = match outcome {
        Outcome::Moved => &source.line,
        Outcome::Stayed => &target.line,
        Outcome::Unknown => &None,
    };
    other.iter().try_for_each(|line| line.clear(id)).map(|()| outcome)
}

fn locate(id: &Identity, source: &End, target: &End) -> Result<Outcome> {
    // The root disk is on the target once the guest has arrived, and goes from the source after that.
    let has_it = |line: &Line, end: &End| {
        Result::Ok(
            line.volume(&id.disk(0), &end.place.blkback)?.is_some() || line.guest(id)?.is_some(),
        )
    };
    match (&source.line, &target.line) {
        (Some(from), Some(to)) => {
            let sent = departures(from, id)?;
            let ids =
                BTreeSet::from_iter(sent.iter().cloned().chain(to.moves(id)?).map(|it| it.id));
            for id in ids {
                let is_given = sent.iter().any(|it| it.id == id && it.state == MoveState::Given);
                let steps = if is_given { handover::settle } else { handover::call_off };
                if steps(&|step| from.step(&id, step), &|step| to.step(&id, step))?
                    == Outcome::Unknown
                {
                    return Ok(Outcome::Unknown);
                }
            }
            Ok(if !has_it(from, source)? && has_it(to, target)? {
                Outcome::Moved
            } else {
                Outcome::Stayed
            })
        }
        // The target never takes a guest that the source has not given away.
        (Some(from), None) => {
            for Move { id, .. } in departures(from, id)? {
                if from.step(&id, MoveStep::Cancel)? == MoveState::Given {
                    return Ok(Outcome::Unknown);
                }
            }
            Ok(if has_it(from, source)? { Outcome::Stayed } else { Outcome::Moved })
        }
        // The source never runs a guest again that the target has taken.
        (None, Some(to)) => {
            to.moves(id)?.iter().try_for_each(|it| to.step(&it.id, MoveStep::Cancel).map(drop))?;
            Ok(if has_it(to, target)? { Outcome::Moved } else { Outcome::Unknown })
        }
        (None, None) => Ok(Outcome::Unknown),
    }
}

/// Returns the guest's migrations away from a host. That host forgets those that came to it.
pub fn departures(line: &Line, id: &Identity) -> Result<Vec<Move>> {
    let is_over = |it: &Move| matches!(it.state, MoveState::Arrived | MoveState::Discarded);
    let (over, open): (Vec<_>, _) = line.moves(id)?.into_iter().partition(is_over);
    over.iter().try_for_each(|it| line.step(&it.id, MoveStep::Finish).map(drop)).map(|()| open)
}
