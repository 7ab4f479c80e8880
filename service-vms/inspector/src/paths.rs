//! Says which files of a filesystem a rule's path means.
//!
//! The path counts from the filesystem's root, and also from the root of the guest if the
//! filesystem says where it was last mounted. Symbolic links are followed. Each of these readings
//! only adds to what a rule covers.

use alloc::vec;
use alloc::vec::Vec;

use crate::disk::{Error, Result};
use crate::ext4::{Filesystem, Inode};

/// Linux follows no more links in one path.
const MAX_LINKS: usize = 40;

/// A path is kept with a slash before each name, so the root is empty.
pub type Path = Vec<u8>;

pub fn join(folder: &[u8], name: &[u8]) -> Path {
    [folder, b"/", name].concat()
}

/// Returns what is left of `path` below `folder`, if it is that folder or lies in it.
pub fn below<'a>(path: &'a [u8], folder: &[u8]) -> Option<&'a [u8]> {
    path.strip_prefix(folder).filter(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

fn plain(path: &[u8]) -> Path {
    names(path).fold(Path::new(), |path, name| join(&path, name))
}

/// Where a path leads.
pub struct Meaning {
    pub path: Path,
    /// It is absent if nothing has that path.
    pub inode: Option<Inode>,
    /// These are the symbolic links on the way.
    pub links: Vec<Path>,
}

/// `mounts` are the folders on which the filesystem may be mounted.
pub fn meanings(filesystem: &Filesystem, mounts: &[&[u8]], rule: &str) -> Result<Vec<Meaning>> {
    let mut mounts = Vec::from_iter(mounts.iter().map(|mount| plain(mount)).chain([Path::new()]));
    mounts.sort();
    mounts.dedup();
    let (rule, mut all) = (plain(rule.as_bytes()), Vec::new());
    for mount in &mounts {
        if let Some(inside) = below(&rule, mount).or(below(mount, &rule).map(|_| &[][..])) {
            all.push(follow(filesystem, mount, inside)?);
        }
    }
    Ok(all)
}

fn follow(filesystem: &Filesystem, mount: &[u8], path: &[u8]) -> Result<Meaning> {
    let mut left = Vec::from_iter(names(path).rev().map(Vec::from));
    let (mut way, mut links) = (vec![(Path::new(), Some(filesystem.root()?))], Vec::new());
    while let Some(name) = left.pop() {
        if name == b".." {
            way.truncate((way.len() - 1).max(1));
            continue;
        }
        let (folder, inode) = &way[way.len() - 1];
        let entries = inode.as_ref().map(|it| filesystem.entries(it)).transpose()?;
        let number = entries.and_then(|entries| entries.get(&name).copied());
        let (path, inode) =
            (join(folder, &name), number.map(|it| filesystem.inode(it)).transpose()?);
        let Some(link) = inode.as_ref().filter(|inode| inode.is_link()) else {
            way.push((path, inode));
            continue;
        };
        if links.len() == MAX_LINKS {
            return Err(Error::Damaged("a loop of symbolic links in a rule's path"));
        }
        links.push(path);
        let mut target = filesystem.target(link)?;
        if target.starts_with(b"/") {
            way.truncate(1);
            let whole = plain(&target);
            target = below(&whole, mount).unwrap_or(&whole).into();
        }
        left.extend(names(&target).rev().map(Vec::from));
    }
    let (path, inode) = way.swap_remove(way.len() - 1);
    Ok(Meaning { path, inode, links })
}
