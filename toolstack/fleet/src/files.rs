//! The files of Images, in a folder where each is named by its SHA-256. A web server is not trusted:
//! a file gets that name only once it has that hash. Every call blocks.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ring::digest::{Context, SHA256};
use ureq::tls::{RootCerts, TlsConfig};
use xoar_api::extents::{self, Piece};
use xoar_api::stream::{PieceReader, encode};

use crate::resources::{File, Format};

const MAX_BYTES: u64 = 64 << 30;
const DRAFT: &str = "draft-";
/// How the files start that would be of no use as a raw disk.
const NOT_RAW: [(&[u8], &str); 4] = [
    (qcow2::MAGIC, "it is a qcow2 image; set `format: qcow2`"),
    (b"\x1f\x8b\x08", "it is packed with gzip; serve it unpacked"),
    (b"\xfd7zXZ\0", "it is packed with xz; serve it unpacked"),
    (b"\x28\xb5\x2f\xfd", "it is packed with zstd; serve it unpacked"),
];

pub struct Files {
    folder: PathBuf,
    agent: ureq::Agent,
    /// Whoever fetches a file holds the lock of its hash.
    locks: Mutex<HashMap<String, Arc<Mutex<()>>>>,
}

type Pieces<'a> = Box<dyn Iterator<Item = io::Result<Piece>> + 'a>;

fn is_hash(text: &str) -> bool {
    xoar_api::is_key_id(text)
}

#[allow(deprecated, reason = "ring has no post-quantum algorithms, but is light to build")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Files {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider())
            .root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(Some(Duration::from_secs(60)))
            .timeout_recv_body(Some(Duration::from_secs(3600)));
        let files = Self { folder, agent: config.build().into(), locks: Mutex::default() };
        files.remove(|name| name.starts_with(DRAFT)).map(|()| files)
    }

    /// Fetches a file unless the folder has it.
    pub fn get(&self, File { url, sha256 }: &File) -> io::Result<fs::File> {
        if !is_hash(sha256) {
            return Err(io::Error::other("a SHA-256 has 64 lower-case hexadecimal digits"));
        }
        let lock = self.locks.lock().unwrap().entry(sha256.clone()).or_default().clone();
        let (_lock, path) = (lock.lock(), self.folder.join(sha256));
        if !path.exists() {
            let mut draft = tempfile::Builder::new().prefix(DRAFT).tempfile_in(&self.folder)?;
            let found = self.fetch(url, &mut draft)?;
            if found != *sha256 {
                return Err(io::Error::other(format!("its SHA-256 is {found}, not {sha256}")));
            }
            draft.as_file().sync_all()?;
            draft.persist(&path)?;
        }
        fs::File::open(path)
    }

    /// Returns the SHA-256 of what it has written.
    fn fetch(&self, url: &str, to: &mut impl Write) -> io::Result<String> {
        let body = self.agent.get(url).call().map_err(io::Error::other)?.into_body();
        let mut body = body.into_with_config().limit(MAX_BYTES).reader();
        let (mut hash, mut buffer) = (Context::new(&SHA256), vec![0; 256 << 10]);
        while let count @ 1.. = body.read(&mut buffer)? {
            hash.update(&buffer[..count]);
            to.write_all(&buffer[..count])?;
        }
        Ok(hex::encode(hash.finish()))
    }

    /// Deletes the files whose hashes are not `wanted`.
    pub fn keep_only(&self, wanted: &HashSet<String>) -> io::Result<()> {
        self.remove(|name| is_hash(name) && !wanted.contains(name))
    }

    fn remove(&self, is_meant: impl Fn(&str) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(&is_meant) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

fn content(file: &fs::File, format: Format) -> io::Result<(u64, Pieces<'_>)> {
    match (file.metadata()?.len(), format) {
        (0, _) => Err(io::Error::other("it is empty")),
        (length, Format::Raw) => Ok((length, Box::new(extents::pieces(file)))),
        (length, Format::Qcow2) => {
            let clusters = qcow2::Clusters::open(file, length)?;
            Ok((clusters.size, Box::new(clusters)))
        }
    }
}

/// Returns the size of the disk in a file, and refuses a file that has another format.
pub fn disk_size(file: &fs::File, format: Format) -> io::Result<u64> {
    let mut start = [0; 8];
    file.read_at(&mut start, 0)?;
    match NOT_RAW.iter().find(|(mark, _)| format == Format::Raw && start.starts_with(mark)) {
        Some((_, why)) => Err(io::Error::other(*why)),
        None => Ok(content(file, format)?.0),
    }
}

/// Reads a file as a volume stream.
pub fn stream(file: &fs::File, format: Format) -> io::Result<impl Read> {
    content(file, format).map(|(size, pieces)| PieceReader::new(encode(size, pieces)))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;
    use std::path::Path;
    use std::process::Command;

    use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
    use rustls::{ServerConfig, ServerConnection, StreamOwned};

    use super::*;

    const FOLDER: &str = "XOAR_TEST_CERTIFICATES";
    const CONTENT: &str = "a disk";

    fn make_certificate(folder: &Path, name: &str, address: &str) {
        let arguments = format!(
            "req -x509 -newkey ed25519 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{address}"
        );
        let made = Command::new("openssl").args(arguments.split(' ')).current_dir(folder).output();
        assert!(made.as_ref().unwrap().status.success(), "{made:?}");
    }

    /// Answers one request under the certificate with that name, and returns the URL.
    fn serve(folder: &Path, name: &str) -> String {
        let chain = CertificateDer::from_pem_file(folder.join(format!("{name}.pem"))).unwrap();
        let key = PrivateKeyDer::from_pem_file(folder.join(format!("{name}.key"))).unwrap();
        let config = ServerConfig::builder_with_provider(provider());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = Arc::new(config.with_single_cert(vec![chain], key).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}/file", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let connection = ServerConnection::new(config).unwrap();
            let mut stream = StreamOwned::new(connection, listener.accept()?.0);
            BufReader::new(&mut stream).lines().map_while(Result::ok).find(String::is_empty);
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{CONTENT}", CONTENT.len())
        });
        url
    }

    #[test]
    fn a_file_comes_by_https_only_from_a_server_that_the_machine_trusts() {
        // The environment names the trusted certificates, so the test runs in a process of its own.
        let Some(folder) = std::env::var_os(FOLDER).map(PathBuf::from) else {
            let folder = tempfile::tempdir().unwrap();
            let (folder, trusted) = (folder.path(), folder.path().join("trusted"));
            make_certificate(folder, "good", "127.0.0.1");
            make_certificate(folder, "unknown", "127.0.0.1");
            make_certificate(folder, "misnamed", "127.0.0.2");
            let both = ["good.pem", "misnamed.pem"].map(|it| fs::read(folder.join(it)).unwrap());
            fs::write(&trusted, both.concat()).unwrap();
            let mut test = Command::new(std::env::current_exe().unwrap());
            test.arg("by_https").env_clear().env(FOLDER, folder).env("SSL_CERT_FILE", trusted);
            let said = String::from_utf8(test.output().unwrap().stdout).unwrap();
            return assert!(said.contains("ok. 1 passed"), "{said}");
        };
        let files = Files::open(folder.join("cache")).unwrap();
        let sha256 = hex::encode(ring::digest::digest(&SHA256, CONTENT.as_bytes()));
        let get = |name| files.get(&File { url: serve(&folder, name), sha256: sha256.clone() });
        for (name, cause) in [("unknown", "UnknownIssuer"), ("misnamed", "not valid for name")] {
            let refusal = get(name).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{name}: {refusal}");
        }
        assert_eq!(io::read_to_string(get("good").unwrap()).unwrap(), CONTENT);
    }
}
