//! Disk images that the standard tools make and change, and what the Inspector says of them.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use inspection::{Finding, How, Job, Report, Task, as_text};
use inspector::{Disk, Error};

const BLOCK: usize = 64 << 10;

#[derive(Clone)]
pub struct Image(pub Vec<u8>);

impl Disk for Image {
    fn bytes(&self) -> u64 {
        self.0.len() as u64
    }

    fn read(&self, offset: u64, to: &mut [u8]) -> Result<(), Error> {
        to.copy_from_slice(&self.0[offset as usize..][..to.len()]);
        Ok(())
    }
}

pub fn noise(length: usize, seed: u64) -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1));
    std::iter::successors(Some(seed), next)
        .skip(1)
        .map(|it| (it >> 56) as u8)
        .take(length)
        .collect()
}

impl Image {
    /// Runs a tool on the image, in a folder that has the files `small`, `other` and `large`.
    pub fn after(&self, tool: &str, input: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let files = [("small", 9, 1), ("other", 9, 2), ("large", 700_000, 3)];
        for (name, length, seed) in files {
            fs::write(folder.path().join(name), noise(length, seed)).unwrap();
        }
        fs::write(folder.path().join("image"), &self.0).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("PATH=$PATH:/sbin; {tool}")]).current_dir(&folder);
        let piped = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let complaints = String::from_utf8_lossy(&output.stderr);
        let is_quiet = complaints.lines().all(|line| line.starts_with("debugfs 1"));
        assert!(output.status.success() && is_quiet, "{tool}: {complaints}");
        Self(fs::read(folder.path().join("image")).unwrap())
    }

    /// Runs commands of `debugfs`, which are separated by semicolons.
    pub fn edited(&self, commands: &str) -> Self {
        self.after("debugfs -w -f - image >/dev/null", &commands.replace("; ", "\n"))
    }

    /// Makes a small system on a filesystem with those options of `mke2fs`.
    pub fn system(options: &str) -> Self {
        Self(vec![0; 12 << 20]).after(&format!("mke2fs -q {options} image"), "").edited(
            "mkdir usr; mkdir usr/local; mkdir usr/local/bin; mkdir usr/local/share; mkdir opt; \
             mkdir home; mkdir home/secret; symlink bin usr/local/bin; write large opt/data; \
             write small usr/local/bin/tool; write other home/secret/key; write small opt/note",
        )
    }

    pub fn with(&self, offset: usize, bytes: &[u8]) -> Self {
        let mut copy = self.clone();
        copy.0[offset..][..bytes.len()].copy_from_slice(bytes);
        copy
    }

    /// Says where these bytes last occur.
    pub fn find(&self, bytes: &[u8]) -> usize {
        self.0.windows(bytes.len()).rposition(|it| it == bytes).expect("the bytes are on the disk")
    }

    pub fn locate(&self, paths: &[&str]) -> Report {
        inspect(paths, Task::Locate, self, self)
    }

    /// Tells the Inspector which blocks differ, as the pool does.
    pub fn compare(&self, new: &Self, paths: &[&str]) -> Report {
        let blocks = (0..).step_by(BLOCK).zip(self.0.chunks(BLOCK).zip(new.0.chunks(BLOCK)));
        let changed = blocks.filter(|(_, (old, new))| old != new);
        let changed = changed.map(|(start, (old, _))| start..start + old.len() as u64);
        inspect(paths, Task::Compare(changed.collect()), self, new)
    }
}

fn inspect(paths: &[&str], task: Task, old: &Image, new: &Image) -> Report {
    let job = Job { paths: paths.iter().map(|it| it.to_string()).collect(), task };
    let encoded = inspector::inspect(&job, old, new).encode();
    Report::decode(nanos::Tainted::new(&encoded), &job).expect("a report within its limits")
}

/// Writes each change as `+PATH`, `~PATH` or `-PATH`.
pub fn changes(report: &Report) -> String {
    let sign = |how| {
        ["+", "~", "-"]
            [[How::Added, How::Modified, How::Deleted].iter().position(|it| *it == how).unwrap()]
    };
    Vec::from_iter(report.changes.iter().map(|it| sign(it.how).to_owned() + &as_text(&it.path)))
        .join(" ")
}

pub fn findings(report: &Report) -> String {
    let show = |finding: &Finding| match finding {
        Finding::Denied(rule, change) => format!("rule {rule}: {}", as_text(&change.path)),
        Finding::Outside(offset) => format!("outside at {offset}"),
        Finding::NotUnderstood(partition, why) => format!("partition {partition}: {why}"),
    };
    Vec::from_iter(report.findings.iter().map(show)).join("; ")
}
