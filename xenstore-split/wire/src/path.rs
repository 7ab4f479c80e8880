//! The rules for node names. Trusts nobody.

use crate::text::{DomId, decimal};
use alloc::{format, string::String};

/// The longest path, not counting a leading `/local/domain/N/`.
pub const LENGTH_MAX: usize = 2048;
/// Holds the home of every domain.
pub const HOMES: &str = "/local/domain";
/// The special watches.
pub const INTRODUCE_DOMAIN: &str = "@introduceDomain";
pub const RELEASE_DOMAIN: &str = "@releaseDomain";
/// The store's counters, which Toolstacks read.
pub const COUNTERS: &str = "/tool/xenstored";

/// The node that a domain's relative paths start from.
pub fn home(domain: DomId) -> String {
    format!("{HOMES}/{domain}")
}

/// Parses a path component that is a domain id in its one spelling: `7`, not `07`.
pub fn domain(component: &str) -> Option<DomId> {
    (component == "0" || !component.starts_with('0')).then(|| decimal(component))?
}

/// Splits a path in a home into the domain and the rest, which is empty for the home itself.
pub fn in_home(path: &str) -> Option<(DomId, &str)> {
    let below = path.strip_prefix(HOMES)?.strip_prefix('/')?;
    let (first, rest) = below.split_once('/').unwrap_or((below, ""));
    Some((domain(first)?, rest))
}

/// Splits a path at or below `/local/domain/B/backend/<kind>/G` into `G` and the rest.
pub fn in_backend(path: &str) -> Option<(DomId, &str)> {
    let (_kind, below) = in_home(path)?.1.strip_prefix("backend/")?.split_once('/')?;
    let (client, rest) = below.split_once('/').unwrap_or((below, ""));
    Some((domain(client)?, rest))
}

/// Whether `path` is absolute and may name a node.
pub fn is_valid(path: &str) -> bool {
    path.starts_with('/')
        && (path == "/" || !path.ends_with('/'))
        && !path.contains("//")
        && in_home(path).map_or(path, |(_, rest)| rest).len() <= LENGTH_MAX
        && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-/_@".contains(&byte))
}

/// Splits a valid path into its parent and its last component. `None` for the root.
pub fn split(path: &str) -> Option<(&str, &str)> {
    match path.rsplit_once('/')? {
        (_, "") => None,
        ("", name) => Some(("/", name)),
        parts => Some(parts),
    }
}

pub fn join(parent: &str, name: &str) -> String {
    [parent.trim_end_matches('/'), name].join("/")
}

/// Whether `path` is `ancestor` or lies below it.
pub fn is_within(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor)
        .is_some_and(|rest| ancestor == "/" || rest.is_empty() || rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn validity_follows_the_c_daemon() {
        for path in ["/", "/t/a@b", "/A-b_9"] {
            assert!(is_valid(path), "{path}");
        }
        for path in ["", "t", "/t/", "/t//x", "/t/a.b", "/t/a:b", "@releaseDomain", "/é"] {
            assert!(!is_valid(path), "{path}");
        }
        let long = |prefix: &str, length| is_valid(&format!("{prefix}{}", "p".repeat(length)));
        assert!(long("/", 2047) && !long("/", 2048));
        assert!(long("/local/domain/0/", 2048) && !long("/local/domain/0/", 2049));
    }

    #[test]
    fn a_home_has_one_spelling() {
        assert_eq!(in_home("/local/domain/7/a/b"), Some((7, "a/b")));
        assert_eq!(in_home("/local/domain/7"), Some((7, "")));
        for path in ["/local/domain", "/local/domain/07", "/local/domain/65543", "/local/domain7"] {
            assert_eq!(in_home(path), None, "{path}");
        }
    }

    #[test]
    fn containment_is_by_component() {
        assert!(is_within("/w/k/c", "/w/k") && is_within("/w/k", "/w/k") && is_within("/w", "/"));
        assert!(!is_within("/w/kk", "/w/k") && !is_within("/w", "/w/k"));
    }
}
