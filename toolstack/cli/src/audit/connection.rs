//! Which audit database a command uses: the one that the options or psql's variables name, or else
//! the lab's, which is started for as long as the command needs it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use audit_db::{Database, Login, Route};
use lab_postgres::{ANALYST, Cluster, DATABASE, SERVER_NAME, Temporary};
use vm_settings::Tls;
use xoar_lab::Lab;

use crate::output::Failure;
use crate::session::Session;

#[derive(clap::Args)]
#[command(next_help_heading = "Database (a password is read from PGPASSWORD)")]
pub struct Server {
    /// The server's name or address, or the folder of its socket [default: the lab's]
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

impl Server {
    /// `lab_role` is the role to take in the lab's database.
    pub fn with_database<T>(
        &self,
        session: &Session,
        lab_role: &str,
        work: impl FnOnce(&Database) -> Result<T>,
    ) -> Result<T> {
        match self.host() {
            Some(host) => work(&Database::connect(&self.login(host)?)?),
            None => with_lab(session, |cluster| work(&cluster.connect(lab_role)?)),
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
            "this is for the lab's database; run psql itself for your own"
        );
        let status = with_lab(session, |cluster| {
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

fn with_lab<T>(session: &Session, work: impl FnOnce(&Cluster) -> Result<T>) -> Result<T> {
    let cluster = Lab::new(&session.home()?).database();
    ensure!(
        cluster.exists(),
        "there is no audit database; run `xoar lab up`, or name yours in --db-host or PGHOST"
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
