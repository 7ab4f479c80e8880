//! Writes a file that gets its name only when it is whole, so that no interruption leaves a part.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};

/// A file that is not whole yet has no name, or else one that starts with this.
pub const DRAFT_PREFIX: &str = ".xoar-draft-";

/// Replaces `path` with what `fill` writes. The file and its name are on the disk afterwards.
pub fn replace<T>(path: &Path, fill: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    let fill = |file: &File| fill(file).and_then(|result| file.sync_all().map(|()| result));
    let mut drafts = tempfile::Builder::new();
    drafts.prefix(DRAFT_PREFIX);
    let flags = OFlags::TMPFILE | OFlags::WRONLY;
    let (result, draft) = match open(folder, flags, Mode::RUSR | Mode::WUSR) {
        Ok(nameless) => {
            let file = File::from(nameless);
            let own = format!("/proc/self/fd/{}", file.as_raw_fd());
            let link = |name: &Path| Ok(linkat(CWD, &own, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
            (fill(&file)?, drafts.make_in(folder, link)?.into_temp_path())
        }
        // Some filesystems, such as NFS, have no such files.
        Err(_) => {
            let named = drafts.tempfile_in(folder)?;
            (fill(named.as_file())?, named.into_temp_path())
        }
    };
    draft.persist(&path)?;
    // A folder that can be written need not be readable.
    File::open(folder).map_or(Ok(()), |folder| folder.sync_all()).map(|()| result)
}
