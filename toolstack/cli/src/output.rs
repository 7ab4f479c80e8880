//! Writes results and errors. Text passes through [`clean`], so that none can steer a terminal.

use std::fmt;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::json;
pub use xoar_api::word;

/// Prints a line of cleaned text.
macro_rules! say {
    ($($argument:tt)*) => { $crate::output::text(&format!("{}\n", format_args!($($argument)*))) };
}

/// Prints a line of cleaned text to the standard error.
macro_rules! note {
    ($($argument:tt)*) => { $crate::output::note(&format!($($argument)*)) };
}

/// A failure with an exit status of its own. With no message, it has been reported already.
#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    pub message: Option<String>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message.as_deref().unwrap_or_default())
    }
}

impl std::error::Error for Failure {}

/// Removes escape sequences, and the characters that move the cursor or reorder text.
pub fn clean(text: &str) -> String {
    let lines = text.split('\n').map(|line| {
        // Line by line, so that an unfinished sequence cannot swallow the rest of a log.
        let mut line = anstream::adapter::strip_str(line).to_string();
        line.retain(|c| c == '\t' || !is_unsafe(c));
        line
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes bytes as they are. Like any filter, the command ends when its reader has left.
pub fn write(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(141),
        Err(error) => {
            note!("error: cannot write the output: {error}");
            std::process::exit(1)
        }
    }
}

pub fn text(text: &str) {
    write(clean(text).as_bytes());
}

pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", clean(line));
}

/// Prints JSON with its strings intact, and whatever could steer a terminal escaped.
pub fn json(value: &impl Serialize) -> serde_json::Result<()> {
    serde_json::to_string_pretty(value).map(|json| escaped(&json))
}

/// As [`json`], on one line.
pub fn json_line(value: &impl Serialize) -> serde_json::Result<()> {
    serde_json::to_string(value).map(|json| escaped(&json))
}

fn escaped(json: &str) {
    let mut text = String::new();
    for c in json.chars().chain(['\n']) {
        match c {
            c if c != '\n' && is_unsafe(c) => text += &format!("\\u{:04x}", u32::from(c)),
            c => text.push(c),
        }
    }
    write(text.as_bytes());
}

/// Prints columns under one header line.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    self::rows([header.map(String::from)].into_iter().chain(rows).map(Vec::from));
}

/// Prints rows of equal length in columns.
pub fn rows(rows: impl Iterator<Item = Vec<String>>) {
    let cell =
        |text: String| if text.is_empty() { "-".into() } else { clean(&text.replace('\n', " ")) };
    let rows: Vec<Vec<String>> = rows.map(|row| row.into_iter().map(cell).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).filter_map(width));
    for row in &rows {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        say!("{}", cells.collect::<String>().trim_end());
    }
}

/// Prints one `key : value` line, as `xl info` does.
pub fn field(key: &str, value: impl fmt::Display) {
    say!("{key:<23}: {value}");
}

/// Explains a failure on the standard error, and with `--json` also on the standard output.
pub fn report(error: &anyhow::Error, as_json: bool) {
    if let Some(Failure { message: None, .. }) = error.downcast_ref() {
        return;
    }
    let mut object = json!({ "ok": false, "why": format!("{error:#}") });
    if let Some(diagnostic) = error.downcast_ref::<xoar_config::Diagnostic>() {
        note!("{diagnostic}");
        object["why"] = json!(format!("{}; {}", diagnostic.message, diagnostic.help));
        object["line"] = json!(diagnostic.line());
    } else {
        note!("error: {}", format!("{error:#}").trim_start_matches("error: "));
    }
    if let Some(xoar_client::Error::Refused(refusal)) = error.downcast_ref() {
        object["kind"] = json!(refusal.kind);
        object["line"] = json!(refusal.line);
    }
    if as_json {
        let _ = json(&object);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logs_lose_their_escapes_and_keep_their_text() {
        assert_eq!(clean("\x1b[31mred\x1b[0m\r\n\tgrün"), "red\n\tgrün");
        assert_eq!(clean("\x1b]0;title\x07a\x08\u{9b}b\u{202e}c"), "abc");
        assert_eq!(clean("one\x1b]52;never ends\ntwo"), "one\ntwo");
    }
}
