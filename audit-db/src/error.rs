//! Why the audit database could not be reached, or did not do what it was asked.

use std::io;
use std::time::{Duration, SystemTime};

use tokio_postgres::error::SqlState;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the audit database at {0}: {1}")]
    Connect(String, io::Error),
    /// The server was reached and is not trusted. A certificate that is too new has `valid_from`.
    #[error("no TLS with the audit database at {address}: {why}")]
    Tls { address: String, why: String, valid_from: Option<SystemTime> },
    #[error("the audit database's {0} cannot be used: {1}")]
    Credential(&'static str, String),
    #[error("the audit database did not answer in {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("lost the audit database: {0}")]
    Lost(String),
    /// The server's message and hint.
    #[error("{0}")]
    Refused(String),
    /// The server takes no connection now, or none from this address.
    #[error("{0}")]
    NotAdmitted(String),
    /// Earlier records of the boot have not arrived.
    #[error("{0}")]
    Gap(String),
    #[error("the database holds no audit log that this role may read; run `xoar audit init`")]
    NoSchema,
    #[error("the audit database has schema {0} and this xoar needs {1}; run `xoar audit init`")]
    OlderSchema(usize, usize),
    #[error("the audit database has schema {0} and this xoar knows {1}; use a newer xoar")]
    NewerSchema(usize, usize),
    /// What the user typed is at fault.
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
        if [SqlState::CANNOT_CONNECT_NOW, SqlState::TOO_MANY_CONNECTIONS].contains(refusal.code())
            || *refusal.code() == SqlState::INVALID_AUTHORIZATION_SPECIFICATION
                && message.contains("pg_hba.conf")
        {
            return Self::NotAdmitted(message);
        }
        if *refusal.code() == SqlState::CHECK_VIOLATION && refusal.constraint().is_none() {
            return Self::Gap(message);
        }
        Self::Refused(message)
    }
}
