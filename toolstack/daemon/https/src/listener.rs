//! Accepts connections, as long as there is room for them.

use std::convert::Infallible;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getpriority_process, setpriority_process, setrlimit};
use tokio::task::{LocalSet, spawn_local, yield_now};
use tokio::time::sleep;
use xoar_api::Role;

use crate::connection;
use crate::peers::Peer;
use crate::request::{Server, Service};
use crate::tls::Tls;

/// Linux holds this many connections until they are accepted.
const BACKLOG: i32 = 1024;
/// Few are accepted at a time, so that the handshakes that have begun are finished first.
const ACCEPTS: usize = 8;
/// How often the deadlines are looked at, and how often a full server tries to make room.
const SWEEP: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(250);
/// This thread gets the CPU first, since a client cannot tell that the host runs until its
/// handshake is answered.
const NICENESS: i32 = -5;
/// The queues allow fewer threads than this, so tokio's own limit holds no request up.
const MAX_THREADS: usize = 1024;

/// Linux derives these limits from a VM's memory, and they would be below the API's own.
pub fn raise_limits() -> anyhow::Result<()> {
    let files = Rlimit { current: Some(4096), maximum: Some(4096) };
    setrlimit(Resource::Nofile, files).context("cannot raise the limit on open files")?;
    for name in ["kernel/threads-max", "net/ipv4/tcp_max_syn_backlog"] {
        std::fs::write(format!("/proc/sys/{name}"), "2048")
            .with_context(|| format!("cannot raise {name}"))?;
    }
    // Linux sizes a frame for a millisecond at its present rate, but each frame costs a way through
    // NetBack whatever its size. With these it gathers large ones, as far as the window allows.
    for (name, value) in [("tcp_min_tso_segs", "44"), ("tcp_tso_win_divisor", "2")] {
        std::fs::write(format!("/proc/sys/net/ipv4/{name}"), value)
            .with_context(|| format!("cannot set {name}"))?;
    }
    Ok(())
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    rustix::net::listen(&listener, BACKLOG)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Serves for good, in the calling thread.
pub fn serve(listener: TcpListener, tls: Tls, service: Arc<dyn Service>) -> io::Result<Infallible> {
    // On Linux each thread has its own priority. Only root may raise it, and a test does without.
    let niceness = getpriority_process(None)?;
    let _ = setpriority_process(None, niceness + NICENESS);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(MAX_THREADS).build()?;
    let server = Rc::new(Server::new(service, niceness));
    LocalSet::new().block_on(&runtime, async {
        spawn_local(sweep(server.clone()));
        accept(tokio::net::TcpListener::from_std(listener)?, tls.into(), server).await
    })
}

async fn sweep(server: Rc<Server>) {
    loop {
        sleep(SWEEP).await;
        server.peers().sweep();
    }
}

async fn accept(
    listener: tokio::net::TcpListener,
    tls: Rc<Tls>,
    server: Rc<Server>,
) -> io::Result<Infallible> {
    let peers = server.peers();
    loop {
        for _ in 0..ACCEPTS {
            // Read-only clients never stop the host from accepting. They are refused instead.
            while peers.is_full(None) || peers.is_full(Some(Role::Admin)) {
                sleep(RETRY).await;
                peers.sweep();
            }
            match listener.accept().await.and_then(|(socket, from)| Peer::new(socket, from.ip())) {
                Ok(peer) => {
                    let work = connection::run(server.clone(), tls.clone(), peer.clone());
                    peers.spawn(peer, work);
                }
                Err(error) => {
                    // A VM may have no console.
                    let _ = writeln!(io::stderr(), "cannot take a connection: {error}");
                    sleep(RETRY).await;
                }
            }
        }
        yield_now().await;
    }
}
