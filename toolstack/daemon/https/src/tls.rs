//! TLS that requires a client certificate, and what that certificate says of its client.
//!
//! The handshake shows that the client has the authority's key, or a key that the authority has
//! signed. It ignores the time: the service judges the dates, and can explain its refusal.

use std::sync::Arc;

use anyhow::Context;
use ring::digest::{SHA256, digest};
use rustls::CertificateError::{ExpiredContext, NotValidYetContext};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use rustls::{RootCertStore, ServerConfig, ServerConnection};
use tokio_rustls::TlsAcceptor;
use xoar_api::{Caller, Role};

pub struct Tls {
    config: Arc<ServerConfig>,
    /// The id of the authority's own key.
    authority: String,
}

impl Tls {
    pub fn new(tls: &vm_settings::Tls) -> anyhow::Result<Self> {
        let certificates = |pem: &str| {
            CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>()
        };
        let mut authorities = RootCertStore::empty();
        for authority in certificates(&tls.ca).context("bad ca.pem")? {
            authorities.add(authority).context("bad ca.pem")?;
        }
        let chain = certificates(&tls.certificate).context("bad server.pem")?;
        let key = PrivateKeyDer::from_pem_slice(tls.key.as_bytes()).context("bad server.key")?;
        #[allow(deprecated, reason = "ring has no post-quantum algorithms, but is light to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let chains =
            WebPkiClientVerifier::builder_with_provider(authorities.into(), provider.clone());
        let authority = authority_key_id(tls)?;
        let clients = Clients { chains: chains.build()?, authority: authority.clone() };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(clients))
            .with_single_cert(chain, key)?;
        // Clients keep their connection or their process ends, so none would resume a session.
        config.send_tls13_tickets = 0;
        Ok(Self { config: config.into(), authority })
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.config.clone().into()
    }

    /// Describes the client of a finished handshake.
    pub(crate) fn identify(&self, session: &ServerConnection) -> Option<Caller> {
        let bytes = session.peer_certificates()?.first()?;
        let certificate = ParsedCertificate::try_from(bytes).ok()?;
        let has_name = |name: &str| {
            name.try_into().is_ok_and(|name| verify_server_name(&certificate, &name).is_ok())
        };
        let (_, fields) = x509_parser::parse_x509_certificate(bytes).ok()?;
        let key_id = key_id(&certificate);
        Some(Caller {
            role: Role::of_certificate(has_name),
            is_authority: key_id == self.authority,
            issued_s: fields.validity().not_before.timestamp().try_into().unwrap_or(0),
            expires_s: xoar_api::expiry(fields.validity().not_after.timestamp()),
            key_id,
        })
    }
}

/// A client is known by its key. Anyone can alter an ECDSA signature, and so a certificate's hash.
fn key_id(certificate: &ParsedCertificate) -> String {
    hex::encode(digest(&SHA256, &certificate.subject_public_key_info()))
}

pub fn authority_key_id(tls: &vm_settings::Tls) -> anyhow::Result<String> {
    let bytes = CertificateDer::from_pem_slice(tls.ca.as_bytes()).context("bad ca.pem")?;
    Ok(key_id(&ParsedCertificate::try_from(&bytes).context("bad ca.pem")?))
}

#[derive(Debug)]
struct Clients {
    chains: Arc<dyn ClientCertVerifier>,
    authority: String,
}

impl ClientCertVerifier for Clients {
    fn verify_client_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        // The handshake's signature, which is checked next, shows that the client has that key.
        if key_id(&ParsedCertificate::try_from(certificate)?) == self.authority {
            return Ok(ClientCertVerified::assertion());
        }
        match self.chains.verify_client_cert(certificate, intermediates, now) {
            Err(Error::InvalidCertificate(
                ExpiredContext { not_after: valid, .. }
                | NotValidYetContext { not_before: valid, .. },
            )) => self.chains.verify_client_cert(certificate, intermediates, valid),
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.chains.root_hint_subjects()
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
