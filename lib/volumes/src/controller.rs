//! Chooses among the disks of one controller: by the table that one of them holds, or by the serial
//! number that an administrator gives. The order in which Linux has found them never counts.

use crate::protocol::{Content, Drive, Identity};
use crate::{Error, Medium, Table};

/// The disks of one controller.
pub struct Controller<M>(pub Vec<(Identity, M)>);

/// What a disk holds, given what came of opening it.
fn content<M>(opened: &Result<Table<M>, Error>) -> Content {
    match opened {
        Ok(_) => Content::Volumes,
        Err(Error::Blank) => Content::Blank,
        Err(Error::Foreign) => Content::Foreign,
        Err(Error::Newer(_)) => Content::Newer,
        Err(Error::Damaged(_)) => Content::Damaged,
        Err(_) => Content::Unusable,
    }
}

impl Content {
    fn is_ours(self) -> bool {
        matches!(self, Self::Volumes | Self::Newer | Self::Damaged)
    }
}

impl<M: Medium + Clone> Controller<M> {
    fn open_each(&self) -> impl Iterator<Item = Result<Table<M>, Error>> {
        self.0.iter().map(|(_, disk)| Table::open(disk.clone()))
    }

    pub fn drives(&self) -> Vec<Drive> {
        let describe = |((identity, _), opened): (&(Identity, M), _)| Drive {
            identity: identity.clone(),
            content: content(&opened),
        };
        self.0.iter().zip(self.open_each()).map(describe).collect()
    }

    /// Opens the one disk that has a table of ours.
    pub fn open(&self) -> Result<Table<M>, Error> {
        let mut opened = Vec::from_iter(self.open_each());
        if opened.iter().filter(|opened| content(opened).is_ours()).count() > 1 {
            return Err(Error::TwoTables);
        }
        // A disk that cannot be read may be the one with the volumes.
        opened.sort_by_key(|opened| match opened {
            _ if content(opened).is_ours() => 0,
            Err(Error::Io(_)) => 1,
            Err(Error::Blank) => 2,
            _ => 3,
        });
        opened.into_iter().next().unwrap_or(Err(Error::Io("the controller has no disk".into())))
    }

    /// Opens the disk that has a table, or else gives one a table. Where there is a choice, and
    /// before a table of ours is erased, the disk must be named.
    pub fn init(&self, erase: bool, serial: Option<&str>) -> Result<Table<M>, Error> {
        let drives = self.drives();
        let named = |serial: &str| {
            let index = drives.iter().position(|drive| drive.identity.serial == serial);
            index.ok_or(Error::NoSuchDisk)
        };
        let named = serial.map(named).transpose()?;
        let those = |wanted: &dyn Fn(Content) -> bool| {
            Vec::from_iter((0..drives.len()).filter(|&index| wanted(drives[index].content)))
        };
        let index = match (named, &those(&Content::is_ours)[..]) {
            (Some(index), []) => index,
            (Some(index), &[ours]) if index == ours => index,
            (Some(_), [_]) => return Err(Error::OtherDisk),
            (None, []) => match those(&|content| erase || content == Content::Blank)[..] {
                [] => return self.open(),
                [only] => only,
                _ => return Err(Error::WhichDisk),
            },
            _ => return self.open(),
        };
        Table::format(self.0[index].1.clone(), erase)
    }
}
