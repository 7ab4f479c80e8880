//! The event stream. Events live in this VM's memory, so a client is told when it may have missed
//! some; the audit log is the record that lasts.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xoar_api::{EVENTS_START, Event, EventKind, EventQuery, MAX_EVENTS};
use xoar_guests::sync::Monitor;

use crate::error::Result;
use crate::vm::Vm;

/// How often a quiet stream sends something, which finds a client that has gone.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// How often the service VMs are looked at for crashes.
const CRASH_POLL: Duration = Duration::from_secs(5);
/// An event's subject and its detail are each cut to this length.
const MAX_CHARS: usize = 300;

pub struct Events {
    vm: Arc<Vm>,
    journal: Monitor<Journal>,
    /// This counts the moments at which a transaction may have a step to take.
    bell: Monitor<u64>,
}

struct Journal {
    /// Each id starts with this, which is new after a boot or a restart.
    epoch: String,
    /// How many events there have been. The first has the number 1.
    count: u64,
    latest: VecDeque<Event>,
}

impl Journal {
    fn new(epoch: String) -> Self {
        Self { epoch, count: 0, latest: VecDeque::new() }
    }

    fn add(&mut self, wallclock_ns: u64, kind: EventKind, texts: [String; 2]) {
        let [subject, detail] = texts.map(|text| text.chars().take(MAX_CHARS).collect());
        self.count += 1;
        let id = format!("{}-{}", self.epoch, self.count);
        self.latest.push_back(Event { id, wallclock_ns, kind, subject, detail });
        if self.latest.len() > MAX_EVENTS {
            self.latest.pop_front();
        }
    }

    fn forgotten(&self) -> u64 {
        self.count - self.latest.len() as u64
    }

    /// Says how many events a client has seen, or `None` if its id is of another epoch.
    fn position(&self, after: Option<&str>) -> Option<u64> {
        match after {
            None => Some(self.count),
            Some(EVENTS_START) => Some(self.forgotten()),
            Some(id) => {
                let number = id.strip_prefix(&self.epoch)?.strip_prefix('-')?.parse().ok();
                number.filter(|number| *number <= self.count)
            }
        }
    }

    fn since(&self, seen: Option<u64>, wallclock_ns: u64) -> Vec<Event> {
        let known = seen.and_then(|seen| seen.checked_sub(self.forgotten()));
        let lost = known.is_none().then(|| Event {
            id: format!("{}-{}", self.epoch, self.forgotten()),
            wallclock_ns,
            kind: EventKind::Lost,
            subject: String::new(),
            detail: String::new(),
        });
        let newer = self.latest.iter().skip(known.unwrap_or(0) as usize).cloned();
        lost.into_iter().chain(newer).collect()
    }
}

/// Writes a server-sent event. JSON has no line end in it, whatever the event's text.
fn frame(event: &Event) -> Vec<u8> {
    let json = serde_json::to_string(event).unwrap_or_default();
    format!("id: {}\ndata: {json}\n\n", event.id).into_bytes()
}

impl Events {
    pub fn new(vm: &Arc<Vm>) -> Result<Self> {
        let epoch = format!("{}-{}", hex::encode(&vm.xen().host()?.boot_id[..4]), vm.restarts());
        Ok(Self {
            vm: vm.clone(),
            journal: Monitor::new(Journal::new(epoch)),
            bell: Monitor::default(),
        })
    }

    fn wallclock_ns(&self) -> u64 {
        self.vm.xen().host().map_or(0, |host| host.wallclock_ns)
    }

    pub fn announce(&self, kind: EventKind, subject: impl Display, detail: impl Display) {
        let (now, texts) = (self.wallclock_ns(), [subject.to_string(), detail.to_string()]);
        self.journal.update(|journal| journal.add(now, kind, texts));
    }

    pub fn ring(&self) {
        self.bell.update(|rings| *rings += 1);
    }

    pub fn rings(&self) -> u64 {
        *self.bell.lock()
    }

    pub fn await_ring(&self, seen: u64, most: Duration) {
        self.bell.wait_for(Instant::now() + most, |rings| (*rings != seen).then_some(()));
    }

    pub fn watch_for_crashes(&self) -> ! {
        let mut known = BTreeMap::new();
        loop {
            for service in self.vm.service_domains().unwrap_or_default() {
                let count = service.restarts.crashes;
                if count > 0 && known.insert(service.serial, count) != Some(count) {
                    self.announce(EventKind::ServiceCrashed, service.name(), count);
                }
            }
            std::thread::sleep(CRASH_POLL);
        }
    }

    /// Returns the pieces of a stream, which ends when its client is no longer admitted.
    pub fn stream<F: Fn() -> bool>(
        self: &Arc<Self>,
        query: EventQuery,
        is_admitted: F,
    ) -> impl Iterator<Item = Vec<u8>> + use<F> {
        let (events, mut seen) =
            (self.clone(), self.journal.lock().position(query.after.as_deref()));
        let pieces = (0..).map_while(move |turn| {
            if turn > 0 {
                let news = |journal: &Journal| (Some(journal.count) != seen).then_some(());
                events.journal.wait_for(Instant::now() + HEARTBEAT, news);
            }
            is_admitted().then_some(())?;
            let (now, journal) = (events.wallclock_ns(), events.journal.lock());
            let new = journal.since(seen.replace(journal.count), now);
            // A client that comes back after a quiet stream goes on from this id.
            let mark = format!("id: {}-{}\n\n", journal.epoch, journal.count);
            Some(new.iter().flat_map(frame).chain(mark.into_bytes()).collect())
        });
        pieces.take(if query.follow == Some(false) { 1 } else { usize::MAX })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_goes_on_where_it_stopped_or_is_told_that_it_cannot() {
        let mut journal = Journal::new("b".into());
        for _ in 0..MAX_EVENTS + 2 {
            journal.add(0, EventKind::Request, ["a\n\ndata: forged".into(), String::new()]);
        }
        let after = |id| {
            let events = journal.since(journal.position(id), 0);
            (events.len(), events.first().map(|event| event.kind))
        };
        assert_eq!(after(None), (0, None));
        assert_eq!(after(Some("b-1025")), (1, Some(EventKind::Request)));
        for id in ["b-2", "start"] {
            assert_eq!(after(Some(id)), (MAX_EVENTS, Some(EventKind::Request)));
        }
        for lost in ["b-1", "a-1025", "b-9999", ""] {
            assert_eq!(after(Some(lost)), (MAX_EVENTS + 1, Some(EventKind::Lost)));
        }
        assert_eq!(frame(&journal.latest[0]).iter().filter(|byte| **byte == b'\n').count(), 3);
    }
}
