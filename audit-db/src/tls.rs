//! TLS to PostgreSQL. The server is trusted only once its certificate has been checked against the
//! given authority and name.

use std::io;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use vm_settings::Tls;

use crate::Error;

/// PostgreSQL's SSLRequest message.
const START_TLS: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

pub async fn connect(
    address: &str,
    server_name: &str,
    tls: &Tls,
) -> Result<TlsStream<TcpStream>, Error> {
    let name = ServerName::try_from(server_name.to_owned())
        .map_err(|error| Error::Credential("name", error.to_string()))?;
    let connector = TlsConnector::from(Arc::new(tls_config(tls)?));
    let unreachable = |error| Error::Connect(address.into(), error);
    let stream = ask_for_tls(address).await.map_err(unreachable)?;
    connector.connect(name, stream).await.map_err(unreachable)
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
