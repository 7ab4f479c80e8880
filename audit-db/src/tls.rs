//! TLS to PostgreSQL. The server is trusted only once its certificate has been checked against the
//! given authority and name.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::time_provider::TimeProvider;
use rustls::{CertificateError, ClientConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use vm_settings::Tls;

use crate::Error;

/// PostgreSQL's SSLRequest message.
const START_TLS: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

/// The moment at which certificates must be valid.
#[derive(Debug)]
struct At(SystemTime);

impl TimeProvider for At {
    fn current_time(&self) -> Option<UnixTime> {
        self.0.duration_since(UNIX_EPOCH).ok().map(UnixTime::since_unix_epoch)
    }
}

pub async fn connect(
    address: &str,
    server_name: &str,
    tls: &Tls,
    time: SystemTime,
) -> Result<TlsStream<TcpStream>, Error> {
    let name = name(server_name)?;
    let connector = TlsConnector::from(Arc::new(tls_config(tls, time)?));
    let unreachable = |error| Error::Connect(address.into(), error);
    let distrusted = |why, valid_from| Error::Tls { address: address.into(), why, valid_from };
    let stream = ask_for_tls(address).await.map_err(unreachable)?;
    let no_tls = || distrusted("it offers none; set `ssl = on` in postgresql.conf".into(), None);
    connector.connect(name, stream.ok_or_else(no_tls)?).await.map_err(|error| {
        match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
            Some(refusal) => distrusted(refusal.to_string(), valid_from(refusal)),
            None => unreachable(error),
        }
    })
}

/// The start of a certificate that was refused as too new.
fn valid_from(refusal: &rustls::Error) -> Option<SystemTime> {
    let rustls::Error::InvalidCertificate(why) = refusal else { return None };
    let CertificateError::NotValidYetContext { not_before, .. } = why else { return None };
    UNIX_EPOCH.checked_add(Duration::from_secs(not_before.as_secs()))
}

async fn ask_for_tls(address: &str) -> io::Result<Option<TcpStream>> {
    let mut stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    stream.write_all(&START_TLS).await?;
    Ok((stream.read_u8().await? == b'S').then_some(stream))
}

/// Loads the credentials as a connection would.
pub fn check_credentials(server_name: &str, tls: &Tls) -> Result<(), Error> {
    name(server_name).and_then(|_| tls_config(tls, SystemTime::now())).map(drop)
}

fn name(server_name: &str) -> Result<ServerName<'static>, Error> {
    ServerName::try_from(server_name.to_owned())
        .map_err(|error| Error::Credential("name", error.to_string()))
}

fn tls_config(tls: &Tls, time: SystemTime) -> Result<ClientConfig, Error> {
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
    let config = ClientConfig::builder_with_details(provider, Arc::new(At(time)))
        .with_safe_default_protocol_versions();
    let config = config.map_err(bad("TLS version"))?.with_root_certificates(roots);
    if tls.certificate.is_empty() {
        return Ok(config.with_no_client_auth());
    }
    let chain: Result<_, _> = CertificateDer::pem_slice_iter(pem(&tls.certificate)).collect();
    let key = PrivateKeyDer::from_pem_slice(pem(&tls.key)).map_err(bad("client key"))?;
    let chain = chain.map_err(bad("client certificate"))?;
    config.with_client_auth_cert(chain, key).map_err(bad("client certificate"))
}
