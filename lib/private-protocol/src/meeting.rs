//! How an application and `xoar-host` find each other in XenStore, and the buffer between them.
//!
//! 1. The Toolstack writes a [`Notice`] to `private/NAME` in the guest's home, for each start of the
//!    application. It lets the guest write the node [`OFFER`] in the application's home.
//! 2. `xoar-host` grants a new buffer, opens a port, and writes an [`Offer`] there.
//! 3. The application maps the buffer. It writes one call at a time, and `xoar-host` its answer.
//! 4. A session ends when the application sets [`CLOSED`], or when either node changes. All of its
//!    descriptors end with it, and `xoar-host` goes back to step 2.
//!
//! Linux loses a program's ports when it is restored or migrates, and then takes their closing for
//! a bug of its own. So the Toolstack removes the notice before it asks the guest to suspend, and
//! waits until the offer's node is empty. `xoar-host` has a port only while that node is not.

use core::fmt;
use core::str::FromStr;

use crate::call::MAX_MESSAGE;

pub const NOTICES: &str = "private";
pub const OFFER: &str = "offer";
const FORMAT: &str = "1";

pub const PAGES: usize = 9;
/// The application's words: the number of its latest call, that call's length, the number of a
/// call that is to wait no longer, and 1 once it has left.
pub const CALLED: usize = 0;
pub const CALL_LENGTH: usize = 4;
pub const CANCELLED: usize = 8;
pub const CLOSED: usize = 12;
/// The guest's words: the number of the call that it has answered, and the answer's length.
pub const ANSWERED: usize = 64;
pub const ANSWER_LENGTH: usize = 68;
/// A call starts here, and its answer takes its place.
pub const MESSAGE: usize = 128;
const _: () = assert!(MESSAGE + MAX_MESSAGE <= PAGES * 4096);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notice {
    pub domid: u16,
    /// It is random, since the application may have the same domain id after a move.
    pub start: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// It tells this offer from an earlier one with the same port and grants.
    pub session: u64,
    pub port: u32,
    pub grants: [u32; PAGES],
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

fn words(text: &str) -> Result<impl Iterator<Item = &str>, Malformed> {
    let mut words = text.split(' ');
    words.next().filter(|word| *word == FORMAT).map(|_| words).ok_or(Malformed)
}

fn number<T: FromStr>(word: Option<&str>) -> Result<T, Malformed> {
    word.and_then(|word| word.parse().ok()).ok_or(Malformed)
}

impl FromStr for Notice {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let mut words = words(text)?;
        Ok(Self { domid: number(words.next())?, start: number(words.next())? })
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{FORMAT} {} {}", self.domid, self.start)
    }
}

impl FromStr for Offer {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let (mut words, mut grants) = (words(text)?, [0; PAGES]);
        let (session, port) = (number(words.next())?, number(words.next())?);
        for grant in &mut grants {
            *grant = number(words.next())?;
        }
        words.next().map_or(Ok(Self { session, port, grants }), |_| Err(Malformed))
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{FORMAT} {} {}", self.session, self.port)?;
        self.grants.iter().try_for_each(|grant| write!(f, " {grant}"))
    }
}
