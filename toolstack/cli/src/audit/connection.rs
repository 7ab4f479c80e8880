//! Which audit database a command uses. It is the one that the options or psql's variables name. If
//! they name none and the current host has none, it is a copy of that host's records. Otherwise it
//! is the lab's. The last two run for as long as the command needs them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use audit_db::{Database, Login, Route};
use lab_postgres::{ANALYST, Cluster, DATABASE, SERVER_NAME, SUPERUSER, Temporary};
use vm_settings::Tls;
use xoar_api::{AuditStatus, HostInfo};
use xoar_client::state;
use xoar_lab::Lab;

use super::copy;
use crate::output::Failure;
use crate::session::Session;

#[derive(clap::Args)]
#[command(next_help_heading = "Database (a password is read from PGPASSWORD)")]
pub struct Server {
    /// The server's name or address, or the folder of its socket [default: the records of
    /// a host that has no database, or else the lab's]
    #[arg(long, global = true, env = "PGHOST", value_name = "HOST")]
    db_host: Option<String>,
    #[arg(long, global = true, env = "PGPORT", value_name = "PORT", default_value_t = 5432)]
    db_port: u16,
    #[arg(long, global = true, env = "PGDATABASE", value_name = "NAME", default_value = DATABASE)]
    db_name: String,
    /// [default: your user's name]
    #[arg(long, global = true, env = "PGUSER", value_name = "ROLE")]
    db_user: Option<String>,
    /// The authority of the server's certificate, as PEM
    #[arg(long, global = true, env = "PGSSLROOTCERT", value_name = "FILE")]
    db_ca: Option<PathBuf>,
    /// Your certificate, as PEM
    #[arg(long, global = true, env = "PGSSLCERT", value_name = "FILE", requires = "db_key")]
    db_cert: Option<PathBuf>,
    /// Its key, as PEM
    #[arg(long, global = true, env = "PGSSLKEY", value_name = "FILE", requires = "db_cert")]
    db_key: Option<PathBuf>,
}

/// What a command wants of the log.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Ask,
    Verify,
    /// Verifying with heads, which only a lasting chain has.
    CompareHeads,
    Administer,
}

impl Server {
    pub fn with_database<T>(
        &self,
        session: &Session,
        purpose: Purpose,
        work: impl FnOnce(&Database) -> Result<T>,
    ) -> Result<T> {
        let role = if purpose == Purpose::Administer { SUPERUSER } else { ANALYST };
        match self.host() {
            Some(host) => work(&Database::connect(&self.login(host)?)?),
            None => with_private(session, purpose, |cluster| work(&cluster.connect(role)?)),
        }
    }

    fn host(&self) -> Option<&str> {
        self.db_host.as_deref().filter(|host| !host.is_empty())
    }

    fn login(&self, host: &str) -> Result<Login> {
        let read = |file: &Option<PathBuf>| match file {
            Some(file) => {
                fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
            }
            None => Ok(String::new()),
        };
        let route = if host.starts_with('/') {
            Route::Socket(Path::new(host).join(format!(".s.PGSQL.{}", self.db_port)))
        } else {
            ensure!(
                self.db_ca.is_some(),
                "{host} must be verified; name its authority in --db-ca or PGSSLROOTCERT"
            );
            let tls = Tls {
                ca: read(&self.db_ca)?,
                certificate: read(&self.db_cert)?,
                key: read(&self.db_key)?,
            };
            let address = if host.contains(':') { format!("[{host}]") } else { host.into() };
            Route::Tls {
                address: format!("{address}:{}", self.db_port),
                server_name: host.into(),
                tls,
            }
        };
        let user = self
            .db_user
            .clone()
            .or(env::var("USER").ok())
            .context("name a role in --db-user or PGUSER")?;
        Ok(Login {
            route,
            database: self.db_name.clone(),
            user,
            password: env::var("PGPASSWORD").ok(),
        })
    }

    pub fn psql(&self, session: &Session, arguments: &[String]) -> Result<()> {
        ensure!(
            self.host().is_none(),
            "this is for the lab's database or a host that has none; run psql itself for your own"
        );
        let status = with_private(session, Purpose::Ask, |cluster| {
            let files = ["PGSSLROOTCERT", "PGSSLCERT", "PGSSLKEY"]
                .into_iter()
                .zip(cluster.credentials(ANALYST)?);
            let port = cluster.port().unwrap_or_default().to_string();
            let mut psql = Command::new("psql");
            psql.args(["-h", SERVER_NAME, "-p", &port, "-U", ANALYST, "-d", DATABASE])
                .args(arguments);
            psql.envs(files).env("PGSSLMODE", "verify-full").status().context("cannot run psql")
        })?;
        ensure!(
            status.success(),
            Failure { status: status.code().unwrap_or(1) as u8, message: None }
        );
        Ok(())
    }
}

/// Works on a copy of the current host's records, or on the lab's database.
fn with_private<T>(
    session: &Session,
    purpose: Purpose,
    work: impl FnOnce(&Cluster) -> Result<T>,
) -> Result<T> {
    let lab = Lab::new(&session.home()?);
    if purpose == Purpose::Administer || is_the_labs(session, &lab)? {
        return with_lab(&lab, work);
    }
    let client = session.client()?;
    let host: HostInfo = client.call(&xoar_api::Route::Host).context(
        "cannot ask the host for its audit records; to ask a database, name it in --db-host or PGHOST",
    )?;
    match &host.audit {
        Some(AuditStatus { database: None, .. }) => {
            ensure!(
                purpose != Purpose::CompareHeads,
                "{} has no audit database, and its records get their chain only in one; \
                 leave out --save and --against",
                host.host
            );
            work(&copy::fetch(&client, &host, purpose == Purpose::Ask)?.cluster)
        }
        Some(AuditStatus { database: Some(address), .. }) => bail!(
            "{} sends its audit records to {address}; name that server in --db-host or PGHOST",
            host.host
        ),
        None => bail!(
            "{} on {} does not have the audit log; use the context of the host's Toolstack, \
             or name a database in --db-host or PGHOST",
            host.toolstack,
            host.host
        ),
    }
}

/// Whether no host is chosen, or the chosen one is the lab's and sends to the lab's database. That
/// host is not asked, since it may be held or off.
fn is_the_labs(session: &Session, lab: &Lab) -> Result<bool> {
    if let Err(error) = session.context() {
        return match error.downcast_ref() {
            Some(state::Error::NoCurrentContext) => Ok(true),
            // The lab's contexts go when it ends, and its database stays.
            Some(state::Error::NoSuchContext(name)) if name.starts_with("lab-") => Ok(true),
            _ => Err(error),
        };
    }
    let mut names = Vec::new();
    for host in lab.hosts() {
        names.extend(host.running()?.into_iter().flat_map(|running| running.contexts));
    }
    Ok(lab.host_has_database() && session.is_among(&names))
}

fn with_lab<T>(lab: &Lab, work: impl FnOnce(&Cluster) -> Result<T>) -> Result<T> {
    let cluster = lab.database();
    ensure!(
        cluster.exists(),
        "there is no audit database; name yours in --db-host or PGHOST, \
         choose a running host with `xoar context use`, or run `xoar lab up`"
    );
    let lock = cluster.lock()?;
    if cluster.port().is_some() {
        drop(lock);
        return work(&cluster);
    }
    let cluster = Temporary(cluster);
    cluster.0.start()?;
    work(&cluster.0)
}
