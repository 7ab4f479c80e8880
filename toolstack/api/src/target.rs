//! How the fields of a route are spelt in a request's path and query.

use std::collections::VecDeque;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, ErrorKind};

/// Every path starts with this, which is the API's version.
pub(crate) const PREFIX: &str = "/v1/";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// What fills a template such as `guests/{guest}/disks`, and the query.
#[derive(Default)]
pub(crate) struct Target {
    blanks: VecDeque<String>,
    query: String,
}

impl Target {
    /// `None` if the path is not of that template.
    pub fn read(template: &str, target: &str) -> Option<Self> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let mut segments = path.strip_prefix(PREFIX)?.split('/');
        let mut blanks = VecDeque::new();
        for expected in template.split('/') {
            let segment = percent_decode_str(segments.next()?).decode_utf8_lossy();
            if expected.starts_with('{') {
                blanks.push_back(segment.into());
            } else if segment != expected {
                return None;
            }
        }
        segments.next().is_none().then(|| Self { blanks, query: query.into() })
    }

    pub fn write(mut self, template: &str) -> String {
        let mut fill = |segment: &str| match segment.starts_with('{') {
            true => utf8_percent_encode(&self.blanks.pop_front().unwrap_or_default(), ESCAPED)
                .to_string(),
            false => segment.into(),
        };
        let path = Vec::from_iter(template.split('/').map(&mut fill)).join("/");
        let mark = if self.query.is_empty() { "" } else { "?" };
        format!("{PREFIX}{path}{mark}{}", self.query)
    }

    /// Refuses a query that no field has taken.
    pub fn finish(self) -> Result<(), Error> {
        if self.query.is_empty() {
            return Ok(());
        }
        Err(ErrorKind::Invalid.because("this route takes no query"))
    }
}

/// What a field is, for the OpenAPI document.
pub(crate) enum Shape {
    Name,
    OneOf(Vec<&'static str>),
    Query(Schema),
}

/// A field of a route. `Kind` only keeps the three implementations apart.
pub(crate) trait Field<Kind>: Sized {
    fn write(&self, target: &mut Target);
    /// `None` if the path means another route.
    fn read(target: &mut Target) -> Result<Option<Self>, Error>;
    fn shape(generator: &mut SchemaGenerator) -> Shape;
}

/// A choice that is one segment of the path.
pub trait Word: Copy + PartialEq + 'static {
    const ALL: &[(&str, Self)];

    fn named(word: &str) -> Option<Self> {
        Self::ALL.iter().find(|(own, _)| *own == word).map(|(_, choice)| *choice)
    }
}

/// A structure that is the query.
pub(crate) trait Query: Serialize + DeserializeOwned + JsonSchema {}

pub(crate) struct AsName;
pub(crate) struct AsWord;
pub(crate) struct AsQuery;

impl Field<AsName> for String {
    fn write(&self, target: &mut Target) {
        target.blanks.push_back(self.clone());
    }

    fn read(target: &mut Target) -> Result<Option<Self>, Error> {
        Ok(target.blanks.pop_front())
    }

    fn shape(_: &mut SchemaGenerator) -> Shape {
        Shape::Name
    }
}

impl<T: Word> Field<AsWord> for T {
    fn write(&self, target: &mut Target) {
        let own = T::ALL.iter().filter(|(_, choice)| choice == self);
        target.blanks.extend(own.map(|(word, _)| word.to_string()));
    }

    fn read(target: &mut Target) -> Result<Option<Self>, Error> {
        Ok(target.blanks.pop_front().and_then(|word| T::named(&word)))
    }

    fn shape(_: &mut SchemaGenerator) -> Shape {
        Shape::OneOf(T::ALL.iter().map(|(word, _)| *word).collect())
    }
}

impl<T: Query> Field<AsQuery> for T {
    fn write(&self, target: &mut Target) {
        // A query is a flat structure, which always encodes.
        target.query = serde_urlencoded::to_string(self).unwrap_or_default();
    }

    fn read(target: &mut Target) -> Result<Option<Self>, Error> {
        let query = serde_urlencoded::from_str(&std::mem::take(&mut target.query));
        query.map(Some).map_err(|error| ErrorKind::Invalid.because(format!("bad query: {error}")))
    }

    fn shape(generator: &mut SchemaGenerator) -> Shape {
        Shape::Query(T::json_schema(generator))
    }
}
