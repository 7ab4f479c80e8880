//! A Toolstack's authority: a folder, made at random the first time that its host's image is built.
//!
//! Every Toolstack has an authority of its own, so no tenant's certificate opens another's API.
//! The authority's key stays on this machine. Beside it are the server's and the administrator's
//! keys, `issued/NAME.pem` for each other client, and `revoked/KEYID.pem`. An empty `revoked/KEYID`
//! stands for a key that was revoked by its id, or that a host has reported. The folder of the
//! host's Toolstack also has the [keys for updates](crate::keys).

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SubjectPublicKeyInfo,
};
use ring::digest::{SHA256, digest};
use serde::Serialize;
use vm_settings::{Clients, Tls};
use x509_parser::extensions::GeneralName;
use xoar_api::{Role, SERVER_NAME, is_key_id};

use crate::Error;
use crate::file::read_text;

const ISSUED: &str = "issued";
const REVOKED: &str = "revoked";

pub struct Authority {
    folder: PathBuf,
    /// How long the client certificates that it signs are valid.
    lifetime: Duration,
}

/// A client's certificate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Certificate {
    pub name: String,
    pub role: Role,
    pub key_id: String,
    pub revoked: bool,
    /// In seconds since 1970; `None` if it never expires.
    pub expires_s: Option<u64>,
    #[serde(skip)]
    pub file: PathBuf,
    /// The DER SubjectPublicKeyInfo.
    #[serde(skip)]
    public_key: Vec<u8>,
}

impl Authority {
    /// The name of the certificate whose key is in the authority's own folder.
    pub const ADMIN: &str = "admin";
    pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(365 * 86_400);
    const MAX_LIFETIME_YEARS: u32 = 100;

    fn at(folder: &Path) -> Self {
        Self { folder: folder.into(), lifetime: Self::DEFAULT_LIFETIME }
    }

    /// Sets how long the client certificates that it signs from here on are valid.
    pub fn with_lifetime(self, lifetime: Duration) -> Result<Self, Error> {
        let years = Self::MAX_LIFETIME_YEARS;
        if lifetime.as_secs() == 0 || lifetime > Duration::from_secs(366 * 86_400) * years {
            let why = format!("a certificate can be valid for a second to {years} years");
            return Err(Error::Credentials(why));
        }
        Ok(Self { lifetime, ..self })
    }

    /// The authority of `toolstack` below a host's folder of credentials, made if it is missing.
    pub fn create(credentials: &Path, host: &str, toolstack: &str) -> Result<Self, Error> {
        let folder = credentials.join(toolstack);
        if !folder.exists() {
            let draft = private_folder(credentials).and_then(|()| private_draft(credentials));
            let draft = draft.map_err(Error::file(credentials))?;
            Self::at(draft.path()).establish(&format!("{toolstack} on {host}"))?;
            // All or nothing. When two builds race, both use the winner's.
            if let Err(cause) = fs::rename(draft.path(), &folder)
                && !folder.exists()
            {
                return Err(Error::File { path: folder, cause });
            }
        }
        Ok(Self::at(&folder))
    }

    pub fn open(folder: &Path) -> Result<Self, Error> {
        if !folder.join("ca.key").exists() {
            return Err(Error::Credentials(format!(
                "{} has no ca.key; use the credentials that `xoar image` wrote",
                folder.display()
            )));
        }
        Ok(Self::at(folder))
    }

    fn establish(&self, whose: &str) -> Result<(), Error> {
        let mut params = named(&format!("Xoar authority of {whose}"), &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = new_key()?;
        save_pair(&self.folder, "ca", &(params.self_signed(&key)?.pem(), key))?;
        let (mut server, key) = (named("server", &[SERVER_NAME])?, new_key()?);
        server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        save_pair(&self.folder, "server", &(self.sign(server, &key)?, key))?;
        save_pair(&self.folder, Self::ADMIN, &self.sign_client(Self::ADMIN, Role::Admin)?)
    }

    fn read(&self, file: &str) -> Result<String, Error> {
        read_pem(&self.folder.join(file))
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        key: &impl PublicKeyData,
    ) -> Result<String, Error> {
        let own_key = KeyPair::from_pem(&self.read("ca.key")?)?;
        let issuer = Issuer::from_ca_cert_pem(&self.read("ca.pem")?, own_key)?;
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &issuer)?.pem())
    }

    /// A host takes the start of the validity as the time of issue, and never as too early.
    fn certify(&self, name: &str, role: Role, key: &impl PublicKeyData) -> Result<String, Error> {
        let mut params = named(name, role.names())?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let now = SystemTime::now();
        (params.not_before, params.not_after) = (now.into(), (now + self.lifetime).into());
        // The default follows from the key, which a renewal keeps.
        let unique =
            [key.der_bytes(), &params.not_before.unix_timestamp_nanos().to_be_bytes()].concat();
        params.serial_number = Some(digest(&SHA256, &unique).as_ref()[..16].to_vec().into());
        self.sign(params, key)
    }

    fn sign_client(&self, name: &str, role: Role) -> Result<(String, KeyPair), Error> {
        let key = new_key()?;
        Ok((self.certify(name, role, &key)?, key))
    }

    /// What goes into the Toolstack's image.
    pub(crate) fn server(&self) -> Result<Tls, Error> {
        let [ca, certificate, key] = ["ca.pem", "server.pem", "server.key"].map(|f| self.read(f));
        Ok(Tls { ca: ca?, certificate: certificate?, key: key? })
    }

    pub(crate) fn clients(&self) -> Result<Clients, Error> {
        Ok(Clients { revoked: self.revoked_keys()?.into_iter().collect() })
    }

    fn files(&self, folder: &str) -> Result<Vec<PathBuf>, Error> {
        let folder = self.folder.join(folder);
        match fs::read_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries.and_then(|all| all.map(|entry| Ok(entry?.path())).collect()),
        }
        .map_err(Error::file(&folder))
    }

    fn revoked_keys(&self) -> Result<BTreeSet<String>, Error> {
        let files = self.files(REVOKED)?;
        let stems = files.iter().filter_map(|file| file.file_stem()?.to_str());
        Ok(stems.filter(|stem| is_key_id(stem)).map(String::from).collect())
    }

    /// Every client certificate that it has issued, by name, and the revoked ones last.
    pub fn certificates(&self) -> Result<Vec<Certificate>, Error> {
        let mut files = Vec::from_iter(Some(self.folder.join("admin.pem")).filter(|f| f.exists()));
        files.extend([self.files(ISSUED)?, self.files(REVOKED)?].concat());
        files.retain(|file| file.extension().is_some_and(|extension| extension == "pem"));
        let mut all = files.into_iter().map(Certificate::read).collect::<Result<Vec<_>, _>>()?;
        let revoked = self.revoked_keys()?;
        all.iter_mut().for_each(|it| it.revoked |= revoked.contains(&it.key_id));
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
        if name == Self::ADMIN {
            return Err(Error::Credentials("admin is replaced in place; rotate it".into()));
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
        // The name's last holder may have been revoked by its key id.
        if file.exists() {
            self.note_revoked(&Certificate::read(file.clone())?)?;
        }
        save(&file, pem).and_then(|()| Certificate::read(file))
    }

    /// Signs the same key anew, also into the folder `to` that `issue` wrote for it.
    pub fn renew(&self, old: &Certificate, to: Option<&Path>) -> Result<Certificate, Error> {
        let name = &old.name;
        if old.revoked {
            return Err(Error::Credentials(format!("{name} is revoked, and needs a new key")));
        }
        let copy = to.map(|folder| folder.join("client.pem"));
        if let Some(copy) = &copy
            && Certificate::read(copy.clone())?.key_id != old.key_id
        {
            return Err(Error::Credentials(format!("{} is not {name}'s", copy.display())));
        }
        let pem =
            self.certify(name, old.role, &SubjectPublicKeyInfo::from_der(&old.public_key)?)?;
        copy.iter().chain([&old.file]).try_for_each(|file| save(file, &pem))?;
        Certificate::read(old.file.clone())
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
    /// Whether it is the authority's present `admin`.
    pub fn is_admin(&self) -> bool {
        self.name == Authority::ADMIN && !self.file.parent().is_some_and(|it| it.ends_with(REVOKED))
    }

    fn read(file: PathBuf) -> Result<Self, Error> {
        let bad = || Error::Credentials(format!("{} is not a PEM certificate", file.display()));
        let text = read_pem(&file)?;
        let (_, pem) = x509_parser::pem::parse_x509_pem(text.as_bytes()).map_err(|_| bad())?;
        let parsed = pem.parse_x509().map_err(|_| bad())?;
        let name = parsed.subject().iter_common_name().find_map(|name| name.as_str().ok());
        let others = parsed.subject_alternative_name().map_err(|_| bad())?;
        let others = others.map_or(&[][..], |names| &names.value.general_names);
        let hash = digest(&SHA256, parsed.public_key().raw);
        Ok(Self {
            name: name.ok_or_else(bad)?.into(),
            role: Role::of_certificate(|name| others.contains(&GeneralName::DNSName(name))),
            key_id: hex::encode(hash),
            revoked: file.parent().is_some_and(|folder| folder.ends_with(REVOKED)),
            expires_s: xoar_api::expiry(parsed.validity().not_after.timestamp()),
            public_key: parsed.public_key().raw.into(),
            file,
        })
    }
}

/// P-256 is as strong as the key exchange. With rcgen's default, P-384, a handshake would cost the
/// Toolstack many times as much as the rest of a command.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

/// It does not expire, unless the caller sets an end.
fn named(common_name: &str, dns_names: &[&str]) -> Result<CertificateParams, Error> {
    let mut params =
        CertificateParams::new(Vec::from_iter(dns_names.iter().map(|name| name.to_string())))?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

pub(crate) fn read_pem(file: &Path) -> Result<String, Error> {
    Ok(read_text(file)?.trim_start_matches('\u{feff}').into())
}

fn private_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// A temporary folder in `parent` that only its owner can enter.
pub(crate) fn private_draft(parent: &Path) -> io::Result<tempfile::TempDir> {
    tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir_in(parent)
}

fn save_pair(folder: &Path, name: &str, (pem, key): &(String, KeyPair)) -> Result<(), Error> {
    save(&folder.join(format!("{name}.key")), &key.serialize_pem())?;
    save(&folder.join(format!("{name}.pem")), pem)
}

/// Replaces a file in one step, with one that only its owner can read.
pub(crate) fn save(path: &Path, text: &str) -> Result<(), Error> {
    let replace = || Ok(draft(path, text)?.persist(path).map(drop)?);
    replace().map_err(Error::file(path))
}

/// Is like [`save`], but keeps a file that exists. When two builds race, both use the winner's.
pub(crate) fn save_new(path: &Path, text: &str) -> Result<(), Error> {
    match draft(path, text).and_then(|file| Ok(file.persist_noclobber(path)?)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome.map(drop).map_err(Error::file(path)),
    }
}

fn draft(path: &Path, text: &str) -> io::Result<tempfile::NamedTempFile> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    private_folder(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all().map(|()| file)
}
