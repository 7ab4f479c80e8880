//! What the controller needs of a host, and the HTTPS client that gives it. Tests and the
//! benchmark put simulated hosts behind the same traits.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use xoar_api::{ErrorKind, Route};
use xoar_client::{Client, Context};

/// How long a host may be silent, which it is while its NetBack or its Toolstack restarts.
const PATIENCE: Duration = Duration::from_secs(30);
/// The files that `xoar credential issue` writes.
const FILES: [&str; 3] = ["ca.pem", "client.pem", "client.key"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Refused(xoar_api::Error),
    /// The request may have taken effect or not.
    #[error("{0}")]
    NoAnswer(String),
    /// The controller cannot use the host, or cannot go on with it.
    #[error("{0}")]
    Unfit(String),
}

impl Error {
    pub fn kind(&self) -> Option<ErrorKind> {
        if let Self::Refused(refusal) = self { Some(refusal.kind) } else { None }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// One host's API. Each method blocks until the host has answered or has been given up.
pub trait Toolstack: Send + Sync {
    fn ask(&self, route: &Route, body: Option<Value>) -> Result<Value>;
    fn upload(&self, route: &Route, body: &mut dyn Read) -> Result<Value>;
    fn download(&self, route: &Route) -> Result<Box<dyn Read>>;
}

/// A Secret's data.
pub type Credentials = BTreeMap<String, Vec<u8>>;

pub trait Connect: Send + Sync {
    fn connect(&self, address: &str, credentials: &Credentials) -> Result<Arc<dyn Toolstack>>;
}

/// Reaches real hosts.
pub struct Https;

impl Connect for Https {
    fn connect(&self, address: &str, credentials: &Credentials) -> Result<Arc<dyn Toolstack>> {
        let unfit = |error: std::io::Error| Error::Unfit(format!("cannot use its key: {error}"));
        // The client reads a folder once. Only its owner can enter this one.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().permissions(private).tempdir().map_err(unfit)?;
        for name in FILES {
            let content = credentials.get(name).ok_or_else(|| {
                let fix = "make it from the folder of `xoar credential issue --operator`";
                Error::Unfit(format!("its Secret has no {name}; {fix}"))
            })?;
            std::fs::write(folder.path().join(name), content).map_err(unfit)?;
        }
        let context = Context { address: address.into(), credentials: folder.path().into() };
        Ok(Arc::new(Client::new(&context, PATIENCE)?))
    }
}

impl From<xoar_client::Error> for Error {
    fn from(error: xoar_client::Error) -> Self {
        match error {
            xoar_client::Error::Refused(refusal) => Self::Refused(refusal),
            xoar_client::Error::Credentials(file, why) => {
                let file = file.file_name().unwrap_or_default().display();
                Self::Unfit(format!("cannot use {file} in its Secret: {why}"))
            }
            error => Self::NoAnswer(error.to_string()),
        }
    }
}

impl Toolstack for Client {
    fn ask(&self, route: &Route, body: Option<Value>) -> Result<Value> {
        Ok(body.map_or_else(|| self.call(route), |body| self.send(route, &body))?)
    }

    fn upload(&self, route: &Route, body: &mut dyn Read) -> Result<Value> {
        Ok(Client::upload(self, route, body)?)
    }

    fn download(&self, route: &Route) -> Result<Box<dyn Read>> {
        Ok(Box::new(Client::download(self, route)?))
    }
}
