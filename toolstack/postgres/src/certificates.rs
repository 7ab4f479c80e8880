//! An audit database's authority, in a folder that it trusts. A client certificate's common name is
//! the role that it logs in as.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

pub fn write_private(path: &Path, text: &str) -> Result<()> {
    let mut file =
        OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    Ok(file.write_all(text.as_bytes())?)
}

fn named(name: &str) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new([name.to_owned()])?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    Ok(parameters)
}

/// The files of the authority, and of `name`'s certificate and key. Makes those that are missing,
/// and replaces none.
pub fn issue(folder: &Path, name: &str) -> Result<[PathBuf; 3]> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_.@:".contains(c);
    ensure!(
        !name.is_empty() && name != "ca" && name.chars().all(plain),
        "{name:?} cannot name a certificate; use letters, digits and - _ . @ :"
    );
    let [ca, ca_key] = ["ca.pem", "ca.key"].map(|file| folder.join(file));
    let [certificate, key] = ["pem", "key"].map(|kind| folder.join(format!("{name}.{kind}")));
    if !ca.exists() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut authority = named("xoar-audit")?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        write_private(&ca, &authority.self_signed(&key_in(&ca_key)?)?.pem())?;
    }
    if !certificate.exists() {
        let issuer = Issuer::from_ca_cert_pem(&read(&ca)?, read_key(&ca_key)?)
            .with_context(|| format!("{} is no authority's certificate", ca.display()))?;
        write_private(&certificate, &named(name)?.signed_by(&key_in(&key)?, &issuer)?.pem())?;
    }
    Ok([ca, certificate, key])
}

/// The key in a file, which is made if it is missing.
fn key_in(file: &Path) -> Result<KeyPair> {
    if !file.exists() {
        write_private(file, &KeyPair::generate()?.serialize_pem())?;
    }
    read_key(file)
}

fn read_key(file: &Path) -> Result<KeyPair> {
    KeyPair::from_pem(&read(file)?).with_context(|| {
        format!("{} is no unencrypted PKCS #8 key; `openssl pkey` converts one", file.display())
    })
}

fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}
