//! `xoar check`: refuses what `create` or `image` would, as far as that takes no host.

use std::path::Path;

use anyhow::Result;
use xoar_api::{CreateGuest, MAX_JSON_BYTES};
use xoar_config::{Diagnostic, HOST_FILE, Host, Refusal, Report, Severity, Source};
use xoar_image::{Error, Parts};

use crate::output::Failure;
use crate::session::Session;

pub fn run(session: &Session, path: &Path) -> Result<()> {
    let file = if path.is_dir() { path.join(HOST_FILE) } else { path.into() };
    let report = match Source::read(&file) {
        Ok(source) => check(&source, &file),
        Err(error) => error.into(),
    };
    session.show(&report.json(), |_| {
        report.diagnostics.iter().for_each(|diagnostic| note!("{diagnostic}"));
        if report.ok() {
            say!("{}: ok", path.display());
        }
    })?;
    if report.ok() { Ok(()) } else { Err(Failure { status: 1, message: None }.into()) }
}

fn check(source: &Source, file: &Path) -> Report {
    let mut report = xoar_config::check(source);
    let found = match file.ends_with(HOST_FILE) {
        _ if !report.ok() => Ok(()),
        true => try_image(file, &mut report),
        false => fits_a_request(source),
    };
    found.unwrap_or_else(|found| report.add(found));
    report
}

fn try_image(file: &Path, report: &mut Report) -> Result<(), Diagnostic> {
    let host = Host::read(file)?.value;
    report.diagnostics.extend(xoar_image::try_audit(&host)?);
    let parts = Parts::find().and_then(|parts| parts.path("xen/flask").map(|_| parts));
    // A folder can be checked on a machine that makes no images.
    let parts = parts.map_err(|error| {
        let remark = Refusal::new("the service VMs' images are not checked", error.to_string());
        Diagnostic { severity: Severity::Warning, ..remark.into() }
    })?;
    xoar_image::rehearse(&host, &parts).map_err(|error| match error {
        Error::Config(found) => found,
        other => Refusal::new(other.to_string(), "`xoar image` would stop at this").into(),
    })
}

fn fits_a_request(source: &Source) -> Result<(), Diagnostic> {
    let request = CreateGuest { config: source.text().into(), overrides: vec![], paused: false };
    if serde_json::json!(request).to_string().len() as u64 <= MAX_JSON_BYTES {
        return Ok(());
    }
    let message = format!("as JSON, the file is larger than {} KiB", MAX_JSON_BYTES >> 10);
    Err(Refusal::new(message, "the API takes no more; remove some comments").into())
}
