//! Finds the bytes of a disk that hold the files and folders of `read:` rules.

use alloc::collections::BTreeSet;
use alloc::string::String;
use alloc::vec::Vec;

use inspection::{MAX_PLACES, Report};

use crate::disk::{Error, Result, Version};
use crate::ext4::Filesystem;
use crate::findings::Findings;
use crate::partitions::{Area, areas};
use crate::paths::meanings;

pub fn disk(disk: &Version, paths: &[String], findings: &mut Findings) -> Result<()> {
    for area in areas(disk)? {
        match search(disk, &area, paths, &mut findings.report) {
            Err(Error::NoFilesystem) => findings.report.unread.push(area.partition),
            outcome => findings.note(area.partition, outcome),
        }
    }
    merge(&mut findings.report).inspect_err(|_| findings.report.places.clear())
}

fn search(disk: &Version, area: &Area, paths: &[String], report: &mut Report) -> Result<()> {
    let (filesystem, mut seen) = (Filesystem::open(disk, &area.bytes)?, BTreeSet::new());
    for (index, path) in (0..).zip(paths) {
        let meant = meanings(&filesystem, &[filesystem.mounted_on()], path)?;
        let mut left = Vec::from_iter(meant.into_iter().filter_map(|it| Some(it.inode?.number)));
        report.found.extend((!left.is_empty()).then_some(index));
        while let Some(number) = left.pop() {
            if seen.insert(number) {
                let inode = filesystem.inode(number)?;
                left.extend(filesystem.entries(&inode)?.into_values());
                let runs = filesystem.runs(&inode)?;
                report.places.extend(runs.iter().map(|run| (filesystem.place(run), index)));
            }
            if report.places.len() > 16 * MAX_PLACES {
                merge(report)?;
            }
        }
    }
    Ok(())
}

/// Sorts the places, and joins those that overlap or that continue one of the same path.
fn merge(Report { places, .. }: &mut Report) -> Result<()> {
    places.sort_by_key(|(range, _)| range.start);
    places.dedup_by(|(next, path), (last, own)| {
        let joins = next.start < last.end || next.start == last.end && path == own;
        last.end = if joins { last.end.max(next.end) } else { last.end };
        joins
    });
    if places.len() > MAX_PLACES { Err(Error::Scattered) } else { Ok(()) }
}
