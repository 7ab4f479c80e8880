//! The bodies that a server's handlers take and return. A client is not trusted, so each body is
//! bounded before it is held in memory.

use std::io::{self, Read};

use serde::{Serialize, de::DeserializeOwned};
use utoipa::ToSchema;

use crate::access::Caller;
use crate::error::{Error, ErrorKind};
use crate::extents::MAX_EXTENT;
use crate::limits::{MAX_CONSOLE_WRITE_BYTES, MAX_JSON_BYTES};

/// What a handler knows of its request beside the route and the body.
pub struct Call {
    pub caller: Caller,
    /// A handler puts work here that ends the Toolstack. It starts once the client has its answer.
    pub afterwards: Option<Box<dyn FnOnce()>>,
}

/// A request's body. Reading it fails if the connection ends before the body does.
pub struct Body {
    /// A chunked body states no length.
    pub length: Option<u64>,
    pub bytes: Box<dyn Read>,
}

impl Body {
    /// Reads the whole body, which may have `limit` bytes.
    pub fn read_up_to(self, limit: u64) -> Result<Vec<u8>, Error> {
        let too_large = |size: String| {
            ErrorKind::TooLarge
                .because(format!("the body has {size} bytes and this route takes {limit}"))
        };
        if let Some(length) = self.length.filter(|length| *length > limit) {
            return Err(too_large(length.to_string()));
        }
        let mut bytes = Vec::new();
        match self.bytes.take(limit + 1).read_to_end(&mut bytes) {
            Ok(count) if count as u64 > limit => Err(too_large(format!("over {limit}"))),
            Ok(_) => Ok(bytes),
            Err(error) => Err(ErrorKind::Invalid.because(error)),
        }
    }
}

/// A successful answer.
pub struct Reply {
    pub media_type: &'static str,
    pub content: Content,
}

pub enum Content {
    Whole(Vec<u8>),
    /// Each piece is sent as it comes.
    Pieces {
        length: Option<u64>,
        pieces: Box<dyn Iterator<Item = io::Result<Vec<u8>>>>,
    },
}

/// Keys for a console or a screen.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Input(pub Vec<u8>);

/// Bytes of any length, which are read as they arrive.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Upload(pub Body);

/// Bytes of any length, which are sent as they are read.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Download(Content);

impl Download {
    pub fn new(
        length: Option<u64>,
        pieces: impl Iterator<Item = io::Result<Vec<u8>>> + 'static,
    ) -> Self {
        Self(Content::Pieces { length, pieces: Box::new(pieces) })
    }

    /// Sends what `bytes` gives, with no stated length.
    pub fn reading(mut bytes: impl Read + 'static) -> Self {
        let mut buffer = vec![0; MAX_EXTENT];
        let pieces = std::iter::from_fn(move || match bytes.read(&mut buffer) {
            Ok(0) => None,
            read => Some(read.map(|count| buffer[..count].to_vec())),
        });
        Self::new(None, pieces)
    }
}

/// Metrics in Prometheus's text format.
#[derive(ToSchema)]
pub struct Metrics(pub String);

/// Server-sent events. The data of each is an `Event`.
#[derive(ToSchema)]
#[schema(value_type = String)]
pub struct EventStream(pub Frames);

pub type Frames = Box<dyn Iterator<Item = Vec<u8>>>;

pub trait FromBody: Sized {
    fn from_body(body: Body) -> Result<Self, Error>;
}

impl<T: DeserializeOwned> FromBody for T {
    fn from_body(body: Body) -> Result<Self, Error> {
        serde_json::from_slice(&body.read_up_to(MAX_JSON_BYTES)?)
            .map_err(|error| ErrorKind::Invalid.because(format!("bad JSON body: {error}")))
    }
}

impl FromBody for Input {
    fn from_body(body: Body) -> Result<Self, Error> {
        body.read_up_to(MAX_CONSOLE_WRITE_BYTES).map(Self)
    }
}

impl FromBody for Upload {
    fn from_body(body: Body) -> Result<Self, Error> {
        Ok(Self(body))
    }
}

pub trait IntoReply {
    fn into_reply(self) -> Reply;
}

impl<T: Serialize> IntoReply for T {
    fn into_reply(self) -> Reply {
        // No type of the API has a map with keys other than text, so this cannot fail.
        let json = serde_json::to_vec(&self).unwrap_or_default();
        Reply { media_type: "application/json", content: Content::Whole(json) }
    }
}

impl IntoReply for Metrics {
    fn into_reply(self) -> Reply {
        let media_type = "text/plain; version=0.0.4; charset=utf-8";
        Reply { media_type, content: Content::Whole(self.0.into()) }
    }
}

impl IntoReply for EventStream {
    fn into_reply(self) -> Reply {
        let content = Content::Pieces { length: None, pieces: Box::new(self.0.map(Ok)) };
        Reply { media_type: "text/event-stream", content }
    }
}

impl IntoReply for Download {
    fn into_reply(self) -> Reply {
        Reply { media_type: "application/octet-stream", content: self.0 }
    }
}
