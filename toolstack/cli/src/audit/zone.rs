//! This machine's time zone, in a form that `--zone` takes.

use std::{env, fs};

/// The zone of `TZ` or `/etc/localtime`, as the C library finds it.
pub fn local() -> String {
    let named = env::var("TZ").unwrap_or("/etc/localtime".into());
    let named = named.trim_start_matches(':');
    if !named.starts_with('/') {
        return from_posix(named);
    }
    let file = fs::canonicalize(named).unwrap_or_default();
    if let Some((_, zone)) = file.to_string_lossy().split_once("/zoneinfo/") {
        return zone.into();
    }
    // A copy of a zone's file has no name, and ends with its present rule.
    let bytes = fs::read(file).unwrap_or_default();
    let rule =
        bytes.strip_suffix(b"\n").and_then(|bytes| bytes.rsplit(|byte| *byte == b'\n').next());
    from_posix(&String::from_utf8_lossy(rule.unwrap_or_default()))
}

/// In `TZ` a fixed offset counts west of Greenwich, and in `--zone` east. Names and rules stay.
fn from_posix(zone: &str) -> String {
    let offset = zone.trim_start_matches(char::is_alphabetic);
    let digits = offset.trim_start_matches(['+', '-']);
    if zone.is_empty() || digits == "0" {
        "UTC".into()
    } else if digits.is_empty() || !digits.chars().all(|c| c.is_ascii_digit() || c == ':') {
        zone.into()
    } else {
        format!("{}{digits}", if offset.starts_with('-') { '+' } else { '-' })
    }
}
