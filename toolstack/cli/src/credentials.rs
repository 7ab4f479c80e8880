//! `xoar credential`: client certificates, signed with the authority in the context's folder.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use xoar_api::{Caller, Role, Route, is_key_id};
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
    },
    /// Replace a key and certificate, and revoke the old ones
    Rotate {
        /// The default is the administrator's own, which is replaced in place
        #[arg(default_value = Authority::ADMIN)]
        name: String,
        /// A new folder for any other
        folder: Option<PathBuf>,
    },
    /// Shut a certificate out, also from the connections that it has open
    Revoke {
        /// Its name, or its key id
        name: String,
    },
    /// Show what the Toolstack makes of this context's certificate
    Whoami,
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let authority = || anyhow::Ok(Authority::open(&session.context()?.credentials)?);
    match command {
        Command::List => session.show(&authority()?.certificates()?, |all| {
            let rows = all.iter().map(|it| {
                let state = if it.revoked { "revoked" } else { "valid" };
                [it.name.clone(), role(it.role), state.into(), it.key_id.clone()]
            });
            table(["Name", "Role", "State", "Key id"], rows);
        }),
        Command::Issue { name, folder, read_only } => {
            let role = if read_only { Role::ReadOnly } else { Role::Admin };
            let issued = authority()?.issue(&name, role, &folder)?;
            session.show(&issued, |_| say!("Wrote {name}'s credentials to {}.", folder.display()))
        }
        Command::Rotate { name, folder } => {
            let authority = authority()?;
            let old = find(&authority, &name)?.filter(|old| !old.revoked);
            let new = authority.rotate(&old.ok_or_else(|| unknown(&name))?, folder.as_deref())?;
            send_revocations(session, &authority)?;
            session.show(&new, |_| ())
        }
        Command::Revoke { name } => revoke(session, authority(), name),
        Command::Whoami => session.show(&session.client()?.call(&Route::Caller)?, |me: &Caller| {
            field("role", role(me.role));
            field("key_id", &me.key_id);
        }),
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
        Some(own) if own.name == Authority::ADMIN && !own.revoked => {
            bail!("that is this context's own certificate; use `xoar credential rotate`")
        }
        Some(certificate) => {
            let authority = authority?;
            authority.revoke(&certificate)?;
            send_revocations(session, &authority)?;
        }
        None if is_key_id(&name) => session.client()?.call(&Route::Revoke(name))?,
        None => return Err(authority.err().unwrap_or_else(|| unknown(&name))),
    }
    session.done()
}

/// Also those that the Toolstack missed while it was away.
fn send_revocations(session: &Session, authority: &Authority) -> Result<()> {
    let send = || {
        let client = session.client()?;
        let known: Vec<String> = client.call(&Route::Revocations)?;
        for Certificate { key_id, revoked, .. } in authority.certificates()? {
            if revoked && !known.contains(&key_id) {
                client.call::<()>(&Route::Revoke(key_id))?;
            }
        }
        anyhow::Ok(())
    };
    send().context(
        "the old key is revoked in future images, and `xoar credential revoke` with its key id \
         tells the running host again",
    )
}
