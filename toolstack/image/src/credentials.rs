//! A Toolstack's authority: a folder, made at random the first time that its host's image is built.
//!
//! Every Toolstack has an authority of its own, so no tenant's certificate opens another's API.
//! The authority's key stays on this machine. Beside it are the server's and the administrator's
//! keys, `issued/NAME.pem` for each other client, and `revoked/KEYID.pem`.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ring::digest::{SHA256, digest};
use serde::Serialize;
use vm_settings::{Clients, Tls};
use x509_parser::extensions::GeneralName;
use xoar_api::{READ_ONLY_NAME, Role, SERVER_NAME};

use crate::Error;
use crate::file::read_text;

const ISSUED: &str = "issued";
const REVOKED: &str = "revoked";

pub struct Authority {
    folder: PathBuf,
}

/// A client's certificate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Certificate {
    pub name: String,
    pub role: Role,
    pub key_id: String,
    pub revoked: bool,
    #[serde(skip)]
    file: PathBuf,
}

impl Authority {
    /// The name of the certificate whose key is in the authority's own folder.
    pub const ADMIN: &str = "admin";

    /// The authority of `toolstack` below a host's folder of credentials, made if it is missing.
    pub fn create(credentials: &Path, host: &str, toolstack: &str) -> Result<Self, Error> {
        let folder = credentials.join(toolstack);
        if !folder.exists() {
            let draft =
                private_folder(credentials).and_then(|()| tempfile::tempdir_in(credentials));
            let draft = draft.map_err(Error::file(credentials))?;
            Self { folder: draft.path().into() }.establish(&format!("{toolstack} on {host}"))?;
            // All or nothing. When two builds race, both use the winner's.
            if let Err(cause) = fs::rename(draft.path(), &folder)
                && !folder.exists()
            {
                return Err(Error::File { path: folder, cause });
            }
        }
        Ok(Self { folder })
    }

    pub fn open(folder: &Path) -> Result<Self, Error> {
        if !folder.join("ca.key").exists() {
            return Err(Error::Credentials(format!(
                "{} has no ca.key; use the credentials that `xoar image` wrote",
                folder.display()
            )));
        }
        Ok(Self { folder: folder.into() })
    }

    fn establish(&self, whose: &str) -> Result<(), Error> {
        let mut params = named(&format!("Xoar authority of {whose}"), None)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        save_pair(&self.folder, "ca", &(params.self_signed(&key)?.pem(), key))?;
        let server = self.sign("server", Some(SERVER_NAME), ExtendedKeyUsagePurpose::ServerAuth)?;
        save_pair(&self.folder, "server", &server)?;
        save_pair(&self.folder, Self::ADMIN, &self.sign_client(Self::ADMIN, Role::Admin)?)
    }

    fn read(&self, file: &str) -> Result<String, Error> {
        read_pem(&self.folder.join(file))
    }

    fn sign(
        &self,
        name: &str,
        dns_name: Option<&str>,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<(String, KeyPair), Error> {
        let own_key = KeyPair::from_pem(&self.read("ca.key")?)?;
        let issuer = Issuer::from_ca_cert_pem(&self.read("ca.pem")?, own_key)?;
        let mut params = named(name, dns_name)?;
        params.extended_key_usages = vec![purpose];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok((params.signed_by(&key, &issuer)?.pem(), key))
    }

    fn sign_client(&self, name: &str, role: Role) -> Result<(String, KeyPair), Error> {
        let mark = (role == Role::ReadOnly).then_some(READ_ONLY_NAME);
        self.sign(name, mark, ExtendedKeyUsagePurpose::ClientAuth)
    }

    /// What goes into the Toolstack's image.
    pub(crate) fn server(&self) -> Result<Tls, Error> {
        let [ca, certificate, key] = ["ca.pem", "server.pem", "server.key"].map(|f| self.read(f));
        Ok(Tls { ca: ca?, certificate: certificate?, key: key? })
    }

    pub(crate) fn clients(&self) -> Result<Clients, Error> {
        let (revoked, valid): (Vec<_>, Vec<_>) =
            self.certificates()?.into_iter().partition(|certificate| certificate.revoked);
        let admin = valid.into_iter().find(|certificate| certificate.name == Self::ADMIN);
        Ok(Clients {
            admin: admin.map(|admin| admin.key_id),
            revoked: revoked.into_iter().map(|certificate| certificate.key_id).collect(),
        })
    }

    /// Every client certificate that it has issued, by name, and the revoked ones last.
    pub fn certificates(&self) -> Result<Vec<Certificate>, Error> {
        let mut files = Vec::from_iter(Some(self.folder.join("admin.pem")).filter(|f| f.exists()));
        for folder in [ISSUED, REVOKED].map(|name| self.folder.join(name)) {
            for entry in fs::read_dir(&folder).into_iter().flatten() {
                files.push(entry.map_err(Error::file(&folder))?.path());
            }
        }
        files.retain(|file| file.extension().is_some_and(|extension| extension == "pem"));
        let mut all = files.into_iter().map(Certificate::read).collect::<Result<Vec<_>, _>>()?;
        all.sort_by_key(|certificate| (certificate.revoked, certificate.name.clone()));
        Ok(all)
    }

    /// Writes `ca.pem`, `client.pem` and `client.key` into a new folder, and keeps no key.
    pub fn issue(&self, name: &str, role: Role, to: &Path) -> Result<Certificate, Error> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
        if !name.starts_with(char::is_alphanumeric) || name.len() > 63 || !name.chars().all(plain) {
            return Err(Error::Credentials(format!(
                "{name:?} cannot name a certificate; use up to 63 letters, digits and - _ . @"
            )));
        }
        if self.certificates()?.iter().any(|other| other.name == name && !other.revoked) {
            let why = format!("a certificate called {name} exists; rotate or revoke it");
            return Err(Error::Credentials(why));
        }
        let pem = self.hand_out(name, role, to)?;
        self.register(name, &pem)
    }

    fn hand_out(&self, name: &str, role: Role, to: &Path) -> Result<String, Error> {
        if fs::read_dir(to).is_ok_and(|mut files| files.next().is_some()) {
            let why = format!("{} is not empty; name a new folder", to.display());
            return Err(Error::Credentials(why));
        }
        let pair = self.sign_client(name, role)?;
        save(&to.join("ca.pem"), &self.read("ca.pem")?)?;
        save_pair(to, "client", &pair).map(|()| pair.0)
    }

    fn register(&self, name: &str, pem: &str) -> Result<Certificate, Error> {
        let file = self.folder.join(ISSUED).join(format!("{name}.pem"));
        save(&file, pem).and_then(|()| Certificate::read(file))
    }

    /// Revokes a certificate and issues its successor: into the folder `to`, or for the
    /// administrator's own in its place.
    pub fn rotate(&self, old: &Certificate, to: Option<&Path>) -> Result<Certificate, Error> {
        match (old.name == Self::ADMIN, to) {
            (true, None) => {
                let pair = self.sign_client(Self::ADMIN, old.role)?;
                self.note_revoked(old)?;
                save_pair(&self.folder, Self::ADMIN, &pair)?;
                Certificate::read(self.folder.join("admin.pem"))
            }
            (false, Some(to)) => {
                let pem = self.hand_out(&old.name, old.role, to)?;
                self.note_revoked(old)?;
                self.register(&old.name, &pem)
            }
            (true, Some(_)) => Err(Error::Credentials("admin is replaced in place".into())),
            (false, None) => {
                Err(Error::Credentials(format!("name a folder for {}'s new key", old.name)))
            }
        }
    }

    /// Notes it for later images. A running Toolstack has to be told as well.
    pub fn revoke(&self, certificate: &Certificate) -> Result<(), Error> {
        if certificate.revoked {
            return Ok(());
        }
        self.note_revoked(certificate)?;
        fs::remove_file(&certificate.file).map_err(Error::file(&certificate.file))
    }

    fn note_revoked(&self, Certificate { key_id, file, .. }: &Certificate) -> Result<(), Error> {
        save(&self.folder.join(REVOKED).join(format!("{key_id}.pem")), &read_pem(file)?)
    }
}

impl Certificate {
    fn read(file: PathBuf) -> Result<Self, Error> {
        let bad = || Error::Credentials(format!("{} is not a PEM certificate", file.display()));
        let text = read_pem(&file)?;
        let (_, pem) = x509_parser::pem::parse_x509_pem(text.as_bytes()).map_err(|_| bad())?;
        let parsed = pem.parse_x509().map_err(|_| bad())?;
        let name = parsed.subject().iter_common_name().find_map(|name| name.as_str().ok());
        let others = parsed.subject_alternative_name().map_err(|_| bad())?;
        let mark = GeneralName::DNSName(READ_ONLY_NAME);
        let read_only = others.is_some_and(|names| names.value.general_names.contains(&mark));
        let hash = digest(&SHA256, parsed.public_key().raw);
        Ok(Self {
            name: name.ok_or_else(bad)?.into(),
            role: if read_only { Role::ReadOnly } else { Role::Admin },
            key_id: hex::encode(hash),
            revoked: file.parent().is_some_and(|folder| folder.ends_with(REVOKED)),
            file,
        })
    }
}

/// The certificates do not expire: a host whose clock is wrong must still let its owner in.
fn named(common_name: &str, dns_name: Option<&str>) -> Result<CertificateParams, Error> {
    let mut params = CertificateParams::new(Vec::from_iter(dns_name.map(String::from)))?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

fn read_pem(file: &Path) -> Result<String, Error> {
    Ok(read_text(file)?.trim_start_matches('\u{feff}').into())
}

fn private_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn save_pair(folder: &Path, name: &str, (pem, key): &(String, KeyPair)) -> Result<(), Error> {
    save(&folder.join(format!("{name}.key")), &key.serialize_pem())?;
    save(&folder.join(format!("{name}.pem")), pem)
}

/// Replaces a file in one step, with one that only its owner can read.
fn save(path: &Path, text: &str) -> Result<(), Error> {
    let replace = || {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        private_folder(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    replace().map_err(Error::file(path))
}
