//! `xoar credential`: client certificates, signed with the authority in the context's folder.

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use xoar_api::{Caller, Role, Route, is_key_id, utc};
use xoar_image::{Authority, Certificate};

use crate::output::{field, table, word};
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the certificates that this authority has issued; needs no running host
    List,
    /// Write a new key and certificate into a folder; needs no running host
    Issue {
        name: String,
        /// A new folder, for `xoar context add` on the holder's machine
        folder: PathBuf,
        /// It changes nothing, and sees no guest's disk, console or screen
        #[arg(long)]
        read_only: bool,
        /// It makes, migrates and deletes guests and volumes, and changes nothing of the host
        #[arg(long, conflicts_with = "read_only")]
        operator: bool,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Sign a key anew, so that it is valid for longer; needs no running host
    Renew {
        /// The default is the administrator's own
        #[arg(default_value = Authority::ADMIN)]
        name: String,
        /// The folder that `issue` wrote for it, whose client.pem is replaced
        folder: Option<PathBuf>,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Replace a key and certificate, and revoke the old ones
    Rotate {
        /// The default is the administrator's own, which is replaced in place
        #[arg(default_value = Authority::ADMIN)]
        name: String,
        /// A new folder for any other
        folder: Option<PathBuf>,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Shut a certificate out, also from the connections that it has open
    Revoke {
        /// Its name, or its key id
        name: String,
    },
    /// Show what the Toolstack makes of this context's certificate
    Whoami,
}

#[derive(clap::Args)]
pub struct Lifetime {
    /// How long the certificate is valid, such as 90d or 12h
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    #[arg(default_value = "365d")]
    valid_for: Duration,
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let authority = || anyhow::Ok(Authority::open(&session.context()?.credentials)?);
    let signer = |lifetime: Lifetime| anyhow::Ok(authority()?.with_lifetime(lifetime.valid_for)?);
    match command {
        Command::List => session.show(&authority()?.certificates()?, |all| {
            let rows = all.iter().map(|it| {
                let Certificate { name, key_id, expires_s, .. } = it.clone();
                [name, role(it.role), state(it).into(), key_id, expiry(expires_s)]
            });
            table(["Name", "Role", "State", "Key id", "Expires"], rows);
        }),
        Command::Issue { name, folder, read_only, operator, lifetime } => {
            let role = match (read_only, operator) {
                (true, _) => Role::ReadOnly,
                (_, true) => Role::Operator,
                _ => Role::Admin,
            };
            let issued = signer(lifetime)?.issue(&name, role, &folder)?;
            session.show(&issued, |_| {
                let end = expiry(issued.expires_s);
                say!("Wrote {name}'s credentials to {}. They expire at {end}.", folder.display())
            })
        }
        Command::Renew { name, folder, lifetime } => {
            let authority = signer(lifetime)?;
            let old = find(&authority, &name)?.ok_or_else(|| unknown(&name))?;
            let new = authority.renew(&old, folder.as_deref())?;
            session.show(&new, |_| {
                say!("{}'s certificate expires at {}.", new.name, expiry(new.expires_s));
                if folder.is_none() && new.name != Authority::ADMIN {
                    say!("Its holder replaces client.pem with {}.", new.file.display());
                }
            })
        }
        Command::Rotate { name, folder, lifetime } => {
            let authority = signer(lifetime)?;
            // `admin` is rotated also after another administrator has revoked it.
            let old = find(&authority, &name)?.filter(|old| !old.revoked || old.is_admin());
            let old = old.ok_or_else(|| unknown(&name))?;
            let new = authority.rotate(&old, folder.as_deref())?;
            tell_host(session, old.key_id)?;
            session.show(&new, |_| ())
        }
        Command::Revoke { name } => revoke(session, authority(), name),
        Command::Whoami => session.show(&session.client()?.call(&Route::Caller)?, |me: &Caller| {
            field("role", role(me.role));
            field("key_id", &me.key_id);
            field("expires", expiry(me.expires_s));
        }),
    }
}

fn expiry(expires_s: Option<u64>) -> String {
    expires_s.map_or("never".into(), utc)
}

fn state(certificate: &Certificate) -> &'static str {
    match certificate.expires_s.map(|end| UNIX_EPOCH + Duration::from_secs(end)) {
        _ if certificate.revoked => "revoked",
        Some(end) if end < SystemTime::now() => "expired",
        _ => "valid",
    }
}

fn role(role: Role) -> String {
    word(role).replace('_', "-")
}

fn unknown(name: &str) -> anyhow::Error {
    anyhow::anyhow!("there is no valid certificate '{name}'; see `xoar credential list`")
}

/// The valid one of that name, or else a revoked one.
fn find(authority: &Authority, name: &str) -> Result<Option<Certificate>> {
    Ok(authority.certificates()?.into_iter().find(|it| it.name == name || it.key_id == name))
}

/// Without the authority's folder, an administrator can still revoke by key id.
fn revoke(session: &Session, authority: Result<Authority>, name: String) -> Result<()> {
    let known = authority.as_ref().map_or(Ok(None), |authority| find(authority, &name))?;
    match known {
        Some(own) if own.is_admin() && !own.revoked => {
            bail!("that is this context's own certificate; use `xoar credential rotate`")
        }
        Some(certificate) => {
            authority?.revoke(&certificate)?;
            tell_host(session, certificate.key_id)?;
        }
        None if is_key_id(&name) => {
            session.client()?.call::<()>(&Route::Revoke(name))?;
            // A new client notes the host's list in the authority's folder.
            if authority.is_ok() {
                session.client()?.call::<Caller>(&Route::Caller)?;
            }
        }
        None => return Err(authority.err().unwrap_or_else(|| unknown(&name))),
    }
    session.done()
}

/// Returns once the key's revocation is on the host's disk.
fn tell_host(session: &Session, key_id: String) -> Result<()> {
    let tell = || anyhow::Ok(session.client()?.call(&Route::Revoke(key_id))?);
    tell().context(
        "the old key is revoked in this folder and in future images, and the next command with \
         this folder tells the host again",
    )
}
