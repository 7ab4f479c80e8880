//! The API's listener. Anyone may connect, and no peer is trusted to send or to read.
//!
//! A connection has a thread only while a request of its own is served. At all other times it is
//! in the [`lobby`], where it costs a few KiB. Each request waits for a thread in one of the
//! [`lanes`], so that no kind of request and no role holds up another.

mod connection;
mod lanes;
mod lobby;
mod peer;
#[cfg(test)]
mod tests;
mod tls;
mod worker;

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener};

use anyhow::Context;
use api_http::{Body, Response};
use rustix::process::{Resource, Rlimit, setrlimit};
use xoar_api::{Caller, Error, Route};

use crate::Toolstack;
pub use lanes::is_stream;
pub use tls::{Tls, authority_key_id};

/// How many connections Linux holds until they are accepted.
const BACKLOG: i32 = 1024;

/// What answers the requests.
pub trait Api: Sync {
    /// Refuses a client, or returns the warning for it. It must not wait.
    fn admit(&self, caller: &Caller) -> Result<Option<String>, Error>;

    fn handle(&self, caller: &Caller, route: Route, body: &mut Body)
    -> Result<Response<'_>, Error>;
}

impl Api for Toolstack {
    fn admit(&self, caller: &Caller) -> Result<Option<String>, Error> {
        Ok(Toolstack::admit(self, caller)?)
    }

    fn handle(
        &self,
        caller: &Caller,
        route: Route,
        body: &mut Body,
    ) -> Result<Response<'_>, Error> {
        Ok(Toolstack::handle(self, caller, route, body)?)
    }
}

/// Linux derives these limits from a VM's memory, and they would be below the API's own.
pub fn raise_limits() -> anyhow::Result<()> {
    let files = Rlimit { current: Some(4096), maximum: Some(4096) };
    setrlimit(Resource::Nofile, files).context("cannot raise the limit on open files")?;
    for name in ["kernel/threads-max", "net/ipv4/tcp_max_syn_backlog"] {
        std::fs::write(format!("/proc/sys/{name}"), "2048")
            .with_context(|| format!("cannot raise {name}"))?;
    }
    Ok(())
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    rustix::net::listen(&listener, BACKLOG)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Serves for good.
pub fn serve(listener: TcpListener, tls: Tls, api: &'static dyn Api) -> io::Result<Infallible> {
    lobby::Lobby::new(listener, tls, api)?.run()
}
