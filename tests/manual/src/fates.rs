//! Which test runs each example, and why the others are not run.
//!
//! `every_example_is_run_or_has_a_reason_not_to_be` fails on one that is in neither table. A block
//! that is fenced as `text` is a drawing, a synopsis or output, and no example.

use Runner::*;

use crate::{Example, examples};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runner {
    /// Every block of `key = value` lines goes through `xoar check`, in `toolstack/cli/tests`.
    Check,
    /// Every block of Rust is compiled, as a doctest of this crate.
    Compiler,
    /// `xoar lab up` reads it as a `lab.json`, in `toolstack/cli/tests`.
    LabFile,
    /// Against a real PostgreSQL, in `toolstack/cli/tests`.
    Database,
    /// On a booted host, in the system test `examples`.
    Lab,
    /// On the disks of a host that has lost its power, in the system test `storage`.
    Rescue,
    /// From the package and on a booted host, in the system test `operator`.
    Operator,
    /// With a booted host and Debian's Prometheus, in the system test `network`.
    Network,
    /// With a Debian image that has cloud-init, in the system test `cloud`.
    Cloud,
}

/// The page, the start of the block, and its runner, which takes them in this order.
pub const RUN: &[(&str, &str, Runner)] = &[
    ("README.md", "make iso", Lab),
    ("docs/api.md", "curl ", Lab),
    ("docs/operating.md", "xoar context add", Lab),
    ("docs/microreboots.md", "xoar service status", Lab),
    ("docs/operating.md", "xoar list", Lab),
    ("docs/storage.md", "$ xoar volume init", Lab),
    ("docs/nanos.md", "xoar volume import hello", Lab),
    ("docs/guests.md", "xoar create -c", Lab),
    ("docs/spares.md", "xoar define", Lab),
    ("docs/manifests.md", "xoar create -c", Lab),
    ("docs/transactions.md", "xoar create -F", Lab),
    ("docs/private-applications.md", "ssh-keygen", Lab),
    ("docs/storage.md", "$ xoar rescue list", Rescue),
    ("docs/lab.md", "{", LabFile),
    ("docs/networking.md", "xoar bridge add", Network),
    ("docs/monitoring.md", "rule_files:", Network),
    ("docs/audit.md", "$ sudo -u postgres createdb", Database),
    ("docs/audit.md", "$ xoar audit exposed", Database),
    ("docs/audit.md", "$ xoar audit guest", Database),
    ("docs/installing.md", "mkdir rack4", Operator),
    ("docs/installing.md", "xoar image", Operator),
    ("docs/installing.md", "xoar context add", Operator),
    ("docs/installing.md", "xoar volume import debian.qcow2", Operator),
    ("docs/installing.md", "xoar console", Operator),
    ("docs/installing.md", "xoar autostart", Operator),
    ("docs/installing.md", "xoar volume import debian debian-", Cloud),
    ("docs/installing.md", "for n in", Cloud),
    ("docs/installing.md", "ssh ", Cloud),
    ("docs/updating.md", "xoar host update", Operator),
    ("docs/updating.md", "xoar host images", Operator),
];

/// The start of a line on any page, and why no test runs it.
const NOT_RUN: &[(&str, &str)] = &[
    ("make ", "the tests run inside make, which has built the image and the package for them"),
    ("cargo ", "it starts a test or a fuzzer itself"),
    ("scripts/", "it builds, or it changes the source tree"),
    ("cp -a \"$(scripts/xen-source.sh)\" ", "it copies Xen's source for a build"),
    ("patch ", "it needs the file of a security advisory"),
    ("sudo apt install ", "it would change this machine; `operator` unpacks the package instead"),
    ("sudo dd ", "it erases a USB stick; `operator` gives the image to the lab as one"),
    ("{\"kind\": ", "it is an answer of the API"),
    ("denied ", "it is a line of a log"),
    ("0 | kernel ", "it is a drawing"),
];

impl Runner {
    /// Its examples.
    pub fn examples(self) -> Vec<Example> {
        let mut own = Vec::from_iter(examples().into_iter().filter(|it| it.runner() == Some(self)));
        assert!(!own.is_empty(), "{self:?} has no example");
        own.sort_by_key(Example::row);
        own
    }
}

impl Example {
    /// Its place in [`RUN`].
    pub fn row(&self) -> Option<usize> {
        RUN.iter().position(|(page, start, _)| *page == self.page && self.text.starts_with(start))
    }

    pub fn runner(&self) -> Option<Runner> {
        match self.row() {
            Some(row) => Some(RUN[row].2),
            None if self.language == "rust" => Some(Compiler),
            None => (self.text.split_whitespace().nth(1) == Some("=")).then_some(Check),
        }
    }

    /// Its lines as a shell takes them, without those that have a reason not to be run.
    pub fn commands(&self) -> Vec<String> {
        let is_excused = |line: &str| {
            let words = line.split(' ').skip_while(|word| word.contains('='));
            let command = Vec::from_iter(words).join(" ") + " ";
            NOT_RUN.iter().any(|(start, _why)| command.starts_with(start))
        };
        let text = self.text.replace("\\\n", "");
        let lines = text.lines().map(|line| line.trim_start_matches("$ "));
        lines.filter(|line| !line.is_empty() && !is_excused(line)).map(String::from).collect()
    }
}
