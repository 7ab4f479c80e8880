//! The moves that a client is driving, which each take several requests. A move whose client has
//! gone or fallen silent is dropped here, and then cancelled.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xoar_guests::PATIENCE;
use xoar_guests::sync::Monitor;

use crate::error::Result;

/// How long a client may take between two requests.
const LEASE: Duration = PATIENCE;

pub struct Sessions<T>(Monitor<State<T>>);

struct State<T> {
    /// A session is `None` while a request has it. Otherwise it has the end of its lease.
    open: BTreeMap<String, Option<(T, Instant)>>,
    /// Whether a move may have lost its session, as each does when the Toolstack restarts.
    has_abandoned: bool,
}

/// The sole use of a session. Dropping it ends the session, unless it has been parked.
pub struct Turn<T> {
    sessions: Arc<Sessions<T>>,
    pub id: String,
    is_parked: bool,
}

impl<T> Sessions<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Monitor::new(State { open: BTreeMap::new(), has_abandoned: true })))
    }

    pub fn open(self: &Arc<Self>, id: &str) -> Result<Turn<T>> {
        let open = &mut self.0.lock().open;
        if open.contains_key(id) {
            return Err(xoar_guests::Error::OutOfStep.into());
        }
        open.insert(id.into(), None);
        Ok(Turn { sessions: self.clone(), id: id.into(), is_parked: false })
    }

    /// Returns `None` if there is no such session. A client can send its next request before the
    /// last one has parked the session, so this waits a little for that.
    pub fn take(self: &Arc<Self>, id: &str) -> Result<Option<(T, Turn<T>)>> {
        let is_free = |state: &State<T>| (!matches!(state.open.get(id), Some(None))).then_some(());
        self.0.wait_for(Instant::now() + LEASE / 4, is_free);
        let Some(parked) = self.0.lock().open.get_mut(id).map(Option::take) else {
            return Ok(None);
        };
        let (session, _) = parked.ok_or(xoar_guests::Error::OutOfStep)?;
        Ok(Some((session, Turn { sessions: self.clone(), id: id.into(), is_parked: false })))
    }

    pub fn contains(&self, id: &str) -> bool {
        self.0.lock().open.contains_key(id)
    }

    /// Returns once a move may have been abandoned. It ends the sessions whose leases run out.
    pub fn await_abandoned(&self) {
        while !std::mem::take(&mut self.0.lock().has_abandoned) {
            drop(self.0.lock_when(|state| state.has_abandoned || !state.open.is_empty()));
            self.0.wait_for(Instant::now() + LEASE / 8, |state| state.has_abandoned.then_some(()));
            let is_over = |_: &_, it: &mut Option<(T, Instant)>| {
                it.as_ref().is_some_and(|it| it.1 <= Instant::now())
            };
            let expired = Vec::from_iter(self.0.lock().open.extract_if(.., is_over));
            if !expired.is_empty() {
                return;
            }
        }
    }
}

impl<T> Turn<T> {
    /// Leaves the session for the client's next request.
    pub fn park(mut self, session: T) {
        let parked = Some((session, Instant::now() + LEASE));
        self.sessions.0.update(|state| state.open.insert(self.id.clone(), parked));
        self.is_parked = true;
    }
}

impl<T> Drop for Turn<T> {
    fn drop(&mut self) {
        if !self.is_parked {
            self.sessions.0.update(|state| {
                state.open.remove(&self.id);
                state.has_abandoned = true;
            });
        }
    }
}
