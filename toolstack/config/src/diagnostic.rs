//! Errors and warnings: the cause, the fix and the line. What they quote cannot steer a terminal.

use std::fmt;

use annotate_snippets::{Level, Renderer, Snippet};
use serde::{Deserialize, Serialize};

use crate::Span;

/// Why a setting cannot be used, and what to do instead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub message: String,
    pub help: String,
}

impl Span {
    pub fn error(&self, message: impl Into<String>, help: impl Into<String>) -> Diagnostic {
        Refusal::new(message, help).at(self)
    }
}

impl Refusal {
    pub fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { message: message.into(), help: help.into() }
    }

    pub fn at(self, span: &Span) -> Diagnostic {
        Diagnostic { span: Some(Box::new(span.clone())), ..self.into() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", printable(&self.message), printable(&self.help))
    }
}

impl std::error::Error for Refusal {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Error,
    Warning,
}

/// A finding in a file. It displays as several lines, the first starting with its severity.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    pub severity: Severity,
    pub message: String,
    pub help: String,
    pub span: Option<Box<Span>>,
    /// The other side of a conflict.
    pub other: Option<Box<Span>>,
}

/// What was read, and what was odd about it.
#[derive(Debug)]
pub struct Checked<T> {
    pub value: T,
    pub warnings: Vec<Diagnostic>,
}

impl Diagnostic {
    pub fn line(&self) -> Option<usize> {
        self.span.as_deref().map(Span::line)
    }

    pub fn against(self, other: &Span) -> Self {
        Self { other: Some(Box::new(other.clone())), ..self }
    }

    pub(crate) fn warning(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }
}

impl From<Refusal> for Diagnostic {
    fn from(Refusal { message, help }: Refusal) -> Self {
        Self { severity: Severity::Error, message, help, span: None, other: None }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.severity {
            Severity::Error => Level::Error,
            Severity::Warning => Level::Warning,
        };
        let (title, help) = (printable(&self.message), printable(&self.help));
        let quotes = [(&self.span, level, ""), (&self.other, Level::Note, "conflicts with this")]
            .map(|(span, level, label)| Some((Quote::new(span.as_deref()?), level, label)));
        let snippets = quotes.iter().flatten().map(|(quote, level, label)| {
            Snippet::source(&quote.text)
                .origin(&quote.file)
                .line_start(quote.line)
                .annotation(level.span(quote.marked.clone()).label(label))
        });
        let message = level.title(&title).snippets(snippets).footer(Level::Help.title(&help));
        write!(f, "{}", Renderer::plain().render(message))
    }
}

impl std::error::Error for Diagnostic {}

/// The first line of a span, made safe to show.
struct Quote {
    file: String,
    line: usize,
    text: String,
    marked: std::ops::Range<usize>,
}

impl Quote {
    fn new(span: &Span) -> Self {
        let (before, rest) = span.source.text.split_at(span.range.start);
        let rest = rest.split('\n').next().unwrap_or_default();
        let (marked, after) = rest.split_at(span.range.len().min(rest.len()));
        let [before, marked, after] =
            [before.rsplit('\n').next().unwrap_or_default(), marked, after].map(printable);
        Self {
            file: printable(span.file()),
            line: span.line(),
            marked: before.len()..before.len() + marked.len(),
            text: format!("{before}{marked}{after} "),
        }
    }
}

fn printable(text: &str) -> String {
    let shown = |c: char| match c {
        '\t' => ' ',
        c if c.is_control() => char::REPLACEMENT_CHARACTER,
        c => c,
    };
    text.chars().map(shown).collect()
}
