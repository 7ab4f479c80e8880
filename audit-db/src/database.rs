//! A blocking connection to PostgreSQL. Over the network it is always TLS, and the server is
//! trusted only once its certificate has been checked against the given authority and name.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Runtime;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, NoTls, Row};
use vm_settings::{AuditTarget, Tls};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// PostgreSQL's SSLRequest message.
const START_TLS: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the audit database at {0}: {1}")]
    Connect(String, io::Error),
    #[error("the audit database's {0} cannot be used: {1}")]
    Credential(&'static str, String),
    #[error("the audit database did not answer in {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("lost the audit database: {0}")]
    Lost(String),
    /// The server's message and hint.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Gap(String),
    #[error("the database holds no audit log that this role may read; run `xoar audit init`")]
    NoSchema,
    #[error("the audit database has schema {0} and this xoar needs {1}; run `xoar audit init`")]
    OlderSchema(usize, usize),
    #[error("the audit database has schema {0} and this xoar knows {1}; use a newer xoar")]
    NewerSchema(usize, usize),
    #[error("{0}")]
    Question(String),
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}"));
            return Self::Lost(format!("{error}{}", cause.unwrap_or_default()));
        };
        let hint = refusal.hint().map(|hint| format!(". {hint}")).unwrap_or_default();
        let message = format!("{}{hint}", refusal.message());
        if *refusal.code() == SqlState::ADMIN_SHUTDOWN {
            return Self::Lost(message);
        }
        if *refusal.code() == SqlState::CHECK_VIOLATION && refusal.constraint().is_none() {
            return Self::Gap(message);
        }
        Self::Refused(message)
    }
}

/// The way to a server.
#[derive(Clone, Debug)]
pub enum Route {
    /// `address` is a host and a port. An empty `tls.certificate` means that a password is used.
    Tls { address: String, server_name: String, tls: Tls },
    /// A Unix socket on this machine.
    Socket(PathBuf),
}

#[derive(Clone)]
pub struct Login {
    pub route: Route,
    pub database: String,
    pub user: String,
    pub password: Option<String>,
}

impl From<AuditTarget> for Login {
    fn from(target: AuditTarget) -> Self {
        let AuditTarget { address, server_name, database, user, tls, .. } = target;
        let route = Route::Tls { address: address.to_string(), server_name, tls };
        Self { route, database, user, password: None }
    }
}

pub struct Database {
    client: Client,
    runtime: Runtime,
    timeout: Duration,
}

impl Database {
    pub fn connect(login: &Login) -> Result<Self, Error> {
        let place = match &login.route {
            Route::Tls { address, .. } => address.clone(),
            Route::Socket(path) => path.display().to_string(),
        };
        let unreachable = |error| Error::Connect(place.clone(), error);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(unreachable)?;
        let connecting = async {
            match &login.route {
                Route::Socket(path) => {
                    log_in(UnixStream::connect(path).await.map_err(unreachable)?, login).await
                }
                Route::Tls { address, server_name, tls } => {
                    let name = ServerName::try_from(server_name.clone())
                        .map_err(|error| Error::Credential("name", error.to_string()))?;
                    let connector = tokio_rustls::TlsConnector::from(Arc::new(tls_config(tls)?));
                    let stream = ask_for_tls(address).await.map_err(unreachable)?;
                    log_in(connector.connect(name, stream).await.map_err(unreachable)?, login).await
                }
            }
        };
        let client =
            runtime.block_on(async { tokio::time::timeout(CONNECT_TIMEOUT, connecting).await });
        let client = client.map_err(|late| unreachable(late.into()))??;
        Ok(Self { client, runtime, timeout: Duration::MAX })
    }

    /// Limits the wait for each later statement. The connection is of no use after a timeout.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs one statement. Each parameter is text, which the statement casts as it needs.
    pub fn query(&self, statement: &str, parameters: &[Option<&str>]) -> Result<Vec<Row>, Error> {
        let typed = parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT));
        self.wait(self.client.query_typed(statement, &typed.collect::<Vec<_>>()))
    }

    /// The first column of each row, which must be text.
    pub fn texts(
        &self,
        statement: &str,
        parameters: &[Option<&str>],
    ) -> Result<Vec<String>, Error> {
        self.query(statement, parameters)?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Runs statements that have no parameters.
    pub fn execute(&self, script: &str) -> Result<(), Error> {
        self.wait(self.client.batch_execute(script))
    }

    /// Runs `work` in a transaction with the given SQL `mode`.
    pub fn transaction<T>(
        &self,
        mode: &str,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.execute(&format!("begin {mode}"))?;
        let result = work();
        let ended = self.execute(if result.is_ok() { "commit" } else { "rollback" });
        result.and_then(|value| ended.map(|()| value))
    }

    fn wait<T>(
        &self,
        answer: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T, Error> {
        let answer =
            self.runtime.block_on(async { tokio::time::timeout(self.timeout, answer).await });
        Ok(answer.map_err(|_| Error::Timeout(self.timeout))??)
    }
}

async fn ask_for_tls(address: &str) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    stream.write_all(&START_TLS).await?;
    match stream.read_u8().await? {
        b'S' => Ok(stream),
        _ => Err(io::Error::other("it offers no TLS; set `ssl = on` in postgresql.conf")),
    }
}

async fn log_in(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    login: &Login,
) -> Result<Client, Error> {
    let mut config = Config::new();
    config.user(&login.user).dbname(&login.database).application_name("xoar");
    if let Some(password) = &login.password {
        config.password(password);
    }
    // The stream is encrypted already.
    let (client, connection) = config.connect_raw(stream, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

fn tls_config(tls: &Tls) -> Result<rustls::ClientConfig, Error> {
    fn bad<E: ToString>(what: &'static str) -> impl Fn(E) -> Error {
        move |error| Error::Credential(what, error.to_string())
    }
    fn pem(text: &str) -> &[u8] {
        text.trim_start_matches('\u{feff}').as_bytes()
    }
    let mut roots = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem(&tls.ca)) {
        roots.add(certificate.map_err(bad("authority"))?).map_err(bad("authority"))?;
    }
    if roots.is_empty() {
        return Err(bad("authority")("it holds no PEM certificate"));
    }
    #[allow(deprecated, reason = "ring has no post-quantum algorithms, but is light to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.map_err(bad("TLS version"))?.with_root_certificates(roots);
    if tls.certificate.is_empty() {
        return Ok(config.with_no_client_auth());
    }
    let chain: Result<_, _> = CertificateDer::pem_slice_iter(pem(&tls.certificate)).collect();
    let key = PrivateKeyDer::from_pem_slice(pem(&tls.key)).map_err(bad("client key"))?;
    let chain = chain.map_err(bad("client certificate"))?;
    config.with_client_auth_cert(chain, key).map_err(bad("client certificate"))
}
