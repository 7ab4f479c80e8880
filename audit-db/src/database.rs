//! A blocking connection to PostgreSQL. Over the network it is always TLS.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::runtime::Runtime;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, NoTls, Row};
use vm_settings::{AuditTarget, Tls};

use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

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
        Self::connect_at(login, SystemTime::now())
    }

    /// The server's certificate must be valid at `time`.
    pub(crate) fn connect_at(login: &Login, time: SystemTime) -> Result<Self, Error> {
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
                    log_in(crate::tls::connect(address, server_name, tls, time).await?, login).await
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

    /// Each row of a query, by way of JSON.
    pub(crate) fn rows<T: serde::de::DeserializeOwned>(
        &self,
        query: &str,
        parameters: &[Option<&str>],
    ) -> Result<Vec<T>, Error> {
        let query = format!("select to_json(answer)::text from ({query}) answer");
        let read =
            |row: &String| serde_json::from_str(row).map_err(|it| Error::Lost(it.to_string()));
        self.texts(&query, parameters)?.iter().map(read).collect()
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
