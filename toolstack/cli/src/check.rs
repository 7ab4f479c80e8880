//! `xoar check`: reads a config with no host.

use std::path::Path;

use anyhow::Result;
use xoar_config::{HOST_FILE, Report, Source};

use crate::output::Failure;
use crate::session::Session;

pub fn run(session: &Session, path: &Path) -> Result<()> {
    let file = if path.is_dir() { path.join(HOST_FILE) } else { path.into() };
    let mut report =
        Source::read(&file).map_or_else(Report::from, |source| xoar_config::check(&source));
    if report.ok() && file.ends_with(HOST_FILE) {
        match xoar_image::try_audit(&xoar_config::Host::read(&file)?.value) {
            Ok(warning) => report.diagnostics.extend(warning),
            Err(error) => report = error.into(),
        }
    }
    session.show(&report.json(), |_| {
        report.diagnostics.iter().for_each(|diagnostic| note!("{diagnostic}"));
        if report.ok() {
            say!("{}: ok", path.display());
        }
    })?;
    if report.ok() { Ok(()) } else { Err(Failure { status: 1, message: None }.into()) }
}
