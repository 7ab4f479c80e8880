//! `xoar audit credentials`: the certificates of an audit database, its hosts and its analysts.

use std::path::PathBuf;

use anyhow::{Context, Result};
use audit_db::schema;
use serde_json::json;

use crate::session::Session;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("holders").args(["server", "hosts", "analysts"]).required(true).multiple(true))]
pub struct Options {
    /// Its ca.pem and ca.key sign, and are made if they are missing; no file in it is replaced
    folder: PathBuf,
    /// Make the server's certificate, for the address or name by which it is reached
    #[arg(long, value_name = "ADDRESS")]
    server: Option<String>,
    /// Make a host's, whose role is host-NAME unless you name one
    #[arg(long = "host", value_name = "NAME[=ROLE]")]
    hosts: Vec<String>,
    /// Make an analyst's
    #[arg(long = "analyst", value_name = "ROLE")]
    analysts: Vec<String>,
}

/// The host and the role of a `--host`.
pub fn host_and_role(typed: &str) -> (&str, String) {
    match typed.split_once('=') {
        Some((host, role)) => (host, role.to_owned()),
        None => (typed, schema::host_role(typed)),
    }
}

pub fn run(session: &Session, options: &Options) -> Result<()> {
    let folder = std::path::absolute(&options.folder)?;
    let server = options.server.iter().map(|name| ("server", name.clone()));
    let hosts = options.hosts.iter().map(|host| ("host", host_and_role(host).1));
    let analysts = options.analysts.iter().map(|role| ("analyst", role.clone()));
    let (mut issued, mut advice) = (Vec::new(), Vec::new());
    for (kind, name) in server.chain(hosts).chain(analysts) {
        let existed = folder.join(format!("{name}.pem")).exists();
        let [ca, certificate, key] = lab_postgres::issue(&folder, &name)
            .with_context(|| format!("cannot make credentials in {}", folder.display()))?
            .map(|file| file.display().to_string());
        if existed {
            advice.push(format!("{certificate} exists and is kept; remove it to get a new one."));
        }
        advice.push(match kind {
            "server" => format!(
                "For postgresql.conf, with the files copied to where only the server reads them:\n  \
                 ssl = on\n  ssl_ca_file = '{ca}'\n  ssl_cert_file = '{certificate}'\n  \
                 ssl_key_file = '{key}'"
            ),
            "host" => format!(
                "For the audit setting of host.cfg, after address= and database=:\n  \
                 user={name},ca={ca},certificate={certificate},key={key}"
            ),
            _ => format!(
                "For an analyst's environment:\n  \
                 PGUSER={name} PGSSLROOTCERT={ca} PGSSLCERT={certificate} PGSSLKEY={key}"
            ),
        });
        issued.push(json!({
            "kind": kind, "name": name, "ca": ca, "certificate": certificate, "key": key,
            "new": !existed,
        }));
    }
    session.show(&issued, |_| advice.iter().for_each(|lines| say!("{lines}")))
}
