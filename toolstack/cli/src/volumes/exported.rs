//! Marks the file of an export as raw, so that an import takes its bytes whatever they look like.
//! The mark is an extended attribute, which no guest can write and not every filesystem keeps.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};

const ATTRIBUTE: &str = "user.xoar.export";

/// It stops matching when the file is changed.
fn mark_of(file: &File) -> Option<String> {
    let found = file.metadata().ok()?;
    Some(format!("1 raw {} {}.{:09}", found.len(), found.mtime(), found.mtime_nsec()))
}

/// A file that cannot be marked is still a good export.
pub fn mark(file: &File) {
    if let Some(mark) = mark_of(file) {
        let _ = fsetxattr(file, ATTRIBUTE, mark.as_bytes(), XattrFlags::empty());
    }
}

pub fn is_marked(file: &File) -> bool {
    let mut found = [0; 128];
    let length = fgetxattr(file, ATTRIBUTE, &mut found[..]).unwrap_or(0);
    mark_of(file).is_some_and(|mark| mark.as_bytes() == &found[..length])
}
