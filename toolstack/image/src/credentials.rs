//! Each Toolstack's certificates, made at random the first time that its host's image is built.
//!
//! Every Toolstack has an authority of its own, so no tenant's certificate opens another's API.
//! The authority's key stays on this machine.

use std::fs::{DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use vm_settings::Tls;
use xoar_api::SERVER_NAME;

use crate::Error;
use crate::error::read_text;

/// The PEM files with which an administrator reaches one Toolstack.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Credentials {
    /// `folder` is [`crate::Options::credentials`].
    pub fn of(folder: &Path, toolstack: &str) -> Self {
        let [ca, certificate, key] =
            ["ca.pem", "admin.pem", "admin.key"].map(|name| folder.join(toolstack).join(name));
        Self { ca, certificate, key }
    }
}

/// What goes into a Toolstack's image.
pub fn server(folder: &Path, host: &str, toolstack: &str) -> Result<Tls, Error> {
    let own = folder.join(toolstack);
    if !own.exists() {
        let private = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        let draft =
            private.and_then(|()| tempfile::tempdir_in(folder)).map_err(Error::file(folder))?;
        issue(draft.path(), &format!("{toolstack} on {host}"))?;
        // All or nothing. When two builds race, both use the winner's.
        if let Err(cause) = std::fs::rename(draft.path(), &own)
            && !own.exists()
        {
            return Err(Error::File { path: own, cause });
        }
    }
    let [ca, certificate, key] =
        ["ca.pem", "server.pem", "server.key"].map(|name| read_text(&own.join(name)));
    Ok(Tls { ca: ca?, certificate: certificate?, key: key? })
}

fn issue(folder: &Path, whose: &str) -> Result<(), Error> {
    let mut params = named(&format!("Xoar authority of {whose}"), &[])?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let key = KeyPair::generate()?;
    save(folder, "ca", &params.self_signed(&key)?.pem(), &key)?;
    let authority = Issuer::new(params, key);

    for (file, names, purpose) in [
        ("server", &[SERVER_NAME][..], ExtendedKeyUsagePurpose::ServerAuth),
        ("admin", &[], ExtendedKeyUsagePurpose::ClientAuth),
    ] {
        let mut params = named(file, names)?;
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        save(folder, file, &params.signed_by(&key, &authority)?.pem(), &key)?;
    }
    Ok(())
}

/// The certificates do not expire: a host whose clock is wrong must still let its owner in.
fn named(common_name: &str, names: &[&str]) -> Result<CertificateParams, Error> {
    let names: Vec<String> = names.iter().map(|name| name.to_string()).collect();
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

fn save(folder: &Path, name: &str, certificate: &str, key: &KeyPair) -> Result<(), Error> {
    for (extension, text) in [("pem", certificate), ("key", &key.serialize_pem())] {
        let path = folder.join(name).with_extension(extension);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes())).map_err(Error::file(&path))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn keys_are_kept_private_and_never_shared() {
        let [one, two] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let first = server(one.path(), "host", "a").unwrap();
        assert_eq!(server(one.path(), "host", "a").unwrap().key, first.key);
        for other in [server(one.path(), "host", "b"), server(two.path(), "host", "a")] {
            let other = other.unwrap();
            assert!(other.key != first.key && other.ca != first.ca);
        }
        let key = Credentials::of(one.path(), "a").key.metadata().unwrap();
        assert_eq!(key.permissions().mode() & 0o077, 0);
    }
}
