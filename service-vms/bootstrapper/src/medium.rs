//! What the boot medium passes on the command line: the archive's key, and a report of its choice
//! among the host's updates. The medium is trusted, and nothing here may log that line.

use alloc::string::String;
use alloc::vec::Vec;

use host_plan::{Archive, ArchiveError, KEY_OPTION, Key};
use nanos::Boot;

const REPORT_PREFIX: &str = "xoar.";

pub fn archive(boot: &Boot) -> Result<Archive<'static>, ArchiveError> {
    let (text, mut key) = (boot.option(KEY_OPTION).unwrap_or_default(), Key::default());
    hex::decode_to_slice(text, &mut key).map_err(|_| ArchiveError::Key)?;
    Archive::read(boot.module, &key)
}

pub fn asks_for_hardware_report(boot: &Boot) -> bool {
    boot.command_line.split_whitespace().any(|word| word == host_plan::REPORT)
}

/// Whether this is an update's first boot.
pub fn is_trial(boot: &Boot) -> bool {
    boot.option("xoar.trial") == Some("1")
}

/// Returns the words that are for the host's Toolstack.
pub fn report(boot: &Boot) -> String {
    let words = boot.command_line.split_whitespace();
    Vec::from_iter(words.filter(|word| word.starts_with(REPORT_PREFIX))).join(" ")
}
