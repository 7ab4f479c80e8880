//! `xoar create`: reads a config, has its guest started, and stays with it if asked to.

use std::path::PathBuf;

use anyhow::Result;
use xoar_api::{CreateGuest, Created, DefineGuest, Route, UpdateGuest};
use xoar_config::{Checked, Diagnostic, Source, with_local_files};

use super::ending::await_end;
use crate::console;
use crate::session::Session;
use crate::time::Deadline;

/// A config file, as `xl create` takes it.
#[derive(clap::Args)]
pub struct Config {
    /// The config file, and key=value settings that override it
    #[arg(value_name = "FILE|KEY=VALUE", required_unless_present = "defconfig")]
    words: Vec<String>,
    /// The config file, whatever its name looks like
    #[arg(short = 'f', long, value_name = "FILE")]
    defconfig: Option<PathBuf>,
}

/// How a guest is started.
#[derive(clap::Args)]
pub struct Launch {
    /// Attach to the guest's console
    #[arg(short, long)]
    console: bool,
    /// Leave the guest paused
    #[arg(short, long)]
    pub paused: bool,
    /// Stay until the guest ends, and end as `wait` does
    #[arg(short = 'F', long)]
    foreground: bool,
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    config: Config,
    #[command(flatten)]
    launch: Launch,
    /// Print the config as it is read, and create nothing
    #[arg(short = 'n', long)]
    dryrun: bool,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
}

impl Config {
    fn parts(&self) -> (Option<PathBuf>, &[String]) {
        match (&self.defconfig, self.words.as_slice()) {
            (Some(file), overrides) => (Some(file.clone()), overrides),
            (None, [file, overrides @ ..]) if !file.contains('=') => (Some(file.into()), overrides),
            (None, overrides) => (None, overrides),
        }
    }

    /// Checks it and shows its warnings, before any host is asked.
    pub fn read(&self) -> Result<(Checked<xoar_config::Guest>, DefineGuest)> {
        let (file, overrides) = self.parts();
        let source = file.map_or_else(|| Ok(Source::new("the command line", "")), Source::read)?;
        let overrides = with_local_files(&source, overrides)?;
        let checked = xoar_config::Guest::parse(&source, &overrides)?;
        checked.value.runnable()?;
        checked.warnings.iter().for_each(|warning| note!("{warning}"));
        Ok((checked, DefineGuest { config: source.text().into(), overrides }))
    }

    /// Reads a change to a stored config. Settings with no file can be checked only by the host.
    pub fn read_update(&self) -> Result<(Vec<Diagnostic>, UpdateGuest)> {
        if let (None, overrides) = self.parts() {
            let overrides = with_local_files(&Source::new("the command line", ""), overrides)?;
            return Ok((Vec::new(), UpdateGuest { config: None, overrides }));
        }
        let (checked, DefineGuest { config, overrides }) = self.read()?;
        Ok((checked.warnings, UpdateGuest { config: Some(config), overrides }))
    }
}

pub fn run(session: &Session, options: &Options) -> Result<()> {
    let is_quiet = options.quiet || session.json || options.dryrun;
    if let Some(file) = options.config.parts().0.filter(|_| !is_quiet) {
        note!("Parsing config from {}", file.display());
    }
    let (checked, DefineGuest { config, overrides }) = options.config.read()?;
    if options.dryrun {
        return Ok(crate::output::json(&checked.value)?);
    }
    let request = CreateGuest { config, overrides, paused: options.launch.paused };
    let created = session.client()?.send(&Route::CreateGuest, &request)?;
    follow(session, &options.launch, created, &checked.warnings)
}

/// The Toolstack's warnings include those `shown` already.
pub fn show_warnings(warnings: &[String], shown: &[Diagnostic]) {
    let is_new = |warning: &&String| !shown.iter().any(|old| warning.contains(&old.message));
    warnings.iter().filter(is_new).for_each(|warning| note!("warning: {warning}"));
}

/// Goes on from a guest's start.
pub fn follow(
    session: &Session,
    launch: &Launch,
    created: Created,
    shown: &[Diagnostic],
) -> Result<()> {
    let Created { guest, warnings } = created;
    show_warnings(&warnings, shown);
    if !launch.foreground {
        session.show(&guest, |_| ())?;
    }
    if launch.console {
        console::attach(session, &guest.name, Some(guest.serial), None)?;
    }
    if launch.foreground {
        await_end(session, &guest.name, Some(guest.serial), Deadline::after(None))?;
    }
    Ok(())
}
