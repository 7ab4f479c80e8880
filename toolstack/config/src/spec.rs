//! What the `key=value,...` strings of disks, vifs and bridges have in common.

use std::str::FromStr;

use xen_abi::sys::XOAR_TAG_SIZE;

use crate::{Refusal, spelling};

/// The trimmed pairs of a spec.
pub fn pairs(spec: &str) -> Result<Vec<(&str, &str)>, Refusal> {
    let mut pairs: Vec<(&str, &str)> = Vec::new();
    for part in spec.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let Some((key, value)) = part.split_once('=') else {
            spelling::refuse_protection(part)?;
            return Err(Refusal::new(format!("`{part}` has no value"), "write key=value"));
        };
        let key = key.trim();
        if pairs.iter().any(|&(earlier, _)| earlier == key) {
            return Err(twice(key));
        }
        pairs.push((key, value.trim()));
    }
    Ok(pairs)
}

pub fn twice(key: &str) -> Refusal {
    Refusal::new(format!("`{key}` is given twice"), "keep one")
}

pub fn parse<T: FromStr>(key: &str, value: &str, example: &str) -> Result<T, Refusal> {
    value.parse().map_err(|_| {
        Refusal::new(format!("`{value}` is not a valid {key}"), format!("write {key}={example}"))
    })
}

/// Checks a name that ends up in XenStore, in Xen or in a file's name.
pub fn check_word(what: &str, word: &str, longest: usize) -> Result<(), Refusal> {
    let plain = word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
    if plain && word.len() <= longest && word.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Ok(());
    }
    let help = format!("use 1 to {longest} letters, digits, - _ and ., a letter or digit first");
    Err(Refusal::new(format!("`{word}` cannot be {what}"), help))
}

/// Checks a constraint group or a version.
pub fn check_tag(what: &str, tag: &str) -> Result<(), Refusal> {
    check_word(what, tag, XOAR_TAG_SIZE as usize - 1)
}

pub fn check_bridge(name: &str) -> Result<(), Refusal> {
    // Linux's limit for an interface's name.
    check_word("a bridge's name", name, 15)
}

/// Checks what a disk and a vif say about the service VM that serves them.
pub fn check_placement(backend: Option<&str>, group: Option<&str>) -> Result<(), Refusal> {
    backend.map_or(Ok(()), crate::service::check_name)?;
    group.map_or(Ok(()), |tag| check_tag("a constraint group", tag))
}
