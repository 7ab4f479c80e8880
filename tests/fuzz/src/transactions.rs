//! A transaction's rules, an Inspector's report, and the disks that an Inspector reads.

use std::io::Read;
use std::sync::LazyLock;

use inspection::{Finding, Job, MAX_CHANGES, Report, Task, as_text};
use tainted::Tainted;
use xoar_config::transaction::Rule;

use crate::input::files;

/// A rule that is accepted is written as itself, and its path is the one that was typed.
pub fn rule(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    match text.parse::<Rule>() {
        Ok(rule) => {
            assert_eq!(rule.to_string().parse().as_ref(), Ok(&rule));
            let names = |path: &str| {
                Vec::from_iter(
                    path.split('/').skip(1).filter(|it| !it.is_empty()).map(String::from),
                )
            };
            assert_eq!(names(&rule.path), names(text.trim_end()));
            assert!(rule.path.starts_with('/') && !rule.path.contains(['*', '\0']));
            assert!(!names(&rule.path).iter().any(|name| name == "." || name == ".."));
        }
        Err(refusal) => assert!(!refusal.message.is_empty() && !refusal.help.is_empty()),
    }
}

pub fn rule_seeds() -> Vec<Vec<u8>> {
    ["write:/usr/local/bin", "read:xvdb:/home/secret/", " Read : //a b/c"].map(Vec::from).into()
}

fn job(task: Task) -> Job {
    Job { paths: vec!["/bin".into(), "/home".into()], task }
}

pub fn report(input: &[u8]) {
    let Some(report) = Report::decode(Tainted::new(input), &job(Task::Locate)) else { return };
    assert!(report.changes.len() <= MAX_CHANGES);
    assert!(report.changes.iter().all(|it| !as_text(&it.path).contains(char::is_control)));
    assert!(report.findings.iter().all(|it| !matches!(it, Finding::Denied(2.., _))));
    assert!(
        report.found.iter().chain(report.places.iter().map(|it| &it.1)).all(|index| *index < 2)
    );
}

pub fn report_seeds() -> Vec<Vec<u8>> {
    disk_seeds().iter().flat_map(|seed| inspect(seed)).map(|report| report.encode()).collect()
}

struct Image(Vec<u8>);

impl inspector::Disk for Image {
    fn bytes(&self) -> u64 {
        self.0.len() as u64
    }

    fn read(&self, offset: u64, to: &mut [u8]) -> Result<(), inspector::Error> {
        to.copy_from_slice(&self.0[offset as usize..][..to.len()]);
        Ok(())
    }
}

/// This ext4 has a journal to replay, attributes, links and a tree of extents. With it come the
/// offsets of its bytes that are not zero, which are those worth changing.
static SAMPLE: LazyLock<(Image, Vec<usize>)> = LazyLock::new(|| {
    let mut bytes = Vec::new();
    let packed = files("tests/fuzz/samples", "ext4.gz").remove(0);
    flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut bytes).expect("a sample");
    let used = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
    (Image(bytes), used)
});

/// Each four bytes of the input change one byte of the sample.
fn inspect(input: &[u8]) -> [Report; 2] {
    let ((old, used), mut changed) = (&*SAMPLE, Vec::new());
    let mut new = Image(old.0.clone());
    for &[low, high, step, value] in input.as_chunks().0 {
        let at =
            used[usize::from(u16::from_le_bytes([low, high])) % used.len()] + usize::from(step % 8);
        new.0[at] = value;
        changed.push(at as u64..at as u64 + 1);
    }
    changed.sort_by_key(|range| range.start);
    changed.dedup();
    [
        inspector::inspect(&job(Task::Compare(changed)), old, &new),
        inspector::inspect(&job(Task::Locate), &new, &new),
    ]
}

pub fn disk(input: &[u8]) {
    for report in inspect(input) {
        assert_eq!(
            Report::decode(Tainted::new(&report.encode()), &job(Task::Locate)),
            Some(report)
        );
    }
}

pub fn disk_seeds() -> Vec<Vec<u8>> {
    (0..16).map(|seed| vec![37 * (seed % 7), seed, 0, 1, seed, 3 * seed, 0, 2]).collect()
}
