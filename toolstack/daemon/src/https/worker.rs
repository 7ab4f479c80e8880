//! What a request's own thread does.

use std::io;
use std::time::{Duration, Instant};

use api_http::{After, Head};
use xoar_api::Caller;

use super::Api;
use super::connection::Connection;
use super::lanes::Lane;
use super::peer::LINGER;

/// How long a stream keeps its thread between two long polls.
const NEXT_POLL: Duration = Duration::from_secs(5);

/// Serves a request. Returns the connection's next one, if that has been read and is for another
/// lane.
pub fn serve(
    api: &dyn Api,
    connection: &mut Connection,
    caller: &Caller,
    mut head: Head,
) -> io::Result<Option<Head>> {
    let lane = Lane::of(caller, &head);
    connection.may_wait = lane.waits_for_peers();
    loop {
        // The certificate may have been revoked while the request waited.
        let warning = match api.admit(caller) {
            Ok(warning) => warning,
            Err(error) => return connection.refuse(&head, &error, true).map(|()| None),
        };
        let handle = |route, body: &mut api_http::Body| api.handle(caller, route, body);
        match api_http::answer(head, connection, warning.as_deref(), handle)? {
            After::KeepOpen if matches!(lane, Lane::Stream(_)) => {}
            After::KeepOpen => return Ok(None),
            After::Close => {
                connection.close();
                return Ok(None);
            }
            After::Last(work) => {
                connection.close();
                let deadline = Instant::now() + LINGER;
                while connection.linger().and_then(|()| connection.wait(deadline)).is_ok() {}
                work();
                return Ok(None);
            }
        }
        match next_poll(connection)? {
            Some(next) if Lane::of(caller, &next) == lane => head = next,
            other => return Ok(other),
        }
    }
}

/// A stream that is open keeps its place, so that the limit only ever refuses a new one.
fn next_poll(connection: &mut Connection) -> io::Result<Option<Head>> {
    let deadline = Instant::now() + NEXT_POLL;
    loop {
        let next = connection.next_request()?;
        if next.is_some() || connection.wait(deadline).is_err() {
            return Ok(next);
        }
    }
}
