//! The private database's own authority. A certificate's common name is the role it logs in as.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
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

/// The files of the authority, and of `name`'s certificate and key. Makes those that are missing.
pub fn issue(folder: &Path, name: &str) -> Result<[PathBuf; 3]> {
    let [ca, ca_key] = ["ca.pem", "ca.key"].map(|file| folder.join(file));
    let [certificate, key] = ["pem", "key"].map(|kind| folder.join(format!("{name}.{kind}")));
    let mut authority = named("xoar-lab-audit")?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    if !ca.exists() {
        fs::create_dir_all(folder)?;
        let pair = KeyPair::generate()?;
        write_private(&ca_key, &pair.serialize_pem())?;
        write_private(&ca, &authority.self_signed(&pair)?.pem())?;
    }
    if !certificate.exists() {
        let issuer = Issuer::new(authority, KeyPair::from_pem(&fs::read_to_string(ca_key)?)?);
        let pair = KeyPair::generate()?;
        write_private(&key, &pair.serialize_pem())?;
        write_private(&certificate, &named(name)?.signed_by(&pair, &issuer)?.pem())?;
    }
    Ok([ca, certificate, key])
}
