//! The options that every command takes, and the Toolstack that they select.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use xoar_client::{Client, Context, Contexts};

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

    pub fn client(&self) -> Result<Client> {
        self.client_with(self.patience)
    }

    pub fn client_with(&self, patience: Duration) -> Result<Client> {
        Ok(Client::new(&self.context()?, patience)?)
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

/// Reads a time such as `90`, `0.5s`, `5m` or `1h`.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    const YEAR: f64 = 365.0 * 86400.0;
    let text = text.trim();
    let mut units = [('s', 1.0), ('m', 60.0), ('h', 3600.0)].into_iter();
    let (number, unit) = units
        .find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)))
        .unwrap_or((text, 1.0));
    match number.trim_end().parse::<f64>().map(|number| number * unit) {
        Ok(seconds @ 0.0..=YEAR) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("write a time of at most a year, such as 90, 0.5s, 5m or 1h"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_with_or_without_a_unit() {
        assert_eq!(seconds("90"), Ok(Duration::from_secs(90)));
        assert_eq!(seconds("0.5s"), Ok(Duration::from_millis(500)));
        assert_eq!(seconds(" 5 m"), Ok(Duration::from_secs(300)));
        for bad in ["", "-1", "nan", "inf", "1e30", "5ms", "soon"] {
            assert!(seconds(bad).is_err(), "{bad}");
        }
    }
}
