//! Works on a guest's config as text: reads, writes and replaces its `key=value` overrides, and
//! hides its secrets. The text may be anything.

use crate::guest::SECRET_KEYS;
use crate::settings::Settings;
use crate::syntax::{self, Assignment};
use crate::{Diagnostic, Source};

/// No guest starts with this for a secret, because it reads as the name of a file.
pub(crate) const HIDDEN: &str = "\"(hidden)\"";

/// Writes a string of the config language.
pub fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// Writes a list of strings of the config language.
pub fn quoted_list(items: &[String]) -> String {
    format!("[{}]", Vec::from_iter(items.iter().map(|item| quoted(item))).join(", "))
}

pub(crate) fn overridden(source: &Source, overrides: &[String]) -> Result<Settings, Diagnostic> {
    let mut settings = Settings::read(source)?;
    for text in overrides {
        settings.apply(&read(text))?;
    }
    Ok(settings)
}

/// A shell has usually eaten the quotes of `name="web"`, so an override's value may be bare.
fn read(text: &str) -> Source {
    let requoted = match text.split_once('=') {
        Some((key, value)) if !value.trim_start().starts_with(['"', '\'', '[']) => {
            let is_number = value.split(';').next().is_some_and(|n| n.parse::<u32>().is_ok());
            if is_number { text.into() } else { format!("{key}={}", quoted(value.trim())) }
        }
        _ => text.into(),
    };
    Source::new("command line", &requoted)
}

/// Writes an override as a line of a config file.
pub fn override_as_line(text: &str) -> String {
    read(text).text().into()
}

/// Returns the assignment of an override that has exactly one.
pub(crate) fn sole_assignment(text: &str) -> Option<Assignment> {
    let [assignment] = syntax::parse(&read(text)).ok()?.0.try_into().ok()?;
    Some(assignment)
}

/// Adds an override, and drops the earlier ones that it leaves with no effect.
pub fn add_override(overrides: &mut Vec<String>, text: &str) {
    if let Some(new) = sole_assignment(text).filter(|new| !new.append) {
        overrides.retain(|old| sole_assignment(old).is_none_or(|old| *old.key != *new.key));
    }
    overrides.push(text.into());
}

/// Replaces the value of each setting that only administrators may see.
pub fn hide_secrets(config: &mut String, overrides: &mut [String]) {
    let hide = |source: Source, text: &mut String| {
        let Ok((mut secrets, _)) = syntax::parse(&source) else { return *text = HIDDEN.into() };
        secrets.retain(|assignment| SECRET_KEYS.contains(&assignment.key.as_str()));
        if !secrets.is_empty() {
            *text = source.text().into();
        }
        for secret in secrets.into_iter().rev() {
            text.replace_range(secret.value.span.range, HIDDEN);
        }
    };
    hide(Source::new("config", config), config);
    overrides.iter_mut().for_each(|text| hide(read(text), text));
}
