//! Sorts requests into queues. Each queue has threads of its own and serves in the order of
//! arrival, so no kind of request and no role holds up another.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;
use xoar_api::{Caller, Error, ErrorKind, Role, Route, ServiceAction};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    /// An administrator's requests that wait for no other domain.
    Quick,
    /// Requests that stop something, which may be what holds up the others.
    Stop,
    /// The authority's revocations and time, which any of its commands may bring first.
    Authority,
    /// Keys for a console or a screen, which a guest may leave unread.
    Input,
    /// Other reads, which may ask a service VM.
    Read,
    /// Other changes.
    Change,
    /// Large bodies in either direction. Each may take two of the VM's sixteen disks.
    Transfer,
    ReadOnly,
    /// Long polls and streams of events.
    Stream(Role),
}

impl Queue {
    /// A request whose body has not all arrived goes where a slow peer harms no quick request.
    pub fn of(caller: &Caller, route: &Route, is_complete: bool) -> Self {
        match (route, caller.role) {
            (_, role) if route.is_stream() => Self::Stream(role),
            (_, Role::ReadOnly) if is_complete => Self::ReadOnly,
            (_, Role::ReadOnly) => Self::Stream(Role::ReadOnly),
            (Route::MergeRevocations, _) if caller.is_authority => Self::Authority,
            _ if !is_complete => Self::Transfer,
            (route, _) => match route {
                Route::Host
                | Route::Guests
                | Route::Guest(_)
                | Route::Services
                | Route::Service(_)
                | Route::Jobs
                | Route::Caller
                | Route::Revocations
                | Route::RevocationList
                | Route::ServiceAction(_, ServiceAction::Release) => Self::Quick,
                Route::DestroyGuest(_)
                | Route::GuestAction(..)
                | Route::ServiceAction(..)
                | Route::CancelJob(_)
                | Route::Revoke(_)
                | Route::ConfirmImage(_)
                | Route::Power => Self::Stop,
                Route::WriteConsole(..) | Route::WriteScreen(..) => Self::Input,
                Route::ImportVolume(..)
                | Route::ExportVolume(..)
                | Route::BackUp(_)
                | Route::Recover(_) => Self::Transfer,
                _ if route.request_line().0 == "GET" => Self::Read,
                _ => Self::Change,
            },
        }
    }

    pub fn threads(self) -> usize {
        match self {
            Self::Quick | Self::Authority | Self::ReadOnly => 4,
            Self::Read | Self::Transfer => 8,
            Self::Stop | Self::Input | Self::Change => 16,
            Self::Stream(role) => role.max_streams(),
        }
    }

    /// Says how far its threads give way to the Toolstack's others.
    pub fn niceness(self) -> i32 {
        if matches!(self, Self::ReadOnly | Self::Stream(_)) { 8 } else { 0 }
    }

    /// Returns the answer to a request that can wait no longer for a thread.
    pub fn refusal(self) -> Error {
        let Self::Stream(role) = self else {
            return ErrorKind::TooMany.because("earlier requests are still served; send it again");
        };
        let whose = role.clients();
        ErrorKind::Exhausted.because(format!(
            "{whose} have {} streams open, which is their limit; end a `logs -f`, `console`, \
             `events`, `wait` or `vncviewer`",
            self.threads()
        ))
    }
}

/// A queue, and a number that gives the order in it.
pub type Position = (Queue, u64);

#[derive(Clone, Default)]
pub struct Queues(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    waiting: BTreeMap<Position, oneshot::Sender<()>>,
    running: BTreeMap<Queue, usize>,
    last_number: u64,
}

/// A request's place in its queue, and then its right to a thread. Dropping it gives up either.
pub struct Ticket {
    queues: Queues,
    position: Position,
}

impl Queues {
    /// Returns a ticket, and the signal that its turn has come. A request that was told to come
    /// again gets its `former` position back.
    pub fn join(&self, queue: Queue, former: Option<Position>) -> (Ticket, oneshot::Receiver<()>) {
        let (mut state, (sender, turn)) = (self.lock(), oneshot::channel());
        state.last_number += 1;
        let position = former.filter(|it| it.0 == queue).unwrap_or((queue, state.last_number));
        state.waiting.insert(position, sender);
        state.advance(queue);
        (Ticket { queues: self.clone(), position }, turn)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn advance(&mut self, queue: Queue) {
        let running = self.running.entry(queue).or_default();
        if *running < queue.threads()
            && let Some((_, turn)) =
                self.waiting.extract_if((queue, 0)..=(queue, u64::MAX), |_, _| true).next()
        {
            *running += 1;
            // If nobody listens, the ticket is about to be dropped, which passes the turn on.
            let _ = turn.send(());
        }
    }
}

impl Ticket {
    pub fn position(&self) -> Position {
        self.position
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (mut state, queue) = (self.queues.lock(), self.position.0);
        if state.waiting.remove(&self.position).is_none() {
            *state.running.entry(queue).or_default() -= 1;
            state.advance(queue);
        }
    }
}
