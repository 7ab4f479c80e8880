//! `xoar check`: what a file says, with no host at hand.

use std::path::Path;

use serde_json::{Value, json};

use crate::local::with_local_files;
use crate::overrides::overridden;
use crate::settings::Settings;
use crate::{
    Application, Checked, Class, Diagnostic, Guest, HOST_FILE, Host, Service, Severity, Source,
    wiring,
};

pub struct Report {
    /// An error comes first. A file that cannot be read has nothing else.
    pub diagnostics: Vec<Diagnostic>,
    reading: Value,
}

/// Reads a guest's file, a private application's, a service VM's, or a `host.cfg` with the rest of its folder.
pub fn check(source: &Source) -> Report {
    match read(source) {
        Ok(Checked { value, warnings }) => Report { diagnostics: warnings, reading: value },
        Err(error) => error.into(),
    }
}

fn read(source: &Source) -> Result<Checked<Value>, Diagnostic> {
    let path = Path::new(&*source.name);
    if path.ends_with(HOST_FILE) {
        let Checked { value: host, warnings } = Host::read(path)?;
        let services: Vec<Value> =
            host.services.iter().chain(&host.qemu).map(service_json).collect();
        return Ok(Checked { value: json!({ "name": host.name, "services": services }), warnings });
    }
    let settings = Settings::read(source)?;
    if settings.block.is_some() {
        let Checked { value, warnings } = Service::read(settings, source)?;
        wiring::devices(std::slice::from_ref(&value))?;
        // Only host.cfg says which Toolstack is the host's.
        wiring::promises(&Service { host: value.class == Class::Toolstack, ..value.clone() })?;
        return Ok(Checked { value: service_json(&value), warnings });
    }
    if Application::is_config(source)? {
        return Ok(Checked { value: json!(Application::parse(source)?), warnings: Vec::new() });
    }
    let settings = overridden(source, &with_local_files(source, &[])?)?;
    let Checked { value: guest, mut warnings } = Guest::from_settings(settings, source)?;
    let mut value = json!(guest);
    value["runnable"] = guest.runnable().is_ok().into();
    if let Err(refusal) = guest.runnable() {
        // The reader has noted most refusals at their lines.
        let noted = warnings.iter().position(|found| found.message == refusal.message);
        let found = noted.map_or_else(|| refusal.into(), |index| warnings.remove(index));
        warnings.insert(0, Diagnostic { severity: Severity::Error, ..found });
    }
    Ok(Checked { value, warnings })
}

fn service_json(vm: &Service) -> Value {
    json!({
        "name": *vm.name,
        "class": vm.class.name(),
        "image": *vm.image,
        "memory_mib": *vm.memory_mib,
        "devices": vm.devices.iter().map(|device| device.to_string()).collect::<Value>(),
        "permits": vm.permits.iter().map(|name| name.as_str()).collect::<Value>(),
        "delegations": vm.delegations.iter().map(|name| name.as_str()).collect::<Value>(),
        "restart_policy": vm.restart.as_ref().map(|restart| {
            json!({ "kind": restart.policy.name(), "ms": restart.milliseconds, "mode": restart.mode })
        }),
    })
}

impl From<Diagnostic> for Report {
    fn from(error: Diagnostic) -> Self {
        Self { diagnostics: vec![error], reading: Value::Null }
    }
}

impl Report {
    pub fn ok(&self) -> bool {
        self.diagnostics.iter().all(|found| found.severity == Severity::Warning)
    }

    /// Adds what a check outside this crate has found.
    pub fn add(&mut self, found: Diagnostic) {
        let place = if found.severity == Severity::Error { 0 } else { self.diagnostics.len() };
        self.diagnostics.insert(place, found);
    }

    pub fn json(&self) -> Value {
        let mut findings = self.diagnostics.iter().map(|found| {
            let file = found.span.as_ref().map(|span| span.file());
            json!({ "file": file, "line": found.line(), "why": found.message, "fix": found.help })
        });
        let mut json = self.reading.clone();
        if !self.ok()
            && let Some(Value::Object(error)) = findings.next()
        {
            error.into_iter().for_each(|(key, value)| json[key] = value);
        }
        if !self.reading.is_null() {
            json["warnings"] = findings.collect();
        }
        json["ok"] = self.ok().into();
        json
    }
}
