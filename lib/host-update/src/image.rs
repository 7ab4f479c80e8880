//! What tells one image of a host from another: its name, and the formats that it stores.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// The time of its making in UTC, such as `20300131-120000-000`. A later one sorts later.
    pub name: String,
    pub formats: Formats,
}

impl Image {
    pub fn made_at(time: SystemTime, formats: Formats) -> Self {
        let time = humantime::format_rfc3339_millis(time).to_string();
        Self { name: time.replace(['-', ':', 'Z'], "").replace(['T', '.'], "-"), formats }
    }
}

/// The version of each format that an image writes to the host's disk. It reads all older ones.
///
/// It is one word, such as `audit-spool:2,volume-table:1`, since GRUB passes it on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Formats(pub String);

impl Formats {
    /// Two of them share one sector with the rest of the slots' state.
    pub(crate) const MAX_BYTES: usize = 110;

    pub fn of(versions: &[(&str, u32)]) -> Self {
        let words = versions.iter().map(|(kind, version)| format!("{kind}:{version}"));
        let word = Vec::from_iter(words).join(",");
        assert!(word.len() <= Self::MAX_BYTES, "the formats need shorter names");
        Self(word)
    }

    fn versions(&self) -> BTreeMap<&str, u32> {
        let pairs = self.0.split(',').filter_map(|word| word.split_once(':'));
        pairs.filter_map(|(kind, version)| Some((kind, version.parse().ok()?))).collect()
    }

    /// Names a format that `reader` knows only in an older version. A kind that it does not know
    /// at all is one that it leaves alone.
    pub(crate) fn too_new_for(&self, reader: &Self) -> Option<String> {
        let known = reader.versions();
        let mut versions = self.versions().into_iter();
        let (kind, version) =
            versions.find(|(kind, version)| known.get(kind).is_some_and(|most| version > most))?;
        Some(format!("{kind} in format {version}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_the_time_of_making() {
        let time = humantime::parse_rfc3339("2030-01-31T12:00:09.05Z").unwrap();
        assert_eq!(Image::made_at(time, Formats::default()).name, "20300131-120009-050");
    }
}
