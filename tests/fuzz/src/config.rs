//! A guest's or a service VM's file. Every finding can be shown and points into the file, and the
//! way that an editor saved the text changes nothing.

use xoar_config::{Source, check};

use crate::input::files;

pub fn read(input: &[u8]) {
    let source = Source::from_bytes("fuzz.cfg", input);
    let (report, lines) = (check(&source), source.text().split('\n').count());
    for finding in &report.diagnostics {
        assert!(finding.to_string().contains("fuzz.cfg") || finding.line().is_none());
        assert!(finding.line().is_none_or(|line| (1..=lines).contains(&line)));
        assert!(!finding.message.is_empty() && !finding.help.is_empty());
    }
    let windows = format!("\u{feff}{}", source.text().replace('\n', "\r\n"));
    assert_eq!(check(&Source::new("fuzz.cfg", &windows)).json(), report.json());
}

pub fn seeds() -> Vec<Vec<u8>> {
    let folders = ["toolstack/config/tests/xl-configs", "configs/hosts/public-cloud"];
    folders.iter().flat_map(|folder| files(folder, ".cfg")).collect()
}
