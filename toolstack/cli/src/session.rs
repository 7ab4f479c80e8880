//! The options that every command takes, and the Toolstack that they select.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use xoar_client::{Client, Context, Contexts};

use crate::time::seconds;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Session {
    /// Print results and errors as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Talk to this Toolstack instead of the current one
    #[arg(long, global = true, env = "XOAR_CONTEXT", value_name = "NAME")]
    context: Option<String>,
    /// Give up on a Toolstack that is silent for this long
    #[arg(long, global = true, env = "XOAR_PATIENCE", value_name = "SECONDS")]
    #[arg(default_value = "120", value_parser = seconds)]
    pub patience: Duration,
}

impl Session {
    pub fn home(&self) -> Result<PathBuf> {
        Ok(xoar_client::state::home()?)
    }

    pub fn context(&self) -> Result<Context> {
        let name = self.context.as_deref().filter(|name| !name.is_empty());
        Ok(Contexts::load(&self.home()?)?.get(name)?.clone())
    }

    /// Whether the chosen context leads to the same Toolstack as one of `names`.
    pub fn is_among(&self, names: &[String]) -> bool {
        let contexts = self.home().and_then(|home| Ok(Contexts::load(&home)?));
        let (Ok(chosen), Ok(contexts)) = (self.context(), contexts) else { return false };
        names
            .iter()
            .any(|name| contexts.get(Some(name)).is_ok_and(|it| it.address == chosen.address))
    }

    pub fn client(&self) -> Result<Client> {
        self.client_with(self.patience)
    }

    pub fn client_with(&self, patience: Duration) -> Result<Client> {
        Ok(Client::new(&self.context()?, patience)?.with_warnings(warn_once))
    }

    /// Returns a client for another Toolstack than the one that commands go to.
    pub fn client_of(&self, context: &str) -> Result<Client> {
        let contexts = Contexts::load(&self.home()?)?;
        Ok(Client::new(contexts.get(Some(context))?, self.patience)?.with_warnings(warn_once))
    }

    /// Prints `value` as JSON if that was asked for, and otherwise through `text`.
    pub fn show<T: Serialize>(&self, value: &T, text: impl FnOnce(&T)) -> Result<()> {
        if self.json {
            crate::output::json(value)?
        } else {
            text(value)
        }
        Ok(())
    }

    /// Reports success, which as in `xl` is silent unless JSON was asked for.
    pub fn done(&self) -> Result<()> {
        self.show(&serde_json::json!({ "ok": true }), |_| ())
    }
}

/// Every answer repeats a warning.
fn warn_once(warning: &str) {
    static SHOWN: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut shown = SHOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if !shown.iter().any(|earlier| earlier == warning) {
        shown.push(warning.into());
        note!("warning: {warning}");
    }
}
