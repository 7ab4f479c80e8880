//! What a volume may be called, and which one a config's path means.

use sha2::{Digest, Sha256};

use crate::{Error, MAX_NAME};

/// Refuses what cannot be a volume's name.
pub fn check_name(name: &str) -> Result<(), Error> {
    if (1..=MAX_NAME).contains(&name.len())
        && name.chars().all(is_allowed)
        && !name.starts_with(['.', '-'])
    {
        Ok(())
    } else {
        Err(Error::BadName(name.chars().take(2 * MAX_NAME).collect()))
    }
}

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._+-".contains(c)
}

/// The volumes that a path may mean, in the order of search: `FOLDER+FILE`, and last `FILE`.
/// The first tells apart the `disk.img` of two guests.
pub fn names_for(path: &str) -> Vec<String> {
    let mut parts = path.rsplit('/');
    let file = parts.next().unwrap_or(path);
    let folder = parts.find(|part| !["", "."].contains(part));
    let qualified = folder.map(|folder| fitted(&format!("{folder}+{file}")));
    qualified.into_iter().chain([fitted(file)]).collect()
}

/// Text that cannot be a name keeps what it can of its start, and gets a hash of the whole.
fn fitted(text: &str) -> String {
    if check_name(text).is_ok() {
        return text.into();
    }
    let hash = &format!("{:x}", Sha256::digest(text))[..8];
    let kept = text.trim_start_matches(['.', '-']).chars().take(MAX_NAME - hash.len() - 1);
    kept.map(|c| if is_allowed(c) { c } else { '_' }).chain(['_']).chain(hash.chars()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_means_its_file_with_its_folder_or_alone() {
        assert_eq!(names_for("/srv/xen/elm//disk.img"), ["elm+disk.img", "disk.img"]);
        for path in ["disk.img", "./disk.img", "/disk.img"] {
            assert_eq!(names_for(path), ["disk.img"]);
        }
    }

    #[test]
    fn any_file_gets_a_name_of_its_own() {
        let long = |end| format!("{}{end}", "x".repeat(MAX_NAME));
        let files = ["teak's #2.img", "teak's_#2.img", "会計", "-", ".a", &long(1), &long(2)];
        let names = std::collections::BTreeSet::from_iter(files.into_iter().flat_map(names_for));
        assert_eq!(names.len(), files.len());
        assert!(names.iter().all(|name| check_name(name).is_ok()), "{names:?}");
    }
}
