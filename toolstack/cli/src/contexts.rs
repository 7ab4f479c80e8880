//! `xoar context`: the Toolstacks that this user knows, and the one that commands go to.

use std::path::{PathBuf, absolute};

use anyhow::Result;
use serde_json::json;
use xoar_client::{Client, Context, Contexts};

use crate::output::table;
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the contexts, with a star at the current one
    List,
    /// Name a Toolstack; the first becomes the current one
    Add {
        name: String,
        /// HOST:PORT
        address: String,
        /// The Toolstack's folder among the credentials that `xoar image` wrote
        credentials: PathBuf,
    },
    /// Make a context the current one
    Use { name: String },
    /// Forget a context; its credentials stay
    Remove { name: String },
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let home = session.home()?;
    match command {
        Command::List => return list(session, &Contexts::load(&home)?),
        Command::Add { name, address, credentials } => {
            let context = Context { address, credentials: absolute(credentials)? };
            Client::new(&context, session.patience)?;
            Contexts::edit(&home, |contexts| {
                contexts.insert(&name, context)?;
                if contexts.current().is_none() { contexts.choose(&name) } else { Ok(()) }
            })?;
        }
        Command::Use { name } => Contexts::edit(&home, |contexts| contexts.choose(&name))?,
        Command::Remove { name } => Contexts::edit(&home, |contexts| contexts.remove(&name))?,
    }
    session.done()
}

fn list(session: &Session, contexts: &Contexts) -> Result<()> {
    let is_current = |name| contexts.current() == Some(name);
    let objects = contexts.iter().map(|(name, context)| {
        let mut object = json!(context);
        object["name"] = json!(name);
        object["current"] = json!(is_current(name));
        object
    });
    let rows = contexts.iter().map(|(name, context)| {
        let star = if is_current(name) { "*" } else { "" };
        [
            name.into(),
            star.into(),
            context.address.clone(),
            context.credentials.display().to_string(),
        ]
    });
    session.show(&objects.collect::<Vec<_>>(), |_| {
        table(["Name", "Current", "Address", "Credentials"], rows);
    })
}
