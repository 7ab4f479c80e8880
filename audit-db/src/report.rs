//! An answer as rows of named values, and as CSV. Tenants chose the guests' names in it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub struct Report {
    /// The question, with its times as they were understood.
    pub title: String,
    pub zone: String,
    /// The fields that fit a table. JSON and CSV have all.
    pub columns: &'static [&'static str],
    pub rows: Vec<Row>,
    /// A sentence for each gap in the log that could change the answer.
    pub gaps: Vec<String>,
    /// The time that was asked about: its ends in ISO 8601, and in words.
    pub(crate) window: [Option<String>; 2],
    pub(crate) when: String,
    /// The one host that was asked about.
    pub(crate) host: Option<String>,
    pub(crate) layout: Layout,
}

/// What the rows are to a timeline.
#[derive(Clone, Copy)]
pub(crate) enum Layout {
    /// Periods in which guests depended on service VMs.
    Exposure,
    /// The same, for the VMs of one guest.
    Services,
    /// Guests' lives.
    Lives,
    Moves,
    /// Moments, or rows that have no time.
    Records,
}

#[derive(Serialize)]
#[serde(transparent)]
pub struct Row {
    pub fields: Map<String, Value>,
    /// Its start and end on a timeline, in seconds. No end means that it goes on.
    #[serde(skip)]
    pub(crate) span: Option<(f64, Option<f64>)>,
}

impl From<Map<String, Value>> for Row {
    fn from(mut fields: Map<String, Value>) -> Self {
        let [since, until] = ["_since", "_until"].map(|key| fields.remove(key)?.as_f64());
        Self { fields, span: since.map(|since| (since, until)) }
    }
}

impl<'de> Deserialize<'de> for Row {
    fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        Map::deserialize(source).map(Self::from)
    }
}

impl Row {
    /// A field as text; empty for none.
    pub fn text(&self, column: &str) -> String {
        fn text(value: &Value) -> String {
            match value {
                Value::Null => String::new(),
                Value::String(string) => string.clone(),
                Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
                other => other.to_string(),
            }
        }
        self.fields.get(column).map(text).unwrap_or_default()
    }
}

impl Report {
    /// RFC 4180, with a header. Text that a spreadsheet would run as a formula starts with `'`.
    pub fn csv(&self) -> String {
        let fields = self.rows.iter().take(1).flat_map(|row| row.fields.keys()).map(String::as_str);
        let others = fields.filter(|field| !self.columns.contains(field));
        let columns: Vec<&str> = self.columns.iter().copied().chain(others).collect();
        let line =
            |row: &Row| columns.iter().map(|column| cell(&row.text(column))).collect::<Vec<_>>();
        let lines =
            [columns.join(",")].into_iter().chain(self.rows.iter().map(|row| line(row).join(",")));
        lines.map(|line| line + "\r\n").collect()
    }
}

fn cell(text: &str) -> String {
    let text = visible(text);
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    if text.contains([',', ';', '"']) {
        format!("\"{guard}{}\"", text.replace('"', "\"\""))
    } else {
        format!("{guard}{text}")
    }
}

/// Spells out the characters that would steer a terminal or reorder text. Removing them would let
/// one guest's name pass for another's.
pub fn visible(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}
