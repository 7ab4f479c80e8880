//! Paths, in the one spelling by which they are routed.

use alloc::string::String;
use alloc::vec::Vec;

pub const MAX_PATH: usize = 1024;

/// Takes `.`, `..` and doubled slashes out of an absolute path. It asks no filesystem, so the
/// guest has no say in where `..` leads.
pub fn normalise(path: &str) -> Option<String> {
    if !path.starts_with('/') || path.len() > MAX_PATH || path.contains('\0') {
        return None;
    }
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    Some(["/", &names.join("/")].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_path_becomes_one() {
        for path in ["/keys/host", "//keys/./host/", "/tmp/../keys/host", "/../../keys/a/../host"] {
            assert_eq!(normalise(path).as_deref(), Some("/keys/host"), "{path}");
        }
        assert_eq!(normalise("/keys/..").as_deref(), Some("/"));
        for path in ["", "keys/host", "../keys", "/keys/host\0", &"/a".repeat(MAX_PATH)] {
            assert_eq!(normalise(path), None);
        }
    }
}
