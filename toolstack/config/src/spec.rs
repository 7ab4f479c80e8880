//! What the `key=value,...` strings of disks, vifs and bridges have in common.

use std::collections::BTreeSet;
use std::str::FromStr;

use xen_abi::sys::{XOAR_NAME_SIZE, XOAR_TAG_SIZE};

use crate::{Class, Refusal, spelling};

/// The flags of `xl-network-configuration(5)`.
const FLAGS: [&str; 2] = ["trusted", "untrusted"];

/// The trimmed pairs of a spec. A flag has an empty value.
pub fn pairs(spec: &str) -> Result<Vec<(&str, &str)>, Refusal> {
    let (mut pairs, mut keys) = (Vec::new(), BTreeSet::new());
    for part in spec.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let Some((key, value)) =
            part.split_once('=').or(FLAGS.contains(&part).then_some((part, "")))
        else {
            spelling::refuse_protection(part)?;
            return Err(Refusal::new(format!("`{part}` has no value"), "write key=value"));
        };
        let key = key.trim();
        if !keys.insert(key) {
            return Err(twice(key));
        }
        pairs.push((key, value.trim()));
    }
    Ok(pairs)
}

/// The values of `keys` in a spec that has no other key.
pub fn values<'a, const N: usize>(
    text: &'a str,
    keys: [&str; N],
) -> Result<[Option<&'a str>; N], Refusal> {
    let pairs = pairs(text)?;
    if let Some((key, _)) = pairs.iter().find(|(key, _)| !keys.contains(key)) {
        return Err(Refusal::new(format!("unknown key `{key}`"), spelling::one_of(key, keys)));
    }
    Ok(keys.map(|wanted| pairs.iter().find(|(key, _)| *key == wanted).map(|&(_, value)| value)))
}

pub fn required<'a>(key: &str, value: Option<&'a str>) -> Result<&'a str, Refusal> {
    value.ok_or_else(|| Refusal::new(format!("`{key}` is missing"), format!("add {key}=")))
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

/// Checks a service VM's name, which also names its FLASK type and its credentials' folder.
pub fn check_service_name(name: &str) -> Result<(), Refusal> {
    let plain = name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
    let longest = XOAR_NAME_SIZE as usize / 2;
    let built_in = [Class::Bootstrapper, Class::PciBack, Class::MoverOut, Class::MoverIn];
    let help = if !plain || !name.starts_with(char::is_alphabetic) || name.len() > longest {
        format!("use up to {longest} lower-case letters, digits and hyphens, a letter first")
    } else if built_in.map(Class::name).contains(&name) {
        "every host has that VM already; choose another name".into()
    } else {
        return Ok(());
    };
    Err(Refusal::new(format!("`{name}` cannot be a service VM's name"), help))
}

/// Checks what a disk and a vif say about the service VM that serves them.
pub fn check_placement(backend: Option<&str>, group: Option<&str>) -> Result<(), Refusal> {
    backend.map_or(Ok(()), check_service_name)?;
    group.map_or(Ok(()), |tag| check_tag("a constraint group", tag))
}

/// The backend that a spec names. `xl`'s default is dom0, and here the Toolstack picks one.
pub fn backend(value: &str) -> Option<String> {
    (!["", "0", "Domain-0"].contains(&value)).then(|| value.into())
}

/// A path's last component.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
