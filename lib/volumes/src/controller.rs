//! Finds the pool among the disks of one controller, and gives it further ones. A disk counts by
//! what its table says, or by the serial number that an administrator gives. The order in which
//! Linux has found the disks never counts.

use crate::gpt::{FORMAT, Gpt};
use crate::layout::Membership;
use crate::protocol::{Content, Drive, Identity};
use crate::{Error, MAX_DISKS, Medium, Pool};

/// The disks of one controller.
pub struct Controller<M>(pub Vec<(Identity, M)>);

/// A disk with volumes. One of format 1 has no membership.
type Ours = (Gpt, Option<Membership>);

fn examine(disk: Box<dyn Medium>) -> Result<Ours, Error> {
    let gpt = Gpt::open(disk)?;
    match gpt.version() {
        0 if gpt.entries().iter().all(|entry| !entry.is_used()) => Err(Error::Blank),
        FORMAT => Membership::of(&gpt).map(|membership| (gpt, Some(membership))),
        _ => Ok((gpt, None)),
    }
}

fn content_of(error: &Error) -> Content {
    match error {
        Error::Blank => Content::Blank,
        Error::Foreign => Content::Foreign,
        Error::Newer(_) => Content::Newer,
        Error::Damaged(_) | Error::MissingDisk(_) | Error::OtherDisk => Content::Damaged,
        Error::TwoTables => Content::Volumes,
        _ => Content::Unusable,
    }
}

/// Picks the error that best says why a controller has no pool.
fn most_telling(errors: impl IntoIterator<Item = Error>) -> Error {
    // A disk that cannot be read may be the one with the volumes.
    let rank = |error: &Error| match error {
        Error::Newer(_) | Error::Damaged(_) => 0,
        Error::Io(_) => 1,
        Error::MissingDisk(_) => 2,
        Error::Blank => 3,
        _ => 4,
    };
    errors.into_iter().min_by_key(rank).unwrap_or(Error::Io("the controller has no disk".into()))
}

impl<M: Medium + Clone + 'static> Controller<M> {
    fn disk(&self, index: usize) -> Box<dyn Medium> {
        Box::new(self.0[index].1.clone())
    }

    fn examine_each(&self) -> impl Iterator<Item = Result<Ours, Error>> {
        (0..self.0.len()).map(|index| examine(self.disk(index)))
    }

    /// Describes the disks, given what came of opening their pool.
    pub fn drives(&self, pool: Result<&Pool, &Error>) -> Vec<Drive> {
        let content = |examined: Result<Ours, Error>| match (examined, pool) {
            (Err(error), _) => content_of(&error),
            (Ok(_), Err(error)) => content_of(error),
            (Ok((_, Some(it))), Ok(pool)) if it.pool == pool.membership().0.pool => {
                Content::Volumes
            }
            (Ok(_), Ok(_)) => content_of(&Error::OtherDisk),
        };
        let describe = |((identity, _), examined): (&(Identity, M), _)| Drive {
            identity: identity.clone(),
            content: content(examined),
        };
        self.0.iter().zip(self.examine_each()).map(describe).collect()
    }

    /// Opens the one pool whose first disk is there, and converts it if it has format 1.
    pub fn open(&self) -> Result<Pool, Error> {
        let (mut ours, mut errors) = (Vec::new(), Vec::new());
        for examined in self.examine_each() {
            examined.map_or_else(|error| errors.push(error), |disk| ours.push(disk));
        }
        let index_of = |(_, membership): &Ours| membership.map_or(0, |it| it.index);
        ours.sort_by_key(index_of);
        let membership = match ours.iter().filter(|disk| index_of(disk) == 0).count() {
            0 if ours.is_empty() => return Err(most_telling(errors)),
            0 => return Err(most_telling(errors.into_iter().chain([Error::MissingDisk(1)]))),
            1 => ours[0].1,
            _ => return Err(Error::TwoTables),
        };
        let Some(membership) = membership else { return Pool::create(ours.swap_remove(0).0) };
        ours.retain(|(_, other)| other.is_some_and(|other| other.pool == membership.pool));
        if !ours.is_sorted_by(|one, next| index_of(one) < index_of(next)) {
            return Err(Error::TwoTables);
        }
        let in_order = (0..).zip(ours).take_while(|(index, disk)| index_of(disk) == *index);
        let disks = in_order.map(|(_, (gpt, _))| gpt).collect();
        Pool::assemble(disks, membership).map_err(|error| match error {
            Error::MissingDisk(_) => most_telling(errors.into_iter().chain([error])),
            other => other,
        })
    }

    /// Gives the pool the disk that is named, or else every blank one, and makes the pool if there
    /// is none. No other [`Pool`] may have these disks open.
    ///
    /// With `erase` the disk may hold other data. Where there is a choice, and before anything of
    /// Xoar's is erased, it must be named. A pool that opens is never erased.
    pub fn init(&self, erase: bool, serial: Option<&str>) -> Result<Pool, Error> {
        let mut opened = self.open();
        let drives = self.drives(opened.as_ref());
        let has_no_pool = matches!(opened, Err(Error::Blank | Error::Foreign | Error::TooSmall(_)));
        let blank = (0..drives.len()).filter(|&index| drives[index].content == Content::Blank);
        let chosen = match serial {
            Some(serial) => {
                let index = drives.iter().position(|drive| drive.identity.serial == serial);
                vec![index.ok_or(Error::NoSuchDisk)?]
            }
            None if erase && has_no_pool && drives.len() > 1 => return Err(Error::WhichDisk),
            None if erase && has_no_pool => vec![0],
            None => blank.collect(),
        };
        for index in chosen {
            match drives[index].content {
                Content::Volumes => break,
                Content::Damaged | Content::Newer if erase => {
                    self.give_up(index, opened.is_err())?;
                    opened = self.open();
                }
                _ if opened.is_err() && !has_no_pool => break,
                Content::Foreign if erase => Gpt::erase(self.disk(index))?,
                Content::Blank => {}
                _ => return Err(examine(self.disk(index)).err().unwrap_or(Error::OtherDisk)),
            }
            opened = self.add(index, opened);
        }
        opened
    }

    /// Erases a disk, and with `is_whole_pool` the other disks of its pool too.
    fn give_up(&self, index: usize, is_whole_pool: bool) -> Result<(), Error> {
        let pools = Vec::from_iter(self.examine_each().map(|disk| Some(disk.ok()?.1?.pool)));
        let goes_too =
            |other: usize| is_whole_pool && pools[index].is_some() && pools[other] == pools[index];
        let mut doomed = (0..pools.len()).filter(|&other| other == index || goes_too(other));
        doomed.try_for_each(|other| Gpt::erase(self.disk(other)))
    }

    /// Makes a blank disk the next of the pool, or the first of a new one.
    fn add(&self, index: usize, pool: Result<Pool, Error>) -> Result<Pool, Error> {
        let (first, count) = match pool {
            Ok(pool) => pool.membership(),
            // The disks of a pool whose first disk is gone are left alone.
            Err(Error::Blank | Error::Foreign | Error::MissingDisk(1)) => {
                return Pool::create(Gpt::format(self.disk(index))?);
            }
            Err(error) => return Err(error),
        };
        if count == MAX_DISKS {
            return Err(Error::TooManyDisks(MAX_DISKS as u64));
        }
        let membership = Membership { index: count as u8, ..first };
        membership.publish(&mut Gpt::format(self.disk(index))?, None)?;
        self.open()
    }
}
