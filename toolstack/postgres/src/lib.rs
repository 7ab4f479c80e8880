//! A private PostgreSQL for the audit log, from the machine's own package and all in one folder.
//!
//! It listens on loopback alone, and admits only the holders of certificates from its own
//! authority, so the machine's other users cannot log in. It trusts the folder.

mod certificates;
mod programs;
mod scratch;

use std::fs::{self, DirBuilder, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use audit_db::{Database, Login, Route, schema};
pub use certificates::issue;
pub use scratch::Scratch;
use vm_settings::Tls;

pub const DATABASE: &str = "audit";
pub const SUPERUSER: &str = "postgres";
pub const ANALYST: &str = "analyst";
/// The name in the server's certificate.
pub const SERVER_NAME: &str = "127.0.0.1";

const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
ssl = on
ssl_cert_file = '../server.pem'
ssl_key_file = '../server.key'
ssl_ca_file = '../ca.pem'
dynamic_shared_memory_type = mmap
";
const ACCESS: &str = "hostssl all all 127.0.0.1/32 cert\n";

pub struct Cluster {
    folder: PathBuf,
}

impl Cluster {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into() }
    }

    pub fn exists(&self) -> bool {
        self.server_folder().join("data").exists()
    }

    /// What the server itself may read and write.
    fn server_folder(&self) -> PathBuf {
        self.folder.join("server")
    }

    /// Keeps other processes from starting or stopping the server while the result lives.
    pub fn lock(&self) -> Result<File> {
        let lock = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            File::open(&self.folder).and_then(|folder| folder.lock().map(|()| folder))
        };
        lock().with_context(|| format!("cannot use {}", self.folder.display()))
    }

    /// The server's port, if it runs.
    pub fn port(&self) -> Option<u16> {
        let data = self.server_folder().join("data");
        let text = fs::read_to_string(data.join("postmaster.pid")).ok()?;
        let [pid, _, _, port, ..] = text.lines().collect::<Vec<_>>()[..] else { return None };
        // After a crash the file stays, and its pid may be another process's.
        let running = match fs::read_link(format!("/proc/{pid}/cwd")) {
            Ok(folder) => folder == data.canonicalize().ok()?,
            // In a container, root may not look into another user's process.
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                fs::read_to_string(format!("/proc/{pid}/comm")).ok()? == "postgres\n"
            }
            Err(_) => false,
        };
        port.parse().ok().filter(|_| running)
    }

    /// Makes the cluster if need be, starts it unless it runs, and brings its schema up to date.
    pub fn start(&self) -> Result<u16> {
        self.start_with("")
    }

    /// `options` are for the server's command line.
    fn start_with(&self, options: &str) -> Result<u16> {
        if !self.exists() {
            self.create()?;
        }
        if self.port().is_none() {
            let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
            let options = format!("-p {port} {options}");
            self.run(
                "pg_ctl",
                &["start", "-w", "-t", "300", "-D", "@/data", "-l", "@/log", "-o", &options],
            )?;
        }
        let first =
            Database::connect(&Login { database: "postgres".into(), ..self.login(SUPERUSER)? })?;
        if first.query("select from pg_database where datname = $1", &[Some(DATABASE)])?.is_empty()
        {
            first.execute(&format!("create database {DATABASE}"))?;
        }
        let database = self.connect(SUPERUSER)?;
        schema::migrate(&database)?;
        schema::add_analyst(&database, ANALYST)?;
        self.port().context("PostgreSQL ended at once")
    }

    fn create(&self) -> Result<()> {
        let server = self.server_folder();
        // What an interrupted attempt left.
        let _ = fs::remove_dir_all(&server);
        DirBuilder::new().recursive(true).mode(0o700).create(&server)?;
        let Tls { ca, certificate, key } = self.tls(SERVER_NAME)?;
        for (name, text) in [("ca.pem", ca), ("server.pem", certificate), ("server.key", key)] {
            certificates::write_private(&server.join(name), &text)?;
        }
        programs::hand_over(&server)?;
        self.run(
            "initdb",
            &[
                "-D",
                "@/new",
                "-U",
                SUPERUSER,
                "-E",
                "UTF8",
                "--no-locale",
                "--no-sync",
                "--auth=reject",
            ],
        )?;
        fs::write(server.join("new/postgresql.auto.conf"), SETTINGS)?;
        fs::write(server.join("new/pg_hba.conf"), ACCESS)?;
        Ok(fs::rename(server.join("new"), server.join("data"))?)
    }

    /// Returns once the server has ended, if it ran.
    pub fn stop(&self) -> Result<()> {
        match self.port() {
            Some(_) => {
                self.run("pg_ctl", &["stop", "-w", "-t", "300", "-m", "fast", "-D", "@/data"])
            }
            None => Ok(()),
        }
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<()> {
        programs::run(&self.server_folder(), program, arguments)
    }

    /// The files of the authority's certificate, and of a role's certificate and key.
    pub fn credentials(&self, role: &str) -> Result<[PathBuf; 3]> {
        certificates::issue(&self.folder.join("credentials"), role)
    }

    pub fn tls(&self, role: &str) -> Result<Tls> {
        let [ca, certificate, key] = self.credentials(role)?.map(fs::read_to_string);
        Ok(Tls { ca: ca?, certificate: certificate?, key: key? })
    }

    pub fn login(&self, role: &str) -> Result<Login> {
        let address =
            format!("{SERVER_NAME}:{}", self.port().context("the lab's PostgreSQL does not run")?);
        let route = Route::Tls { address, server_name: SERVER_NAME.into(), tls: self.tls(role)? };
        Ok(Login { route, database: DATABASE.into(), user: role.into(), password: None })
    }

    pub fn connect(&self, role: &str) -> Result<Database> {
        Ok(Database::connect(&self.login(role)?)?)
    }

    /// Admits a host, and returns its role.
    pub fn add_host(&self, host: &str) -> Result<String> {
        let role = schema::host_role(host);
        schema::add_host(&self.connect(SUPERUSER)?, host, &role)?;
        Ok(role)
    }
}

/// Stops a server when it is dropped.
pub struct Temporary(pub Cluster);

impl Drop for Temporary {
    fn drop(&mut self) {
        if let Err(error) = self.0.stop() {
            eprintln!("cannot stop PostgreSQL: {error:#}");
        }
    }
}
