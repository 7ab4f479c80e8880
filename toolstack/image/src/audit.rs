//! Reads a host's `audit` setting and tries it, so that no image is made whose host cannot ship.
//!
//! It trusts the files. The database sees a login with the host's key and one insert that is undone.

use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;

use audit_db::{Database, Error};
use vm_settings::{AuditTarget, Tls};
use x509_parser::certificate::X509Certificate;
use x509_parser::pem::Pem;
use x509_parser::time::ASN1Time;
use x509_parser::x509::X509Version;
use xoar_config::{Audit, Diagnostic, Host, Located, Severity};

use crate::file::read_text;

const MAKE: &str = "`xoar audit credentials` makes working ones";
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
const STATEMENT_PATIENCE: Duration = Duration::from_secs(15);

/// Loads the credentials as the host will, and checks what the server will ask of them.
pub fn target(audit: &Located<Audit>) -> Result<AuditTarget, Diagnostic> {
    let read = |path: &Path, label: &str| {
        let help = format!("name PEM files, from this file's folder; {MAKE}");
        let text = read_text(path).map_err(|error| audit.span.error(error.to_string(), &help))?;
        if !text.contains(&format!("{label}-----")) {
            let what = label.to_lowercase();
            return Err(audit.span.error(format!("{} holds no PEM {what}", path.display()), help));
        }
        Ok(text)
    };
    let tls = Tls {
        ca: read(&audit.ca, "CERTIFICATE")?,
        certificate: read(&audit.certificate, "CERTIFICATE")?,
        key: read(&audit.key, "PRIVATE KEY")?,
    };
    let refuse = |path: &Path, fault: &str, fix: &str| {
        audit.span.error(format!("{} {fault}", path.display()), format!("{fix}; {MAKE}"))
    };
    if tls.key.contains("ENCRYPTED") {
        let fix = "a host cannot type a passphrase, so remove it with `openssl pkey`";
        return Err(refuse(&audit.key, "is encrypted", fix));
    }

    let own = certificates(&tls.certificate);
    let Some(Ok(certificate)) = own.first().map(Pem::parse_x509) else {
        return Err(refuse(&audit.certificate, "is damaged", "copy it again"));
    };
    if let Some((fault, fix)) = fault(&certificate, &audit.user) {
        return Err(refuse(&audit.certificate, &fault, fix));
    }
    let is_own = |authority: &Pem| authority.contents == own[0].contents;
    if !certificate.is_ca() && certificates(&tls.ca).iter().all(is_own) {
        let fix = "name the certificate of the authority that signed the server's";
        return Err(refuse(&audit.ca, "holds no authority's certificate", fix));
    }

    audit_db::check_credentials(&audit.server_name, &tls).map_err(|error| {
        let help = "key= must be the key of certificate=, and ECDSA P-256 or P-384, Ed25519, or RSA \
                    of 2048 to 4096 bits; server_name= must be a DNS name or an address";
        audit.span.error(error.to_string(), format!("{help}; {MAKE}"))
    })?;
    Ok(AuditTarget {
        address: audit.address,
        server_name: audit.server_name.clone(),
        database: audit.database.clone(),
        user: audit.user.clone(),
        tls,
        former_spool_secret: None,
    })
}

fn certificates(text: &str) -> Vec<Pem> {
    let blocks = Pem::iter_from_buffer(text.trim_start_matches('\u{feff}').as_bytes());
    blocks.map_while(Result::ok).filter(|block| block.label == "CERTIFICATE").collect()
}

/// Why the host or PostgreSQL would not take a client's certificate, and what to do.
fn fault(certificate: &X509Certificate, user: &str) -> Option<(String, &'static str)> {
    let name = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
    let usage = certificate.extended_key_usage().ok().flatten();
    let end = certificate.validity().not_after;
    Some(if certificate.version() != X509Version::V3 {
        (
            "is not an X.509 version 3 certificate".into(),
            "give `openssl x509 -req` an -extfile with the line extendedKeyUsage=clientAuth",
        )
    } else if name != Some(user) {
        (
            format!("has the common name {:?}, and user= is {user:?}", name.unwrap_or_default()),
            "the database takes the common name for the role, so make them the same",
        )
    } else if usage.is_some_and(|usage| !usage.value.client_auth) {
        ("is not for clients".into(), "issue it with extendedKeyUsage=clientAuth")
    } else if end < ASN1Time::now() {
        (format!("expired on {end}"), "issue a new one")
    } else {
        return None;
    })
}

/// Also appends to the database as the host would, and undoes that. This machine may not reach what
/// the host does, so a database that cannot be asked gives only a warning.
pub fn try_audit(host: &Host) -> Result<Option<Diagnostic>, Diagnostic> {
    let Some(audit) = &host.audit else { return Ok(None) };
    let login = target(audit)?.into();
    let outcome = TcpStream::connect_timeout(&audit.address, CONNECT_PATIENCE)
        .map_err(|error| Error::Connect(audit.address.to_string(), error))
        .and_then(|_| Database::connect(&login))
        .and_then(|database| database.with_timeout(STATEMENT_PATIENCE).try_append(&host.name));
    let Err(error) = outcome else { return Ok(None) };
    let help = match error {
        Error::Connect(..) | Error::Timeout(_) | Error::NotAdmitted(_) => {
            let message = format!("the audit credentials were not tried on the server: {error}");
            let help = "once the host runs, `xoar info` says whether its records arrive";
            let warning = audit.span.error(message, help);
            return Ok(Some(Diagnostic { severity: Severity::Warning, ..warning }));
        }
        Error::Tls { .. } => format!(
            "the server needs TLS 1.3, and a version 3 certificate from the authority in ca= whose \
             subjectAltName has {}; {MAKE}",
            audit.server_name
        ),
        Error::Lost(_) => {
            format!("the server's ssl_ca_file must have the authority of certificate=; {MAKE}")
        }
        _ => format!(
            "make the database {}, and run `xoar audit init --host {}={}` on it",
            audit.database, host.name, audit.user
        ),
    };
    Err(audit.span.error(format!("this host could not ship its audit records: {error}"), help))
}
