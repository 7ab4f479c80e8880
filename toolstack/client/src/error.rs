//! Why a request has failed, and what the user can do about it.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The Toolstack refused.
    #[error("{0}")]
    Refused(xoar_api::Error),
    #[error("cannot use {0}: {1}; `xoar image` writes a Toolstack's credentials")]
    Credentials(PathBuf, String),
    #[error("'{0}' is not an address: {1}; write HOST:PORT")]
    Address(String, io::Error),
    #[error("cannot reach the Toolstack at {0}: {1}; is the host running?")]
    Unreachable(SocketAddr, ureq::Error),
    #[error("no secure connection to {0}: {1}; are these credentials that Toolstack's?")]
    Tls(SocketAddr, ureq::Error),
    #[error("lost the Toolstack at {0}: {cause}; check whether the request took effect", cause = cause(.1))]
    Interrupted(SocketAddr, ureq::Error),
    #[error("cannot read the Toolstack's answer: {0}; are xoar and the host of one release?")]
    Answer(#[from] serde_json::Error),
}

/// For a connection that ends early, rustls gives a link to its own manual.
fn cause(error: &ureq::Error) -> String {
    match error {
        ureq::Error::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            "it has closed the connection".into()
        }
        ureq::Error::Io(error) => error.to_string(),
        other => other.to_string(),
    }
}

impl Error {
    /// The kind of the Toolstack's refusal, if this is one.
    pub fn kind(&self) -> Option<xoar_api::ErrorKind> {
        if let Self::Refused(refusal) = self { Some(refusal.kind) } else { None }
    }

    /// Whether the Toolstack has said that there is no such thing.
    pub fn is_not_found(&self) -> bool {
        self.kind() == Some(xoar_api::ErrorKind::NotFound)
    }
}
