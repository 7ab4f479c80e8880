//! The listener: TLS that requires a client certificate, and a thread for each connection.
//!
//! Anyone may connect. Until the handshake ends, a peer gets only a little time.

mod seats;

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use linux_agent::log;
use ring::digest::{SHA256, digest};
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig, ServerConnection};
use xoar_api::{Caller, IDLE_SECONDS, READ_ONLY_NAME, Role};

use crate::Toolstack;
use seats::{Seat, Seats};

const HANDSHAKE: Duration = Duration::from_secs(30);
/// How long a peer has to read the last bytes and hang up.
const LINGER: Duration = Duration::from_secs(5);

pub fn tls_config(tls: &vm_settings::Tls) -> anyhow::Result<Arc<ServerConfig>> {
    let certificates = |pem: &str| {
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<std::result::Result<Vec<_>, _>>()
    };
    let mut authorities = RootCertStore::empty();
    for authority in certificates(&tls.ca).context("bad ca.pem")? {
        authorities.add(authority).context("bad ca.pem")?;
    }
    let chain = certificates(&tls.certificate).context("bad server.pem")?;
    let key = PrivateKeyDer::from_pem_slice(tls.key.as_bytes()).context("bad server.key")?;
    #[allow(deprecated, reason = "ring has no post-quantum algorithms, but is light to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let clients = WebPkiClientVerifier::builder_with_provider(authorities.into(), provider.clone());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients.build()?)
        .with_single_cert(chain, key)?;
    // Clients keep their connection or their process ends, so none would resume a session.
    config.send_tls13_tickets = 0;
    Ok(config.into())
}

/// Serves for good.
pub fn serve(listener: &TcpListener, config: &Arc<ServerConfig>, toolstack: &Toolstack) -> ! {
    let seats = Seats::default();
    std::thread::scope(|scope| {
        loop {
            let started = listener.accept().and_then(|(socket, _)| {
                let socket = Arc::new(socket);
                let seat = seats.enter(socket.clone());
                std::thread::Builder::new().spawn_scoped(scope, move || {
                    // A connection that breaks is its peer's concern.
                    let _ = connection(&socket, &seat, config, toolstack);
                })
            });
            if let Err(error) = started {
                log!("cannot take a connection: {error}");
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    })
}

fn connection(
    mut socket: &TcpStream,
    seat: &Seat,
    config: &Arc<ServerConfig>,
    toolstack: &Toolstack,
) -> io::Result<()> {
    let idle = Some(Duration::from_secs(IDLE_SECONDS));
    socket.set_nodelay(true)?;
    socket.set_write_timeout(idle)?;
    let mut tls = ServerConnection::new(config.clone()).map_err(io::Error::other)?;
    if let Err(error) = tls.complete_io(&mut Until(socket, Instant::now() + HANDSHAKE)) {
        linger(socket);
        return Err(error);
    }
    socket.set_read_timeout(idle)?;
    let caller = identify(&tls).ok_or(io::ErrorKind::InvalidData)?;
    let mut stream = rustls::Stream::new(&mut tls, &mut socket);
    let last_work = match toolstack.admit(&caller).and_then(|()| seat.take(caller.role)) {
        Ok(()) => {
            api_http::serve(&mut stream, |route, body| Ok(toolstack.handle(&caller, route, body)?))?
        }
        Err(error) => api_http::refuse(&mut stream, &error.into(), true).map(|()| None)?,
    };
    tls.send_close_notify();
    let closed = tls.write_tls(&mut socket).map(drop);
    linger(socket);
    if let Some(work) = last_work {
        work();
    }
    closed
}

/// A client is known by its key. Anyone can alter an ECDSA signature, and so a certificate's hash.
fn identify(tls: &ServerConnection) -> Option<Caller> {
    let certificate = ParsedCertificate::try_from(tls.peer_certificates()?.first()?).ok()?;
    let read_only = verify_server_name(&certificate, &READ_ONLY_NAME.try_into().ok()?).is_ok();
    Some(Caller {
        key_id: hex::encode(digest(&SHA256, &certificate.subject_public_key_info())),
        role: if read_only { Role::ReadOnly } else { Role::Admin },
    })
}

/// Closing with unread bytes would reset the connection, and the peer might lose our last words.
fn linger(socket: &TcpStream) {
    if socket.shutdown(Shutdown::Write).is_ok() {
        let _ = io::copy(&mut Until(socket, Instant::now() + LINGER), &mut io::sink());
    }
}

/// A socket whose reads all share one deadline.
struct Until<'a>(&'a TcpStream, Instant);

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.1.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
        self.0.set_read_timeout(Some(left))?;
        // To rustls, `WouldBlock` is no failure.
        self.0.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

impl Write for Until<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[io::IoSlice]) -> io::Result<usize> {
        self.0.write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
