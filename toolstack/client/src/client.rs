//! A Toolstack's client, which shows the certificate that gets it in.

use std::io::{self, Read};
use std::net::ToSocketAddrs;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xoar_api::{ErrorKind, Route};

use crate::holder::Holder;
use crate::link::Link;
use crate::{Context, Error, tls};

pub struct Client {
    own: Link,
    /// Is there if the folder has the authority's key.
    holder: Option<Holder>,
}

impl Client {
    /// Prepares a client that gives a silent Toolstack `patience`. It connects at the first request.
    pub fn new(context: &Context, patience: Duration) -> Result<Self, Error> {
        let address = (context.address.to_socket_addrs())
            .and_then(|mut found| found.next().ok_or(io::ErrorKind::NotFound.into()))
            .map_err(|error| Error::Address(context.address.clone(), error))?;
        let folder = &context.credentials;
        let link = |name| tls::config(folder, name).map(|tls| Link::new(address, tls, patience));
        if folder.join("client.pem").exists() {
            return Ok(Self { own: link("client")?, holder: None });
        }
        let own = link("admin")?;
        let authority = folder.join("ca.key").exists().then(|| link("ca")).transpose()?;
        Ok(Self { own, holder: authority.map(|link| Holder::new(folder, link)) })
    }

    /// Has `warn` told of a certificate that needs renewal, perhaps more than once.
    pub fn with_warnings(mut self, warn: fn(&str)) -> Self {
        self.own.warn = warn;
        self
    }

    /// Sends a request that has no body.
    pub fn call<T: DeserializeOwned>(&self, route: &Route) -> Result<T, Error> {
        self.admitted(|link| link.call(route))
    }

    /// Sends a request with a JSON body.
    pub fn send<T: DeserializeOwned>(
        &self,
        route: &Route,
        body: &impl Serialize,
    ) -> Result<T, Error> {
        self.send_bytes(route, &serde_json::to_vec(body)?)
    }

    /// Sends a request with a short body of plain bytes.
    pub fn send_bytes<T: DeserializeOwned>(&self, route: &Route, body: &[u8]) -> Result<T, Error> {
        let answer = self.admitted(|link| link.send_bytes(route, body))?;
        // A disk that has just been prepared can take the list that lets the other clients in.
        if let (Route::InitDisk, Some(holder)) = (route, &self.holder) {
            holder.look_again();
            self.link()?;
        }
        Ok(answer)
    }

    /// Sends a request whose body is all that `source` has.
    pub fn upload<T: DeserializeOwned>(
        &self,
        route: &Route,
        source: &mut dyn Read,
    ) -> Result<T, Error> {
        self.link()?.upload(route, source)
    }

    /// Opens an answer that is plain bytes. Reading it fails if it is cut short.
    pub fn download(&self, route: &Route) -> Result<impl Read + use<>, Error> {
        self.admitted(|link| link.download(route, None))
    }

    /// As [`Self::download`], for a request with a JSON body.
    pub fn download_for<B: Serialize>(
        &self,
        route: &Route,
        body: &B,
    ) -> Result<impl Read + use<B>, Error> {
        let body = serde_json::to_vec(body)?;
        self.admitted(|link| link.download(route, Some(&body)))
    }

    fn link(&self) -> Result<&Link, Error> {
        self.holder.as_ref().map_or(Ok(&self.own), |holder| holder.choose(&self.own))
    }

    /// The host may have booted again, or its clock may have been set, since the link was chosen.
    /// A request that is not admitted has not begun.
    fn admitted<T>(&self, send: impl Fn(&Link) -> Result<T, Error>) -> Result<T, Error> {
        match (send(self.link()?), &self.holder) {
            (Err(error), Some(holder))
                if matches!(error.kind(), Some(ErrorKind::Expired | ErrorKind::Unavailable)) =>
            {
                holder.look_again();
                send(self.link()?)
            }
            (outcome, _) => outcome,
        }
    }
}
