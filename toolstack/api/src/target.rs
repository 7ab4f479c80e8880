//! How the fields of a route are spelt in a request's path and query. A client is not trusted.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};

use crate::error::{Error, ErrorKind};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A choice that is one segment of the path.
pub trait Word: Copy + PartialEq + 'static {
    const ALL: &[(&str, Self)];

    fn named(word: &str) -> Option<Self> {
        Self::ALL.iter().find(|(own, _)| *own == word).map(|(_, choice)| *choice)
    }
}

/// A field of a route that is one segment of the path.
pub(crate) trait Segment: Sized {
    fn encode(&self) -> String;
    fn decode(text: &str) -> Option<Self>;
    /// Lists the words that it can be. A name can be anything, and has none.
    fn words() -> Vec<&'static str>;
}

impl Segment for String {
    fn encode(&self) -> String {
        utf8_percent_encode(self, ESCAPED).to_string()
    }

    fn decode(text: &str) -> Option<Self> {
        Some(percent_decode_str(text).decode_utf8_lossy().into())
    }

    fn words() -> Vec<&'static str> {
        Vec::new()
    }
}

impl<T: Word> Segment for T {
    fn encode(&self) -> String {
        T::ALL.iter().filter(|(_, choice)| choice == self).map(|(word, _)| *word).collect()
    }

    fn decode(text: &str) -> Option<Self> {
        T::named(text)
    }

    fn words() -> Vec<&'static str> {
        T::ALL.iter().map(|(word, _)| *word).collect()
    }
}

pub(crate) fn with_query(path: String, query: &impl Serialize) -> String {
    // A query is a flat structure, which always encodes.
    let query = serde_urlencoded::to_string(query).unwrap_or_default();
    if query.is_empty() { path } else { format!("{path}?{query}") }
}

/// A request whose method and path have matched a route.
pub(crate) struct Target<'a> {
    segments: matchit::Params<'a, 'a>,
    query: &'a str,
    no_route: &'a dyn Fn() -> Error,
}

impl Target<'_> {
    pub fn segment<T: Segment>(&self, name: &str) -> Result<T, Error> {
        self.segments.get(name).and_then(T::decode).ok_or_else(self.no_route)
    }

    pub fn query<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        serde_urlencoded::from_str(std::mem::take(&mut self.query))
            .map_err(|error| ErrorKind::Invalid.because(format!("bad query: {error}")))
    }
}

type Constructor<R> = fn(&mut Target) -> Result<R, Error>;

pub(crate) struct Router<R>(matchit::Router<Constructor<R>>);

impl<R> Default for Router<R> {
    fn default() -> Self {
        Self(matchit::Router::new())
    }
}

impl<R> Router<R> {
    pub fn add(&mut self, method: &str, path: &str, constructor: Constructor<R>) {
        self.0.insert(format!("{method} {path}"), constructor).expect("no two routes are alike");
    }

    pub fn parse(&self, method: &str, target: &str) -> Result<R, Error> {
        let no_route = &|| {
            let why = format!("this Toolstack has no route {method} {target}; it serves /v1");
            ErrorKind::NotFound.because(why)
        };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let line = format!("{method} {path}");
        let found = self.0.at(&line).map_err(|_| no_route())?;
        let mut target = Target { segments: found.params, query, no_route };
        let route = (found.value)(&mut target)?;
        if !target.query.is_empty() {
            return Err(ErrorKind::Invalid.because("this route takes no query"));
        }
        Ok(route)
    }
}
