//! How a NetBack finds its NIC VM's pipes. For each worker the NIC VM grants a header, which names
//! a port and the pages of the data. Its [`Offer`] in XenStore names the headers.
//!
//! NetBack maps all of them in each of its lives, and the NIC VM notices nothing of that. When the
//! NIC VM is rolled back, Xen first rolls NetBack back, to take the pages from it.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};
use linux_agent::{EventChannel, SharedPages};

use crate::pipes::{DATA_PAGES, HEADER_BYTES, Pipes};

/// In the NIC VM's home is a directory that its NetBack may read, with the offer and the links.
pub const DIRECTORY: &str = "netback";
pub const OFFER: &str = "offer";
pub const UPLINK: &str = "uplink";
/// The pages that one worker shares.
pub const PAGES: usize = 1 + DATA_PAGES;

/// The first word of an offer. An upgrade can bring two releases together.
const FORMAT: u64 = 1;

/// The header's words that follow those of the pipes. All but the port count in the first header alone.
#[derive(Clone, Copy)]
pub enum Word {
    Port,
    /// The bond's path, and the last one that NetBack has announced to the wire.
    Path,
    Announced,
    /// NetBack asks for an MTU by writing it, and the NIC VM answers by clearing that.
    WantedMtu,
    /// What the NICs have.
    Mtu,
}

/// Where the header has the grants of the data.
const GRANTS: usize = HEADER_BYTES + 64;

/// Either VM may have written any value.
#[derive(Clone)]
pub struct Header(Arc<SharedPages>);

impl Header {
    pub fn get(&self, word: Word) -> u32 {
        self.0.words()[HEADER_BYTES / 4 + word as usize].load(SeqCst)
    }

    pub fn set(&self, word: Word, value: u32) {
        self.0.words()[HEADER_BYTES / 4 + word as usize].store(value, SeqCst);
    }

    /// Clears a word, unless it has changed from `value`.
    pub(crate) fn clear(&self, word: Word, value: u32) {
        let word = &self.0.words()[HEADER_BYTES / 4 + word as usize];
        let _ = word.compare_exchange(value, 0, SeqCst, SeqCst);
    }
}

/// What one worker has of the other VM.
pub struct Connection {
    pub header: Header,
    pub pipes: Pipes,
    pub port: Arc<EventChannel>,
}

impl Connection {
    /// The NIC VM's end, and the grant of its header.
    pub(crate) fn offer(netback: u16) -> Result<(Self, u32)> {
        let (header, grant) = SharedPages::give(netback, 1)?;
        let (data, grants) = SharedPages::give(netback, DATA_PAGES)?;
        (GRANTS..).step_by(4).zip(grants).for_each(|(at, grant)| header.store_u32(at, grant));
        let (header, port) = (Header(Arc::new(header)), Arc::new(EventChannel::offer(netback)?));
        header.set(Word::Port, port.port());
        let pipes = Pipes::of_nic_vm(header.0.clone(), Arc::new(data));
        Ok((Self { header, pipes, port }, grant[0]))
    }

    /// NetBack's end. Xen checks the grants and the port.
    pub fn accept(nic_vm: u16, grant: u32) -> Result<Self> {
        let header = Header(Arc::new(SharedPages::map(nic_vm, &[grant])?));
        let grants = (GRANTS..).step_by(4).take(DATA_PAGES).map(|at| header.0.load_u32(at).token());
        let data = SharedPages::map(nic_vm, &Vec::from_iter(grants))?;
        let port = Arc::new(EventChannel::bind(nic_vm, header.get(Word::Port))?);
        Ok(Self { pipes: Pipes::of_netback(header.0.clone(), Arc::new(data)), header, port })
    }

    /// Ends a round, and asks for an event as [`Pipes::arm`] does.
    pub fn rest(&mut self, frames: bool, room: bool) -> bool {
        let must_notify = self.pipes.publish();
        let is_busy = self.pipes.arm(frames, room);
        if must_notify {
            // The other VM looks at the pipes when it comes back.
            let _ = self.port.notify();
        }
        is_busy
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The NIC VM's restart count. An offer from an earlier life is void.
    pub restarts: u64,
    pub headers: Vec<u32>,
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{FORMAT} {}", self.restarts)?;
        self.headers.iter().try_for_each(|grant| write!(f, " {grant}"))
    }
}

impl FromStr for Offer {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let numbers: Vec<u64> =
                text.split(' ').map(|it| it.parse().ok()).collect::<Option<_>>()?;
            let [FORMAT, restarts, ref headers @ ..] = numbers[..] else { return None };
            let headers =
                headers.iter().map(|it| u32::try_from(*it).ok()).collect::<Option<_>>()?;
            Some(Self { restarts, headers })
        };
        read().with_context(|| format!("the NIC VM's offer is not of format {FORMAT}"))
    }
}
