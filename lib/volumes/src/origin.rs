//! Which path a volume belongs to. Many paths lead to one name, and only one of them may write.
//! A private application's file belongs to none.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::names_for;

/// A hash of the path under which a volume was imported or first written. The default is no path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin(pub(crate) u64);

impl From<u64> for Origin {
    fn from(hash: u64) -> Self {
        Self(hash)
    }
}

impl From<Origin> for u64 {
    fn from(origin: Origin) -> Self {
        origin.0
    }
}

impl Origin {
    pub(crate) const BITS: u32 = 45;
    /// That of a private application's file or program, which no guest may read. It is no path's
    /// hash.
    pub const PRIVATE: Self = Self(1 << Self::BITS);

    /// That of the same content under another name. A path is forgotten, and a secret stays one.
    pub fn elsewhere(self) -> Self {
        if self == Self::PRIVATE { self } else { Self::default() }
    }

    /// That of a file on the administrator's machine. Only its own folder counts, because a copy of
    /// a guest's folder may lie anywhere.
    pub fn imported(path: &str) -> Self {
        match components(path)[..] {
            [.., folder, file] if folder != ".." => Self::hash(&format!("import {folder}/{file}")),
            _ => Self::default(),
        }
    }

    /// That of a path in a config.
    pub fn written(path: &str) -> Self {
        let root = if path.starts_with('/') { "/" } else { "" };
        Self::hash(&format!("write {root}{}", components(path).join("/")))
    }

    fn hash(text: &str) -> Self {
        let hash = Sha256::digest(text);
        let number = u64::from_le_bytes(std::array::from_fn(|index| hash[index]));
        Self((number % (1 << Self::BITS)).max(1))
    }

    /// The origin of volume `name` once `path` writes to it, or `None` if it is another path's.
    pub fn admit(self, name: &str, path: &str) -> Option<Self> {
        let (own, is_new) = (Self::written(path), self == Self::default());
        // Whoever gives the bare name means that volume.
        if !path.contains('/') {
            return Some(if is_new { own } else { self });
        }
        let has_folder_in_name = names_for(path).last().is_some_and(|short| short != name);
        let fits = is_new
            || [own, Self::imported(path)].contains(&self)
            || has_folder_in_name && self == Self::written(name);
        fits.then_some(own)
    }
}

fn components(path: &str) -> Vec<&str> {
    let mut parts = Vec::new();
    for part in path.split('/').filter(|part| !["", "."].contains(part)) {
        if part != ".." || parts.pop_if(|last| *last != "..").is_none() {
            parts.push(part);
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of `paths` may write to volume `name`, one after the other.
    fn admitted<const N: usize>(mut origin: Origin, name: &str, paths: [&str; N]) -> [bool; N] {
        paths.map(|path| origin.admit(name, path).map(|next| origin = next).is_some())
    }

    #[test]
    fn only_the_first_path_and_the_bare_name_write_to_a_volume() {
        let new = Origin::default();
        let paths = ["/xen/elm/d", "/xen/oak/d", "d", "./d", "/xen//oak/../elm/./d", "/b/elm/d"];
        assert_eq!(admitted(new, "d", paths), [true, false, true, false, true, false]);
        assert_eq!(admitted(new, "d", ["d", "/xen/oak/d", "./d"]), [true, false, true]);
        assert_eq!(admitted(new, "elm+d", ["elm+d", "/a/elm/d", "/b/elm/d"]), [true, true, false]);
    }

    #[test]
    fn an_imported_file_belongs_to_its_folder() {
        for file in ["elm/d", "/tmp/copies/elm/d"] {
            let paths = ["/xen/oak/d", "d", "/xen/elm/d", "/other/elm/d"];
            assert_eq!(admitted(Origin::imported(file), "d", paths), [false, true, true, false]);
        }
        for file in ["d", "./d", "../d", "/d"] {
            assert_eq!(Origin::imported(file), Origin::default());
        }
    }
}
