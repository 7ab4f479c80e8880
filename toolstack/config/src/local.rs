//! Reads what a guest's config takes from the machine of the user who runs `xoar`: the files that
//! `user_data`, `ssh_keys`, `tx_check` and `private` name, and the time zone. A Toolstack never
//! calls this.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::guest::{is_key, is_text, keys_in, transaction};
use crate::overrides::{overridden, override_as_line, sole_assignment};
use crate::{Application, Clock, Diagnostic, Located, Refusal, Source, quoted, quoted_list};

const ZONES: &str = "/usr/share/zoneinfo";
const UTC: &str = "UTC0";

/// Returns the overrides, with more of them in which content takes the place of names.
pub fn with_local_files(source: &Source, overrides: &[String]) -> Result<Vec<String>, Diagnostic> {
    let (mut settings, mut all) = (overridden(source, overrides)?, overrides.to_vec());
    let mut set = |key: &str, value: String| {
        let own = |text: &String| sole_assignment(text).filter(|it| *it.key == key);
        // With no file here, `+=` adds to what a stored guest has.
        let earlier = Vec::from_iter(all.iter().filter_map(own));
        let adds = source.text().is_empty()
            && earlier.first().is_some_and(|first| first.append)
            && earlier.iter().all(|it| it.append);
        all.retain(|text| own(text).is_none());
        all.push(format!("{key}{}={value}", if adds { "+" } else { "" }));
    };

    let user_data = settings.text("user_data")?;
    if let Some(path) = user_data.filter(|text| !text.is_empty() && !is_text(text)) {
        let text = read(&path)?;
        set("user_data", quoted(&if text.ends_with('\n') { text } else { text + "\n" }));
    }

    let entries = settings.strings("ssh_keys")?;
    let is_path = |entry: &Located<String>| !is_key(entry) && !entry.contains('\n');
    if entries.iter().any(is_path) {
        let mut keys = Vec::new();
        for entry in &entries {
            let text = if is_path(entry) { read(entry)? } else { entry.value.clone() };
            keys.extend(keys_in(&text).map_err(|refusal| refusal.at(&entry.span))?);
        }
        set("ssh_keys", quoted_list(&keys));
    }

    let check = settings.text("tx_check")?;
    if let Some(path) = check.filter(|text| !text.is_empty() && !text.contains('\n')) {
        set("tx_check", quoted(&scanner_text(&path)?));
    }

    let entries = settings.strings("private")?;
    if entries.iter().any(|entry| !entry.contains('\n')) {
        let text = |entry: &Located<String>| match entry.contains('\n') {
            true => Ok(entry.value.clone()),
            false => Application::parse(&read_source(entry)?).map(|it| it.to_config()),
        };
        set("private", quoted_list(&entries.iter().map(text).collect::<Result<Vec<_>, _>>()?));
    }

    let is_local = settings.text("localtime")?.is_some_and(|flag| flag.trim() != "0");
    match settings.text("timezone")? {
        Some(zone) if !Clock::is_rule(&zone) => {
            let message = format!("this machine has no time zone `{}`", *zone);
            let unknown = || zone.span.error(message, "write one such as Europe/Berlin");
            set("timezone", quoted(&rule_of(&zone).ok_or_else(unknown)?));
        }
        None if is_local => set("timezone", quoted(&own_rule())),
        _ => {}
    }
    Ok(all)
}

/// Returns a scanner's config with its own files in it. An error points into the scanner's file.
fn scanner_text(path: &Located<String>) -> Result<String, Diagnostic> {
    let source = read_source(path)?;
    // This comes first, since a file that named itself as its scanner would be read for ever.
    if let Some(own) = overridden(&source, &[])?.text("tx_check")? {
        return Err(own.span.error("a scanner cannot have a scanner", "remove tx_check here"));
    }
    let overrides = with_local_files(&source, &[])?;
    transaction::scanner(&source, &overrides)?;
    let lines = overrides.iter().map(|text| override_as_line(text) + "\n");
    Ok(format!("{}\n{}", source.text(), String::from_iter(lines)))
}

fn read(path: &Located<String>) -> Result<String, Diagnostic> {
    Ok(read_source(path)?.text().into())
}

/// A relative path starts from the config's folder, or from the current one in an override.
fn read_source(path: &Located<String>) -> Result<Source, Diagnostic> {
    let in_home = path.strip_prefix("~/").zip(env::home_dir()).map(|(rest, home)| home.join(rest));
    let file = in_home.unwrap_or_else(|| path.span.folder().join(&path.value));
    let at_path = |error: Diagnostic| Refusal::new(error.message, "check the path").at(&path.span);
    let source = Source::read(&file).map_err(at_path)?;
    if source.text().contains(['\0', char::REPLACEMENT_CHARACTER]) {
        let message = format!("{} is not text", file.display());
        return Err(path.span.error(message, "unpack it, or save it as UTF-8"));
    }
    Ok(source)
}

/// Returns this machine's zone, which the C library finds in the same way.
fn own_rule() -> String {
    let zone = env::var("TZ").unwrap_or("/etc/localtime".into());
    let zone = zone.trim_start_matches(':');
    rule_of(zone).or(Clock::is_rule(zone).then(|| zone.into())).unwrap_or(UTC.into())
}

/// A zone's file ends with the rule that holds from its last change on.
fn rule_of(zone: &str) -> Option<String> {
    let file: PathBuf = Some(Path::new(ZONES).join(zone)).filter(|file| file.is_file())?;
    let bytes = fs::read(file).ok()?;
    let rule = bytes.strip_suffix(b"\n")?.rsplit(|byte| *byte == b'\n').next()?;
    String::from_utf8(rule.into()).ok().filter(|rule| Clock::is_rule(rule))
}
