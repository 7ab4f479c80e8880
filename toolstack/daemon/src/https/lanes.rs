//! Sorts requests into lanes. Each lane has threads of its own, and serves in the order of arrival.

use api_http::Head;
use xoar_api::{Caller, Error, ErrorKind, Role, Route, ServiceAction};

use super::connection::is_small;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// An administrator's requests that wait for no other domain.
    Quick,
    /// Those that stop something, which may be what holds up the others.
    Stop,
    /// The authority's revocations and time, which any of its commands may bring first.
    Authority,
    /// Keys for a console or a screen, which a guest may leave unread.
    Input,
    /// Other reads, which may ask a service VM.
    Read,
    /// Other changes.
    Change,
    /// Large bodies in either direction. Each may take one of the VM's sixteen disks.
    Transfer,
    ReadOnly,
    /// Long polls and streams of events.
    Stream(Role),
}

/// Whether a request waits for something to happen, for as long as its client likes.
pub fn is_stream(route: &Route) -> bool {
    match route {
        Route::Events(query) => query.follow != Some(false),
        Route::WaitGuest(_, query) => query.wait_ms > 0,
        Route::ReadConsole(_, query) => query.wait_ms > 0,
        Route::ReadScreen(_, query) => query.wait_ms > 0,
        _ => false,
    }
}

impl Lane {
    pub fn of(caller: &Caller, head: &Head) -> Self {
        let role = caller.role;
        match (&head.route, role) {
            (Ok(route), _) if is_stream(route) => Self::Stream(role),
            (_, Role::ReadOnly) if is_small(head) => Self::ReadOnly,
            (_, Role::ReadOnly) => Self::Stream(role),
            (Ok(Route::MergeRevocations), _) if caller.is_authority => Self::Authority,
            _ if !is_small(head) => Self::Transfer,
            (Err(_), _) => Self::Quick,
            (Ok(route), _) => match route {
                Route::Host
                | Route::Guests
                | Route::Guest(_)
                | Route::Services
                | Route::Service(_)
                | Route::Caller
                | Route::Revocations
                | Route::RevocationList
                | Route::ServiceAction(_, ServiceAction::Release) => Self::Quick,
                Route::DestroyGuest(_)
                | Route::GuestAction(..)
                | Route::ServiceAction(..)
                | Route::Revoke(_)
                | Route::Power => Self::Stop,
                Route::WriteConsole(..) | Route::WriteScreen(..) => Self::Input,
                Route::ImportVolume(..) | Route::ExportVolume(..) => Self::Transfer,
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

    /// Whether its threads wait for their peers. In any other lane no peer can hold a thread.
    pub fn waits_for_peers(self) -> bool {
        matches!(self, Self::Authority | Self::Transfer | Self::Stream(_))
    }

    /// How far its threads give way to the Toolstack's others.
    pub fn niceness(self) -> i32 {
        if matches!(self, Self::ReadOnly | Self::Stream(_)) { 8 } else { 0 }
    }

    /// The answer to a request that can wait no longer for a thread.
    pub fn refusal(self) -> Error {
        let Self::Stream(role) = self else {
            return ErrorKind::TooMany.because("earlier requests are still served; send it again");
        };
        let whose = if role == Role::Admin { "administrators" } else { "read-only clients" };
        ErrorKind::Exhausted.because(format!(
            "{whose} have {} streams open, which is their limit; end a `logs -f`, `console`, \
             `events`, `wait` or `vncviewer`",
            self.threads()
        ))
    }
}
