//! What a host has written to its serial line in this boot, in either emulator.

use std::path::PathBuf;

use crate::wait_for;

pub struct SerialLog(pub PathBuf);

impl SerialLog {
    pub fn read(&self) -> String {
        let log = std::fs::read(&self.0).expect("reading the serial log");
        String::from_utf8_lossy(&log).replace('\r', "")
    }

    /// Waits for a line with `text`, and returns the first.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        self.wait_for_any(&[text])
    }

    /// Waits for a line with one of `texts`, and returns the first.
    #[track_caller]
    pub fn wait_for_any(&self, texts: &[&str]) -> String {
        wait_for(&format!("{texts:?} in {}", self.0.display()), || {
            let log = self.read();
            let mut lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            let found = lines.find(|line| texts.iter().any(|text| line.contains(text)));
            found.map(|line| line.trim_end().to_owned())
        })
    }

    /// Waits for the line `(vm) topic: words` of a probe, and returns its words.
    #[track_caller]
    pub fn words(&self, vm: &str, topic: &str) -> String {
        let start = format!("({vm}) {topic}: ");
        self.wait_for(&start).split_once(&start).expect("the line has it").1.to_owned()
    }

    /// Fails if Xen has complained of itself. A debug build does so more readily.
    #[track_caller]
    pub fn assert_xen_is_well(&self) {
        let signs = ["Assertion '", "Xen BUG", "Xen WARN", "Panic on CPU", "cannot restore"];
        let log = self.read();
        let line = log.lines().find(|line| signs.iter().any(|sign| line.contains(sign)));
        assert_eq!(line, None, "the serial log is {}", self.0.display());
    }
}
