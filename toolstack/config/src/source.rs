//! A config's text, however an editor saved it, and positions in it.

use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

/// Named text with `\n` line ends and no byte-order mark.
#[derive(Clone, Debug)]
pub struct Source {
    pub(crate) name: Arc<str>,
    pub(crate) text: Arc<str>,
}

impl Source {
    pub fn new(name: &str, text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Self { name: name.into(), text: text.into() }
    }

    /// Reads UTF-8, or the UTF-16 that a byte-order mark announces. Other bytes may stand in
    /// comments only.
    pub fn from_bytes(name: &str, bytes: &[u8]) -> Self {
        Self::new(name, &encoding_rs::UTF_8.decode(bytes).0)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn span(&self, range: Range<usize>) -> Span {
        Span { source: self.clone(), range }
    }
}

/// A stretch of a [`Source`].
#[derive(Clone, Debug)]
pub struct Span {
    pub(crate) source: Source,
    pub(crate) range: Range<usize>,
}

impl Span {
    pub fn file(&self) -> &str {
        &self.source.name
    }

    /// Counted from 1.
    pub fn line(&self) -> usize {
        self.source.text[..self.range.start].matches('\n').count() + 1
    }

    /// The folder that a relative path written here starts from.
    pub fn folder(&self) -> &Path {
        Path::new(self.file()).parent().unwrap_or(Path::new(""))
    }

    pub(crate) fn holds<T>(&self, value: T) -> Located<T> {
        Located { value, span: self.clone() }
    }
}

/// A value and where it was written.
#[derive(Clone, Debug)]
pub struct Located<T> {
    pub value: T,
    pub span: Span,
}

impl<T> Deref for Located<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}
