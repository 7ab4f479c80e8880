//! How a Toolstack reads its devices' [`Counters`](crate::Counters) through XenStore. Neither end
//! trusts the other: a Toolstack gets only its own devices, and a report's size is bounded.
//!
//! Toolstack `T` writes an empty `backend/counters/T/pages` in the backend's home. In one
//! transaction, the backend writes the report to the nodes `0`, `1` and so on beside it, and their
//! number to `pages`. `T` reads them and removes its directory. A page has some sixty devices, so
//! a report costs few requests, and a backend that nobody asks makes none.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;

use linux_agent::log;
use xenstore_client::{Client, Errno, Error, Event, Transport, path::home};

use crate::driver::DeviceId;

/// Below the backend's home. It is also the token of the watch.
const DIRECTORY: &str = "backend/counters";
const PAGES: &str = "pages";
/// With its path, a page fits in one message.
const PAGE_BYTES: usize = 3900;
/// Enough for the 4,095 devices that a backend has ports for.
const MAX_PAGES: usize = 256;

/// The numbers of each device, in the order that the kind of backend gives them.
pub type Report = BTreeMap<DeviceId, Vec<u64>>;

/// Writes each device as `domid,number,count,...` and a space.
fn encode(rows: impl IntoIterator<Item = (DeviceId, impl AsRef<[u64]>)>) -> Vec<String> {
    let mut pages = Vec::<String>::new();
    for (DeviceId { domid, number }, counts) in rows {
        let mut row = format!("{domid},{number}");
        counts.as_ref().iter().for_each(|count| _ = write!(row, ",{count}"));
        row.push(' ');
        match pages.last_mut().filter(|page| page.len() + row.len() <= PAGE_BYTES) {
            Some(page) => page.push_str(&row),
            None => pages.push(row),
        }
    }
    pages
}

fn decode(row: &str) -> Option<(DeviceId, Vec<u64>)> {
    let mut words = row.split(',');
    let id = DeviceId { domid: words.next()?.parse().ok()?, number: words.next()?.parse().ok()? };
    Some((id, words.map(|word| word.parse().ok()).collect::<Option<_>>()?))
}

/// The backend's end. Call [`Reporter::notice`] with every XenStore event, and [`Reporter::step`]
/// while [`Reporter::is_busy`].
pub struct Reporter {
    /// The Toolstacks that may be asking, each once. `None` stands for all.
    asking: VecDeque<Option<u16>>,
}

impl Reporter {
    pub fn start(store: &mut Client<impl Transport>) -> Result<Self, Error> {
        store.mkdir(DIRECTORY)?;
        store.watch(DIRECTORY, DIRECTORY)?;
        Ok(Self { asking: VecDeque::new() })
    }

    pub fn is_busy(&self) -> bool {
        !self.asking.is_empty()
    }

    pub fn notice(&mut self, event: &Event) {
        let Some(rest) = event.path.strip_prefix(DIRECTORY).filter(|_| event.token == DIRECTORY)
        else {
            return;
        };
        let mut parts = rest.split('/').skip(1);
        match (parts.next().map(str::parse), parts.next()) {
            (None, _) => self.schedule(None),
            (Some(Ok(toolstack)), Some(PAGES)) => self.schedule(Some(toolstack)),
            _ => {}
        }
    }

    fn schedule(&mut self, toolstack: Option<u16>) {
        if !self.asking.contains(&toolstack) {
            self.asking.push_back(toolstack);
        }
    }

    /// Answers one Toolstack with the `rows` of its devices. Fails only if XenStore is out of reach.
    pub fn step<C: AsRef<[u64]>>(
        &mut self,
        store: &mut Client<impl Transport>,
        rows: impl FnOnce(u16) -> Vec<(DeviceId, C)>,
    ) -> Result<(), Error> {
        let Some(asking) = self.asking.pop_front() else { return Ok(()) };
        let done = match asking {
            Some(toolstack) => answer(store, toolstack, rows),
            None => store.directory(DIRECTORY).map(|names| {
                let toolstacks = names.iter().filter_map(|name| name.parse().ok());
                toolstacks.for_each(|toolstack| self.schedule(Some(toolstack)));
            }),
        };
        match done {
            Err(Error::Refused { errno: Errno::Io, .. }) => self.schedule(asking),
            Err(error @ (Error::Refused { .. } | Error::BadValue(_))) => {
                log!("cannot report the counters: {error}")
            }
            done => return done,
        }
        Ok(())
    }
}

fn answer<C: AsRef<[u64]>>(
    store: &mut Client<impl Transport>,
    toolstack: u16,
    rows: impl FnOnce(u16) -> Vec<(DeviceId, C)>,
) -> Result<(), Error> {
    let node = |name: &str| format!("{DIRECTORY}/{toolstack}/{name}");
    let is_asked = |value: Option<String>| value.is_some_and(|value| value.is_empty());
    if !is_asked(store.read_text(&node(PAGES))?) {
        return Ok(());
    }
    let pages = encode(rows(toolstack));
    store.transaction(|store| {
        // A plain write would bring back a directory that the Toolstack has given up and removed.
        if !is_asked(store.read_text(&node(PAGES))?) {
            return Ok(());
        }
        for (index, page) in pages.iter().enumerate() {
            store.write(&node(&index.to_string()), page)?;
        }
        store.write(&node(PAGES), pages.len().to_string())
    })
}

/// The Toolstack's end. It may have one question to a backend at a time.
pub struct Question {
    directory: String,
}

impl Question {
    pub fn ask(
        store: &mut Client<impl Transport>,
        backend: u16,
        toolstack: u16,
    ) -> Result<Self, Error> {
        let question = Self { directory: format!("{}/{DIRECTORY}/{toolstack}", home(backend)) };
        store.write(&question.node(), "").map(|()| question)
    }

    /// The node that changes when the answer is there.
    pub fn node(&self) -> String {
        format!("{}/{PAGES}", self.directory)
    }

    /// Returns `None` until the backend has answered. What is malformed is left out.
    pub fn answer(&self, store: &mut Client<impl Transport>) -> Result<Option<Report>, Error> {
        let Some(Ok(pages)) = store.read_text(&self.node())?.map(|text| text.parse()) else {
            return Ok(None);
        };
        let mut report = Report::new();
        for index in 0..MAX_PAGES.min(pages) {
            let page = store.read_text(&format!("{}/{index}", self.directory))?;
            report.extend(page.unwrap_or_default().split_whitespace().filter_map(decode));
        }
        Ok(Some(report))
    }

    pub fn withdraw(self, store: &mut Client<impl Transport>) -> Result<(), Error> {
        store.rm(&self.directory)
    }
}
