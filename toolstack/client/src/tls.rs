//! Reads a folder of credentials. Only the authority in that folder is trusted.

use std::path::Path;
use std::sync::Arc;

use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::Error;

/// Shows the certificate `OWN.pem`, whose key is `OWN.key`.
pub fn config(folder: &Path, own: &str) -> Result<TlsConfig, Error> {
    let authority = read_pem(folder, "ca.pem", |pem| Certificate::from_pem(pem))?;
    let [certificate_file, key_file] = ["pem", "key"].map(|kind| format!("{own}.{kind}"));
    let certificate = read_pem(folder, &certificate_file, |pem| Certificate::from_pem(pem))?;
    let key = read_pem(folder, &key_file, |pem| PrivateKey::from_pem(pem))?;
    #[allow(deprecated, reason = "ring has no post-quantum algorithms, but is light to build")]
    let mut provider = rustls::crypto::ring::default_provider();
    // A Toolstack takes P-384 if it is offered, which costs it more than most commands do.
    provider.kx_groups.retain(|group| group.name() == rustls::NamedGroup::X25519);
    let provider = Arc::new(provider);
    // ureq panics on a key that does not go with its certificate.
    rustls::pki_types::PrivateKeyDer::try_from(key.der().to_vec())
        .map_err(|why| rustls::Error::General(why.into()))
        .and_then(|key| {
            let chain = vec![certificate.der().to_vec().into()];
            rustls::sign::CertifiedKey::from_der(chain, key, &provider)
        })
        .map_err(|error| Error::Credentials(folder.join(key_file), error.to_string()))?;
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider)
        .root_certs(RootCerts::new_with_certs(&[authority]))
        .client_cert(Some(ClientCert::new_with_certs(&[certificate], key)))
        .build())
}

fn read_pem<T>(
    folder: &Path,
    name: &str,
    parse: impl FnOnce(&[u8]) -> Result<T, ureq::Error>,
) -> Result<T, Error> {
    let path = folder.join(name);
    let bad = |why: &dyn std::fmt::Display| Error::Credentials(path.clone(), why.to_string());
    let text = std::fs::read_to_string(&path).map_err(|error| bad(&error))?;
    parse(text.trim_start_matches('\u{feff}').as_bytes()).map_err(|error| bad(&error))
}
