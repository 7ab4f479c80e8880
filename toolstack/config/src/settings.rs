//! A file's settings after every assignment, each taken out once as the type that it must have.

use std::collections::BTreeMap;

use crate::syntax::{self, Assignment, Block, Value};
use crate::{Diagnostic, Located, Refusal, Source, spelling};

/// Showing one takes a pass over the file.
const MAX_WARNINGS: usize = 100;

#[derive(Default)]
pub struct Settings {
    values: BTreeMap<String, Assignment>,
    /// The keys that were asked for, to suggest.
    known: Vec<&'static str>,
    pub block: Option<Block>,
    pub warnings: Vec<Diagnostic>,
}

impl Settings {
    pub fn read(source: &Source) -> Result<Self, Diagnostic> {
        let mut settings = Self::default();
        settings.apply(source)?;
        Ok(settings)
    }

    /// Reads `source` as if it were appended. Its block replaces an earlier one.
    pub fn apply(&mut self, source: &Source) -> Result<(), Diagnostic> {
        let (assignments, block) = syntax::parse(source)?;
        self.block = block.or(self.block.take());
        for new in assignments {
            let Some(old) = self.values.get_mut(&new.key.value).filter(|_| new.append) else {
                self.values.insert(new.key.value.clone(), new);
                continue;
            };
            match (&mut old.value.value, new.value.value) {
                (Value::Text(text), Value::Text(more)) => {
                    *text += &more;
                    old.append = true;
                    old.value.span = new.value.span;
                }
                (Value::List(list), Value::List(more)) => list.extend(more),
                _ => {
                    let help = "add a list to a list, or a string to a string";
                    let error = new.value.span.error("`+=` mixes a list and a string", help);
                    return Err(error.against(&old.value.span));
                }
            }
        }
        Ok(())
    }

    fn take(&mut self, key: &'static str) -> Option<Assignment> {
        self.known.push(key);
        self.values.remove(key)
    }

    pub fn value(&mut self, key: &'static str) -> Option<Located<Value>> {
        self.take(key).map(|setting| setting.value)
    }

    /// Returns a string, and leaves its key untaken.
    pub fn peek(&self, key: &str) -> Option<Located<String>> {
        text(key, self.values.get(key)?.value.clone()).ok()
    }

    pub fn text(&mut self, key: &'static str) -> Result<Option<Located<String>>, Diagnostic> {
        self.value(key).map(|value| text(key, value)).transpose()
    }

    /// A string that must be one of `choices`.
    pub fn choice<T: Copy>(
        &mut self,
        key: &'static str,
        choices: &[(&str, T)],
    ) -> Result<Option<Located<T>>, Diagnostic> {
        let Some(word) = self.text(key)? else { return Ok(None) };
        let chosen = choose(key, &word, choices).map_err(|refusal| refusal.at(&word.span))?;
        Ok(Some(word.span.holds(chosen)))
    }

    /// A number above 0.
    pub fn count(&mut self, key: &'static str) -> Result<Option<Located<u32>>, Diagnostic> {
        let Some(Assignment { append, value, .. }) = self.take(key) else { return Ok(None) };
        let Located { value: written, span } = text(key, value)?;
        if append {
            let help = format!("write {key} = the total");
            return Err(span.error("`+=` joins text and does not add numbers", help));
        }
        let written = written.trim();
        let count = number(key, written).map_err(|refusal| refusal.at(&span))?;
        if count == 0 {
            return Err(span.error(format!("`{key}` is 0"), "give 1 or more, or leave it out"));
        }
        if written.starts_with('0') && written.parse().is_ok_and(|decimal: u32| decimal != count) {
            let message = format!("{written} is octal, so `{key}` is {count}");
            self.warnings.push(span.error(message, "remove the leading 0").warning());
        }
        Ok(Some(span.holds(count)))
    }

    pub fn list(&mut self, key: &'static str) -> Result<Vec<Located<String>>, Diagnostic> {
        match self.value(key) {
            None => Ok(Vec::new()),
            Some(Located { value: Value::List(items), .. }) => {
                items.into_iter().map(|item| text(&format!("an item of {key}"), item)).collect()
            }
            Some(Located { value: Value::Text(text), span }) => {
                let help = match text.starts_with('[') {
                    true => "remove the outer quotes".into(),
                    false => format!("write {key} = [ '{text}' ]"),
                };
                Err(span.error(format!("`{key}` is not a list"), help))
            }
        }
    }

    /// A list, or one string in its place. Empty strings are left out.
    pub fn strings(&mut self, key: &'static str) -> Result<Vec<Located<String>>, Diagnostic> {
        let mut items = match self.value(key) {
            None => Vec::new(),
            Some(Located { value: Value::List(items), .. }) => items,
            Some(one) => vec![one],
        };
        items.retain(|item| !matches!(&item.value, Value::Text(text) if text.is_empty()));
        items.into_iter().map(|item| text(&format!("an item of {key}"), item)).collect()
    }

    /// Warns of the keys that nobody took, and returns all warnings in the order of their lines.
    pub fn finish(mut self) -> Result<Vec<Diagnostic>, Diagnostic> {
        for Assignment { key, .. } in self.values.values() {
            spelling::refuse_protection(key).map_err(|refusal| refusal.at(&key.span))?;
            self.warnings.push(unknown_key(key, &self.known).at(&key.span).warning());
        }
        self.warnings.sort_by_key(|warning| warning.span.as_ref().map(|span| span.range.start));
        if let more @ 1.. = self.warnings.len().saturating_sub(MAX_WARNINGS) {
            let rest =
                Refusal::new(format!("{more} more warnings are not shown"), "mend these first");
            self.warnings.splice(MAX_WARNINGS.., [Diagnostic::from(rest).warning()]);
        }
        Ok(self.warnings)
    }
}

pub fn unknown_key(key: &str, known: &[&str]) -> Refusal {
    let nearest = spelling::nearest(key, known.iter().copied()).unwrap_or_default();
    let message = format!("unknown key `{key}` has no effect");
    Refusal::new(message, format!("the nearest known key is `{nearest}`"))
}

pub fn missing(key: &str, example: &str, source: &Source) -> Diagnostic {
    let assignments = syntax::parse(source).map(|(all, _)| all).unwrap_or_default();
    let message = format!("`{key}` is not set");
    match assignments.iter().find(|other| spelling::distance(&other.key, key) <= 1) {
        Some(near) => near.key.span.error(message, format!("write `{key}` for `{}`", *near.key)),
        None => source.span(0..0).error(message, format!("add {key} = {example}")),
    }
}

pub fn text(what: &str, value: Located<Value>) -> Result<Located<String>, Diagnostic> {
    match value.value {
        Value::Text(text) => Ok(value.span.holds(text)),
        Value::List(_) => Err(value.span.error(format!("{what} is a list"), "remove the brackets")),
    }
}

pub fn choose<T: Copy>(what: &str, word: &str, choices: &[(&str, T)]) -> Result<T, Refusal> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let help = spelling::one_of(word, choices.iter().map(|&(name, _)| name));
        Refusal::new(format!("unknown {what} `{word}`"), help)
    })
}

/// The inverse of [`choose`].
pub fn name_of<T: PartialEq>(value: T, choices: &[(&'static str, T)]) -> &'static str {
    choices.iter().find(|(_, choice)| *choice == value).map_or("", |&(name, _)| name)
}

/// A number as C reads it: decimal, `0x` hexadecimal or `0` octal.
pub fn number(what: &str, written: &str) -> Result<u32, Refusal> {
    let parsed = match written.strip_prefix("0x").or(written.strip_prefix("0X")) {
        Some(hex) => u32::from_str_radix(hex, 16),
        None => u32::from_str_radix(written, if written.starts_with('0') { 8 } else { 10 }),
    };
    parsed.map_err(|_| {
        let (digits, unit) = written.split_at(written.find(char::is_alphabetic).unwrap_or(0));
        let unit = unit.to_ascii_lowercase();
        let in_mib = match (digits.trim().parse::<f64>(), unit.trim_end_matches(['i', 'b'])) {
            (Ok(gib), "g") => Some(gib * 1024.0),
            (Ok(mib), "m") => Some(mib),
            _ => None,
        };
        let help = match (in_mib, written.parse::<u32>()) {
            (Some(mib), _) => format!("sizes are in MiB: write {what} = {mib:.0}"),
            (_, Ok(decimal)) => format!("a leading 0 means octal: write {decimal}"),
            _ => format!("write a whole number up to {}", u32::MAX),
        };
        Refusal::new(format!("`{written}` is not a number, as {what} must be"), help)
    })
}
