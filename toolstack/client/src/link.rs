//! Requests over HTTPS with one client certificate.
//!
//! A service VM may restart under any request. A request that only reads is repeated until the
//! client's patience runs out. One that changes something is sent once, unless the Toolstack
//! answers that it has not begun it.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use ureq::http::{Request, Response, Uri};
use ureq::tls::TlsConfig;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{Connector, DefaultConnector, NextTimeout};
use ureq::{Agent, AsSendBody, Body, SendBody};
use xoar_api::{ErrorKind, HostInfo, Route, SERVER_NAME, WARNING_HEADER};

use crate::Error;
use crate::watch::Watch;

/// How long a read may be silent, beyond the wait that it asks for, before it is sent again.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a connection for a read may wait to be accepted. To try again is to join the end of
/// the queue, which a burst of commands makes long.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(60);
/// A connection that has been quiet for longer is proved by a read before it carries a change.
const PROOF_LASTS: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(250);
/// How long a request waits for its turn before the Toolstack says so, which shows that it runs.
const TURN: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 64 << 20;

pub struct Link {
    agent: Agent,
    address: SocketAddr,
    patience: Duration,
    has_answered: AtomicBool,
    /// Is told the Toolstack's warnings.
    pub warn: fn(&str),
    proof: Arc<Mutex<Option<Proof>>>,
}

/// When the connection last worked, and which run of the Toolstack was at its other end.
struct Proof {
    time: Instant,
    boot_id: String,
    restarts: u64,
}

impl Link {
    pub fn new(address: SocketAddr, tls: TlsConfig, patience: Duration) -> Self {
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .max_idle_age(Duration::from_secs(xoar_api::IDLE_SECONDS / 2))
            .build();
        let proof = Arc::new(Mutex::new(None));
        let client = |agent| Self {
            agent,
            address,
            patience,
            has_answered: false.into(),
            warn: |_| (),
            proof: proof.clone(),
        };
        let witness = client(Agent::with_parts(
            config.clone(),
            DefaultConnector::new(),
            FixedAddress(address),
        ));
        let watch = Watch(Arc::new(move || witness.check_not_restarted()));
        client(Agent::with_parts(
            config,
            DefaultConnector::new().chain(watch),
            FixedAddress(address),
        ))
    }

    /// Sends a request that has no body.
    pub fn call<T: DeserializeOwned>(&self, route: &Route) -> Result<T, Error> {
        match route.request_line() {
            ("GET", _) => self.read(route),
            _ => self.send_bytes(route, &[]),
        }
    }

    /// Sends a request with a short body of plain bytes.
    pub fn send_bytes<T: DeserializeOwned>(&self, route: &Route, body: &[u8]) -> Result<T, Error> {
        in_turn(|| self.change(route, body, true))
    }

    /// Sends a request whose body is all that `source` has.
    pub fn upload<T: DeserializeOwned>(
        &self,
        route: &Route,
        source: &mut dyn Read,
    ) -> Result<T, Error> {
        self.change(route, SendBody::from_reader(source), false)
    }

    fn change<T: DeserializeOwned>(
        &self,
        route: &Route,
        body: impl AsSendBody,
        can_repeat: bool,
    ) -> Result<T, Error> {
        self.prove_connection()?;
        let answer = self
            .exchange(route, body, None, can_repeat)
            .and_then(|response| self.collect(response))
            .map_err(|error| Error::Interrupted(self.address, error))?;
        if let Some(proof) = self.proof().as_mut() {
            proof.time = Instant::now();
        }
        answer
    }

    /// Opens an answer that is plain bytes. Reading it fails if it is cut short.
    pub fn download(&self, route: &Route, body: Option<&[u8]>) -> Result<impl Read + use<>, Error> {
        in_turn(|| self.open(route, body))
    }

    fn open(&self, route: &Route, body: Option<&[u8]>) -> Result<impl Read + use<>, Error> {
        self.prove_connection()?;
        let interrupted = |error| Error::Interrupted(self.address, error);
        let response = match body {
            Some(body) => self.exchange(route, body, None, true),
            None => self.exchange(route, (), None, true),
        };
        let mut response = response.map_err(interrupted)?;
        if !response.status().is_success() {
            let body = response.body_mut().read_to_vec().map_err(interrupted)?;
            return Err(Error::Refused(serde_json::from_slice(&body)?));
        }
        Ok(response.into_body().into_reader())
    }

    fn proof(&self) -> MutexGuard<'_, Option<Proof>> {
        self.proof.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn prove_connection(&self) -> Result<(), Error> {
        if self.proof().as_ref().is_none_or(|proof| proof.time.elapsed() > PROOF_LASTS) {
            let HostInfo { boot_id, toolstack_restarts: restarts, .. } = self.read(&Route::Host)?;
            *self.proof() = Some(Proof { time: Instant::now(), boot_id, restarts });
        }
        Ok(())
    }

    /// Fails if the Toolstack that took the last change is gone.
    fn check_not_restarted(&self) -> io::Result<()> {
        let now: HostInfo = self
            .read(&Route::Host)
            .map_err(|_| io::Error::other("the Toolstack does not answer"))?;
        let same =
            |then: &Proof| then.boot_id == now.boot_id && then.restarts == now.toolstack_restarts;
        if self.proof().as_ref().is_some_and(same) {
            Ok(())
        } else {
            Err(io::Error::other("the Toolstack has restarted"))
        }
    }

    fn read<T: DeserializeOwned>(&self, route: &Route) -> Result<T, Error> {
        in_turn(|| self.read_across_restarts(route))
    }

    fn read_across_restarts<T: DeserializeOwned>(&self, route: &Route) -> Result<T, Error> {
        let wait = Duration::from_millis(match route {
            Route::WaitGuest(_, query) => query.wait_ms,
            Route::ReadConsole(_, query) => query.wait_ms,
            Route::ReadScreen(_, query) => query.wait_ms,
            _ => 0,
        });
        let start = Instant::now();
        let mut timeout = READ_TIMEOUT.min(self.patience);
        loop {
            let left = self.patience.saturating_sub(start.elapsed());
            let connect = ACCEPT_TIMEOUT.min(self.patience / 2).min(left).max(timeout);
            let response = self.exchange(route, (), Some([connect, timeout + wait]), true);
            let error = match response.and_then(|response| self.collect(response)) {
                Ok(answer) => return answer,
                Err(error) => error,
            };
            let left = (self.patience + wait).saturating_sub(start.elapsed());
            match &error {
                ureq::Error::Io(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                    return Err(Error::Tls(self.address, error));
                }
                ureq::Error::Rustls(_) | ureq::Error::Tls(_) => {
                    return Err(Error::Tls(self.address, error));
                }
                // Nothing listens, and nothing has before: the host is off, not restarting.
                ureq::Error::Io(cause)
                    if cause.kind() == io::ErrorKind::ConnectionRefused
                        && (!self.has_answered.load(Relaxed) || start.elapsed() > READ_TIMEOUT) => {
                }
                ureq::Error::Io(_) | ureq::Error::Timeout(_) if !left.is_zero() => {
                    // A Toolstack that is merely slow gets longer each time.
                    if matches!(error, ureq::Error::Timeout(_)) {
                        timeout = (timeout * 2).min(left);
                    }
                    std::thread::sleep(RETRY);
                    continue;
                }
                _ => {}
            }
            return Err(Error::Unreachable(self.address, error));
        }
    }

    /// The `timeouts` are for connecting, and for each later step.
    fn exchange(
        &self,
        route: &Route,
        body: impl AsSendBody,
        timeouts: Option<[Duration; 2]>,
        can_repeat: bool,
    ) -> Result<Response<Body>, ureq::Error> {
        let (method, target) = route.request_line();
        let uri = format!("https://{SERVER_NAME}{target}");
        let mut request = Request::builder().method(method).uri(uri);
        if can_repeat {
            let wait = TURN.min(self.patience / 2).as_secs();
            request = request.header("Prefer", format!("wait={wait}"));
        } else {
            // A body that can be sent only once waits until the Toolstack reads it.
            request = request.header("Expect", "100-continue");
        }
        let (connect, step) = timeouts.map_or((self.patience, None), |[it, step]| (it, Some(step)));
        let request = (self.agent.configure_request(request.body(body)?))
            .timeout_connect(Some(connect))
            .timeout_await_100(None)
            .timeout_send_request(step)
            .timeout_recv_response(step)
            .timeout_recv_body(step)
            .build();
        let response = self.agent.run(request)?;
        if let Some(Ok(warning)) = response.headers().get(WARNING_HEADER).map(|it| it.to_str()) {
            (self.warn)(warning);
        }
        Ok(response)
    }

    /// Reads a response to its end. The outer error is the connection's.
    fn collect<T: DeserializeOwned>(
        &self,
        mut response: Response<Body>,
    ) -> Result<Result<T, Error>, ureq::Error> {
        let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?;
        self.has_answered.store(true, Relaxed);
        Ok(if response.status().is_success() {
            serde_json::from_slice(&body).map_err(Error::Answer)
        } else {
            Err(serde_json::from_slice(&body).map_or_else(Error::Answer, Error::Refused))
        })
    }
}

/// Sends a request again for as long as the Toolstack answers that its turn has not come.
fn in_turn<T>(send: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    loop {
        match send() {
            Err(error) if error.kind() == Some(ErrorKind::TooMany) => std::thread::sleep(RETRY),
            outcome => return outcome,
        }
    }
}

/// Sends every request to the context's address, whatever name the certificate must carry.
#[derive(Debug)]
struct FixedAddress(SocketAddr);

impl Resolver for FixedAddress {
    fn resolve(
        &self,
        _: &Uri,
        _: &ureq::config::Config,
        _: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let mut addresses = self.empty();
        addresses.push(self.0);
        Ok(addresses)
    }
}
