//! What a Toolstack asks an Inspector, and what that answers.
//!
//! An Inspector has one disk of a transaction as it was and as it is, both read-only, and a scratch
//! volume. It finds its [`Job`] at the start of that volume, writes its [`Report`] there, and powers
//! off. A guest's filesystem may take an Inspector over, so nothing in a report is trusted.
#![no_std]

extern crate alloc;

mod bounded;
mod capture;

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt::Write;
use core::ops::Range;

use serde::{Deserialize, Serialize};
use tainted::Tainted;

use bounded::at_most;
pub use capture::Capture;

/// The program's file in a Toolstack's initrd.
pub const PROGRAM: &str = "/inspector";
pub const MEMORY_MIB: u32 = 64;
/// The scratch volume, the disk as it was, and the disk as it is.
pub const VDEVS: [&str; 3] = ["xvda", "xvdb", "xvdc"];
pub const SCRATCH_BYTES: usize = 2 << 20;
/// A message starts with its mark and its length.
pub const HEADER: usize = 8;
/// The changes of a report take about this many bytes at most. Further ones are only counted.
pub const MAX_LISTED_BYTES: usize = 1 << 20;
pub const MAX_CHANGES: usize = 20_000;
pub const MAX_FINDINGS: usize = 16;
/// A job has at most this many changed ranges.
pub const MAX_CHANGED: usize = 50_000;
/// The files of a disk's `read:` rules may lie in this many places.
pub const MAX_PLACES: usize = 8192;
/// A path has at most this many bytes, as in Linux.
pub const MAX_PATH: usize = 4096;

const JOB: [u8; 4] = *b"job1";
const REPORT: [u8; 4] = *b"rep1";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    /// These are absolute, and each stands for all that is below it.
    pub paths: Vec<String>,
    pub task: Task,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Task {
    /// Finds the bytes of the old disk that the paths' files and folders have.
    Locate,
    /// Lists what differs, and what of that is below the paths. Outside these ascending ranges of
    /// bytes, the two disks are the same.
    Compare(Vec<Range<u64>>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    #[serde(deserialize_with = "at_most::<_, _, MAX_CHANGES>")]
    pub changes: Vec<Change>,
    /// This many further changes were judged, and are not listed.
    pub omitted: u64,
    #[serde(deserialize_with = "at_most::<_, _, MAX_FINDINGS>")]
    pub findings: Vec<Finding>,
    /// Each is a range of bytes, and the index of the path that it belongs to.
    #[serde(deserialize_with = "at_most::<_, _, MAX_PLACES>")]
    pub places: Vec<(Range<u64>, u16)>,
    /// These are the indices of the paths that were located.
    #[serde(deserialize_with = "at_most::<_, _, MAX_PLACES>")]
    pub found: Vec<u16>,
    /// The search passed over these partitions, which have no filesystem that it reads.
    #[serde(deserialize_with = "at_most::<_, _, MAX_FINDINGS>")]
    pub unread: Vec<Partition>,
}

/// A partition's number, or 0 for a disk that has no table.
pub type Partition = u32;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub partition: Partition,
    pub how: How,
    pub is_folder: bool,
    pub path: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum How {
    Added,
    Modified,
    Deleted,
}

/// A reason not to commit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finding {
    /// A change is below the path with that index.
    Denied(u16, Change),
    /// A byte has changed that no filesystem has, as in a boot sector or a partition table.
    Outside(u64),
    NotUnderstood(Partition, String),
}

fn encode(mark: [u8; 4], message: &impl Serialize) -> Vec<u8> {
    // These types always serialise, and an empty message would be refused by its reader.
    let body = postcard::to_allocvec(message).unwrap_or_default();
    [&mark[..], &(body.len() as u32).to_le_bytes(), &body].concat()
}

/// Says how many bytes a message has in all, from its first [`HEADER`] bytes.
pub fn length(header: Tainted<[u8; HEADER]>) -> Option<usize> {
    let stated = header.map(|[_, _, _, _, length @ ..]| u32::from_le_bytes(length) as usize);
    Some(HEADER + stated.at_most(SCRATCH_BYTES - HEADER)?)
}

fn decode<'a, T: Deserialize<'a>>(mark: [u8; 4], bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(&mark)?.get(HEADER - mark.len()..)?).ok()
}

impl Job {
    pub fn encode(&self) -> Vec<u8> {
        encode(JOB, self)
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        decode(JOB, bytes)
    }
}

impl Report {
    pub fn encode(&self) -> Vec<u8> {
        encode(REPORT, self)
    }

    /// Returns a report that keeps to the limits, and names only paths that `job` has.
    pub fn decode(bytes: Tainted<&[u8]>, job: &Job) -> Option<Self> {
        let report = bytes.validate(|bytes| decode::<Self>(REPORT, bytes).ok_or(()));
        report.ok().filter(|report| report.is_sound(job.paths.len()))
    }

    fn is_sound(&self, paths: usize) -> bool {
        let is_path = |index: &u16| usize::from(*index) < paths;
        let is_change = |it: &Change| it.path.starts_with(b"/") && it.path.len() <= MAX_PATH;
        let is_finding = |finding: &Finding| match finding {
            Finding::Denied(index, change) => is_path(index) && is_change(change),
            Finding::Outside(_) => true,
            Finding::NotUnderstood(_, why) => why.len() <= MAX_PATH,
        };
        self.changes.iter().all(is_change)
            && self.findings.iter().all(is_finding)
            && self.found.iter().all(is_path)
            && self.places.iter().all(|(range, index)| !range.is_empty() && is_path(index))
            && self.places.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start)
    }
}

/// Writes any bytes as one line of text. Different bytes give different text.
pub fn as_text(bytes: &[u8]) -> String {
    let mut text = String::new();
    let escape = |text: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| _ = write!(text, "\\x{byte:02x}"));
    };
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            match c.is_control() || reorders || c == '\\' {
                true => escape(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes()),
                false => text.push(c),
            }
        }
        escape(&mut text, chunk.invalid());
    }
    text
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;

    #[test]
    fn a_report_that_breaks_its_limits_is_refused() {
        let job = Job { paths: vec!["/a".into()], task: Task::Locate };
        let passes =
            |report: Report| Report::decode(Tainted::new(&report.encode()), &job).is_some();
        let change = |path: &[u8]| Change {
            partition: 0,
            how: How::Added,
            is_folder: false,
            path: path.into(),
        };
        let none = Report::default;
        assert!(passes(Report { changes: vec![change(b"/a")], found: vec![0], ..none() }));
        assert!(!passes(Report { changes: vec![change(b"a")], ..none() }));
        assert!(!passes(Report { changes: vec![change(b"/"); MAX_CHANGES + 1], ..none() }));
        assert!(!passes(Report { findings: vec![Finding::Denied(1, change(b"/"))], ..none() }));
        assert!(!passes(Report { places: vec![(0..9, 0), (8..10, 0)], ..none() }));
        assert!(Report::decode(Tainted::new(&job.encode()), &job).is_none(), "an unanswered job");
    }

    #[test]
    fn a_name_cannot_forge_a_line_or_steer_a_terminal() {
        assert_eq!(as_text(b"/gr\xc3\xbcn\n\x1b[2J\xff\\x41"), r"/grün\x0a\x1b[2J\xff\x5cx41");
    }
}
