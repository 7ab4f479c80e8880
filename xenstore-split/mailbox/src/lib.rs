//! What XenStore-State and XenStore-Logic say to each other, and the pages they say it in.
//!
//! State posts a [`Job`] and Logic posts a [`Step`]. Logic trusts a job; State trusts nothing in
//! a step. A step cannot name a client or a transaction: State knows whose request it posted.
//! Only the last step of a request changes anything, so one that is cut short has no effect.
#![no_std]

extern crate alloc;

use alloc::{string::String, vec::Vec};
use serde::{Deserialize, Serialize};
use xenstore_wire::{DomId, Errno, Permission};

/// State grants this many pages to Logic, at consecutive references.
pub const PAGES: usize = 3;
pub const FIRST_REFERENCE: u32 = 8;

/// Offset of a word that holds [`JOB`], [`STEP`], or 0 while the mailbox is empty.
pub const CONTENT: usize = 0;
pub const JOB: u32 = 1;
pub const STEP: u32 = 2;
/// Offset of the body's length.
pub const LENGTH: usize = 4;
/// Offset of State's event port, which is there until Logic has taken its snapshot.
pub const PORT: usize = 8;
pub const BODY: usize = 16;
pub const BODY_MAX: usize = PAGES * 4096 - BODY;

/// One client's request, as it came off the ring.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job<'a> {
    pub client: DomId,
    pub kind: u32,
    #[serde(serialize_with = "bytes")]
    pub payload: &'a [u8],
    /// The answer to this request's query, once Logic has made it.
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step<'a> {
    /// Post the job again with the answer. Allowed once; a refusal goes to the client.
    Ask(Query),
    /// Carry this out, and give the client the result.
    Do(#[serde(borrow)] Command<'a>),
    Reply(Vec<u8>),
    Refuse(Errno),
}

/// Paths are absolute, here and in a [`Command`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Query {
    Children { path: String, offset: usize },
    Permissions { path: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// `names` is one payload's worth of the NUL-terminated names, from the offset asked for.
    Children {
        generation: u64,
        names: String,
        complete: bool,
    },
    Permissions(Vec<Permission>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command<'a> {
    Read(String),
    Write(String, #[serde(serialize_with = "bytes")] &'a [u8]),
    Mkdir(String),
    Remove(String),
    SetPermissions(String, Vec<Permission>),
    /// With `relative`, events name nodes from the client's home.
    Watch {
        path: String,
        #[serde(serialize_with = "bytes")]
        token: &'a [u8],
        relative: bool,
    },
    Unwatch(String, #[serde(serialize_with = "bytes")] &'a [u8]),
    ResetWatches,
    Begin,
    Commit,
    Abort,
    Introduce(DomId),
    IsIntroduced(DomId),
    ReadChildren(String),
}

/// Copies a slice at once, where the default would visit each byte.
fn bytes<S: serde::Serializer>(bytes: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

/// A job or a step as the mailbox's body.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    // These types always serialise, and an empty body never decodes.
    postcard::to_allocvec(message).unwrap_or_default()
}

pub fn decode<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Option<T> {
    postcard::from_bytes(body).ok()
}
