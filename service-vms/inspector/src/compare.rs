//! Compares the two versions of a disk: first the bytes that no filesystem has, and then the trees
//! of each filesystem that has changed. A file's content is read only where it may differ.

use alloc::collections::BTreeSet;
use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use inspection::{Change, Finding, How, MAX_PATH};

use crate::disk::{Error, Result, Version};
use crate::ext4::{BOOT_BYTES, Filesystem, Inode, Run};
use crate::findings::Findings;
use crate::partitions::{Area, areas};
use crate::paths::{Path, below, join, meanings};

/// Bytes are compared in pieces of this size.
const PIECE: u64 = 32 << 10;
/// Swap space starts with a page that ends in its mark.
const SWAP_HEADER: u64 = 4096;

pub struct Pair<'a> {
    pub old: &'a Version<'a>,
    pub new: &'a Version<'a>,
    pub changed: &'a [Range<u64>],
}

/// One filesystem as it was and as it is.
struct Trees<'a> {
    disks: &'a Pair<'a>,
    old: Filesystem<'a>,
    new: Filesystem<'a>,
}

/// A path that may not change, and the index of its rule.
struct Forbidden {
    path: Path,
    is_tree: bool,
    rule: u16,
}

impl Pair<'_> {
    pub fn compare(&self, rules: &[String], findings: &mut Findings) -> Result<()> {
        if self.old.bytes() != self.new.bytes() {
            return Err(Error::Unsupported("another size than before"));
        }
        // A new table differs outside the old one's partitions, so only the old one is read.
        let mut end = 0;
        for area in areas(self.old)? {
            self.require_same(end..area.bytes.start, findings)?;
            let outcome = self.compare_area(&area, rules, findings);
            findings.note(area.partition, outcome);
            end = area.bytes.end;
        }
        self.require_same(end..self.old.bytes(), findings)
    }

    /// Returns the parts of `bytes` that the guest may have written to.
    fn touched(&self, bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.changed.partition_point(|range| range.end <= bytes.start);
        let ranges = self.changed[first..].iter().take_while(move |range| range.start < bytes.end);
        ranges.map(move |range| range.start.max(bytes.start)..range.end.min(bytes.end))
    }

    fn first_difference(&self, bytes: Range<u64>) -> Result<Option<u64>> {
        for range in self.touched(bytes) {
            for start in range.clone().step_by(PIECE as usize) {
                let length = PIECE.min(range.end - start) as usize;
                let (old, new) = (self.old.read(start, length)?, self.new.read(start, length)?);
                if let Some(index) = old.iter().zip(&new).position(|(old, new)| old != new) {
                    return Ok(Some(start + index as u64));
                }
            }
        }
        Ok(None)
    }

    fn require_same(&self, bytes: Range<u64>, findings: &mut Findings) -> Result<()> {
        if let Some(offset) = self.first_difference(bytes)? {
            findings.add(Finding::Outside(offset));
        }
        Ok(())
    }

    fn compare_area(&self, area: &Area, rules: &[String], findings: &mut Findings) -> Result<()> {
        let Range { start, end } = area.bytes;
        if self.first_difference(start..end)?.is_none() {
            return Ok(());
        }
        let old = match Filesystem::open(self.old, &area.bytes) {
            Err(Error::NoFilesystem) if self.is_swap(area)? => {
                return self.require_same(start..start + SWAP_HEADER, findings);
            }
            opened => opened?,
        };
        let new = Filesystem::open(self.new, &area.bytes)?;
        self.require_same(start..start + BOOT_BYTES, findings)?;
        self.require_same(old.end().max(new.end())..end, findings)?;

        let trees = Trees { disks: self, old, new };
        let forbidden = trees.forbidden(rules)?;
        trees.walk(|how, inode, path| {
            let covers = |it: &&Forbidden| {
                below(path, &it.path).is_some_and(|rest| it.is_tree || rest.is_empty())
            };
            let rule = forbidden.iter().find(covers).map(|it| it.rule);
            let path = if path.is_empty() { b"/".into() } else { path.into() };
            let (partition, is_folder) = (area.partition, inode.is_folder());
            findings.change(Change { partition, how, is_folder, path }, rule);
        })
    }

    fn is_swap(&self, Area { bytes, .. }: &Area) -> Result<bool> {
        Ok(bytes.end - bytes.start >= SWAP_HEADER
            && self.old.read(bytes.start, SWAP_HEADER as usize)?.ends_with(b"SWAPSPACE2"))
    }
}

impl Trees<'_> {
    /// A rule covers what its path led to, what it leads to now, and the links on both ways.
    fn forbidden(&self, rules: &[String]) -> Result<Vec<Forbidden>> {
        let (mounts, mut all) = ([self.old.mounted_on(), self.new.mounted_on()], Vec::new());
        for (rule, path) in (0..).zip(rules) {
            for filesystem in [&self.old, &self.new] {
                for meaning in meanings(filesystem, &mounts, path)? {
                    let links = meaning.links.into_iter().map(|link| (link, false));
                    let paths = links.chain([(meaning.path, true)]);
                    all.extend(paths.map(|(path, is_tree)| Forbidden { path, is_tree, rule }));
                }
            }
        }
        Ok(all)
    }

    fn walk(&self, mut report: impl FnMut(How, &Inode, &[u8])) -> Result<()> {
        let mut left =
            vec![(Path::new(), [self.old.root()?, self.new.root()?].map(|it| Some(it.number)))];
        let mut folders = BTreeSet::new();
        while let Some((path, [old, new])) = left.pop() {
            let old = old.map(|number| self.old.inode(number)).transpose()?;
            let new = new.map(|number| self.new.inode(number)).transpose()?;
            match (&old, &new) {
                (Some(old), Some(new)) if old.is_folder() == new.is_folder() => {
                    if self.differs(old, new)? {
                        report(How::Modified, new, &path);
                    }
                }
                _ => {
                    old.iter().for_each(|old| report(How::Deleted, old, &path));
                    new.iter().for_each(|new| report(How::Added, new, &path));
                }
            }
            let mut list = |filesystem: &Filesystem, inode: Option<Inode>, is_new: bool| {
                let Some(folder) = inode.filter(Inode::is_folder) else {
                    return Ok(Default::default());
                };
                match folders.insert((is_new, folder.number)) {
                    true => filesystem.entries(&folder),
                    false => Err(Error::Damaged("a folder with two names")),
                }
            };
            let (old, new) = (list(&self.old, old, false)?, list(&self.new, new, true)?);
            let added = new.keys().filter(|name| !old.contains_key(*name));
            for name in old.keys().chain(added).rev() {
                if path.len() + name.len() >= MAX_PATH {
                    return Err(Error::Unsupported("a path of over 4,096 bytes"));
                }
                left.push((join(&path, name), [old.get(name).copied(), new.get(name).copied()]));
            }
        }
        Ok(())
    }

    /// A folder's entries are changes of their own, so its size and its times do not count.
    fn differs(&self, old: &Inode, new: &Inode) -> Result<bool> {
        if old.rights() != new.rights() || self.old.attributes(old)? != self.new.attributes(new)? {
            return Ok(true);
        } else if old.is_folder() {
            return Ok(false);
        }
        Ok((old.size(), old.modified(), old.held()) != (new.size(), new.modified(), new.held())
            || self.content_differs(old, new)?)
    }

    fn content_differs(&self, old: &Inode, new: &Inode) -> Result<bool> {
        let (old_runs, new_runs) = (self.old.runs(old)?, self.new.runs(new)?);
        let mut position = 0;
        while position < new.size() {
            let (was, old_end) = Run::find(&old_runs, position);
            let (is, new_end) = Run::find(&new_runs, position);
            let length = old_end.min(new_end).min(new.size()) - position;
            let is_same_place = was == is && !is.is_some_and(|at| self.may_differ(at..at + length));
            if is_same_place {
                position += length;
                continue;
            }
            let length = length.min(PIECE) as usize;
            let read = |filesystem: &Filesystem, at: Option<u64>| {
                at.map_or_else(|| Ok(vec![0; length]), |at| filesystem.read(at, length))
            };
            let is_untouched = was == is && !is.is_some_and(|at| self.may_differ(at..at + PIECE));
            if !is_untouched && read(&self.old, was)? != read(&self.new, is)? {
                return Ok(true);
            }
            position += length as u64;
        }
        Ok(false)
    }

    /// `bytes` count from the filesystem's start.
    fn may_differ(&self, bytes: Range<u64>) -> bool {
        let on_disk = self.new.start() + bytes.start..self.new.start() + bytes.end;
        self.disks.touched(on_disk).next().is_some()
            || [&self.old, &self.new].iter().any(|it| it.is_replayed(&bytes))
    }
}
