//! The rules that say which side serves a resource, such as `disk:/keys/*=private`.

use alloc::string::{String, ToString};
use core::fmt;
use core::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::normalise;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    Private,
    Guest,
}

/// What a descriptor is opened on. A path has been normalised.
#[derive(Clone, Copy, Debug)]
pub enum Resource<'a> {
    Disk(&'a str),
    Ui,
    Unix(&'a str),
    Tcp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    target: Target,
    pub side: Side,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Target {
    Disk(Paths),
    Ui,
    Network,
    Unix(Paths),
    Tcp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Paths {
    One(String),
    /// A folder with all that is in it. The root is the empty string.
    Tree(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRoute {
    #[error("a route ends with =private or =guest")]
    Side,
    #[error("a route starts with disk:, network: or ui:")]
    Class,
    #[error("a route's path starts with a slash, and has no `.`, `..` or empty part")]
    Path,
    #[error("the only wildcard is a `*` that stands alone, or behind a path's last slash")]
    Wildcard,
    #[error("this looks like two routes")]
    Joined,
    #[error("the routes of the network are network:*, network:tcp:* and network:unix:PATH")]
    Network,
    #[error("the only route of the user interface is ui:*")]
    Ui,
}

/// The most specific route decides, whatever their order. `None` means that none applies.
pub fn side_of(routes: &[Route], resource: Resource) -> Option<Side> {
    let matching = routes.iter().filter_map(|it| Some((it.target.rank(resource)?, it.side)));
    matching.max_by_key(|(rank, _)| *rank).map(|(_, side)| side)
}

impl Route {
    /// Whether both are about exactly the same resources.
    pub fn has_target_of(&self, other: &Self) -> bool {
        self.target == other.target
    }
}

impl Target {
    fn rank(&self, resource: Resource) -> Option<usize> {
        match (self, resource) {
            (Self::Disk(paths), Resource::Disk(path))
            | (Self::Unix(paths), Resource::Unix(path)) => paths.rank(path),
            (Self::Ui, Resource::Ui) | (Self::Tcp, Resource::Tcp) => Some(1),
            (Self::Network, Resource::Unix(_) | Resource::Tcp) => Some(0),
            _ => None,
        }
    }
}

impl Paths {
    fn rank(&self, path: &str) -> Option<usize> {
        match self {
            Self::One(own) => (own == path).then_some(usize::MAX),
            Self::Tree(folder) => {
                let rest = path.strip_prefix(folder.as_str())?;
                (rest.is_empty() || rest.starts_with('/')).then_some(folder.len() + 1)
            }
        }
    }

    fn parse(text: &str) -> Result<Self, BadRoute> {
        if text == "*" || text == "/*" {
            return Ok(Self::Tree(String::new()));
        }
        let folder = text.strip_suffix("/*");
        let path = folder.unwrap_or(text);
        if path.contains(['*', '?', '[', '{']) {
            Err(BadRoute::Wildcard)
        } else if normalise(path).as_deref() != Some(path)
            || path == "/"
            || path.contains(char::is_control)
        {
            Err(BadRoute::Path)
        } else {
            Ok(if folder.is_some() { Self::Tree(path.into()) } else { Self::One(path.into()) })
        }
    }
}

impl FromStr for Route {
    type Err = BadRoute;

    fn from_str(text: &str) -> Result<Self, BadRoute> {
        let (target, side) = text.rsplit_once('=').ok_or(BadRoute::Side)?;
        let side = match side.trim().to_ascii_lowercase().as_str() {
            _ if target.contains('=') => return Err(BadRoute::Joined),
            "private" => Side::Private,
            "guest" => Side::Guest,
            _ => return Err(BadRoute::Side),
        };
        let (class, rest) = split(target).ok_or(BadRoute::Class)?;
        let target = match (class.as_str(), rest) {
            ("disk", _) => Target::Disk(Paths::parse(rest)?),
            ("ui", "*") => Target::Ui,
            ("ui", _) => return Err(BadRoute::Ui),
            ("network", "*") => Target::Network,
            ("network", _) => match split(rest) {
                Some((kind, "*")) if kind == "tcp" => Target::Tcp,
                Some((kind, path)) if kind == "unix" => Target::Unix(Paths::parse(path)?),
                _ => return Err(BadRoute::Network),
            },
            _ => return Err(BadRoute::Class),
        };
        Ok(Self { target, side })
    }
}

/// Returns the word before the first colon in lower case, and the rest.
fn split(text: &str) -> Option<(String, &str)> {
    let (word, rest) = text.split_once(':')?;
    Some((word.trim().to_ascii_lowercase(), rest.trim()))
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::Private { "private" } else { "guest" })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = |paths: &Paths| match paths {
            Paths::One(path) => path.to_string(),
            Paths::Tree(folder) => [folder, "/*"].concat(),
        };
        match &self.target {
            Target::Disk(paths) => write!(f, "disk:{}", text(paths)),
            Target::Ui => write!(f, "ui:*"),
            Target::Network => write!(f, "network:*"),
            Target::Unix(paths) => write!(f, "network:unix:{}", text(paths)),
            Target::Tcp => write!(f, "network:tcp:*"),
        }?;
        write!(f, "={}", self.side)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Resource::*;
    use alloc::vec::Vec;

    #[test]
    fn the_most_specific_route_decides_in_any_order() {
        let text = "disk:/keys/*=private disk:/keys/public/*=guest disk:/keys/public/a=private \
                    network:*=private network:unix:/run/*=guest";
        let mut routes = Vec::from_iter(text.split(' ').map(|it| it.parse::<Route>().unwrap()));
        for _ in 0..2 {
            for (resource, side) in [
                (Disk("/keys"), Some(Side::Private)),
                (Disk("/keys/a/b"), Some(Side::Private)),
                (Disk("/keys/public/b"), Some(Side::Guest)),
                (Disk("/keys/public/a"), Some(Side::Private)),
                (Disk("/keys2/a"), None),
                (Unix("/run/a"), Some(Side::Guest)),
                (Unix("/keys/public/b"), Some(Side::Private)),
                (Tcp, Some(Side::Private)),
                (Ui, None),
            ] {
                assert_eq!(side_of(&routes, resource), side, "{resource:?}");
            }
            routes.reverse();
        }
    }

    #[test]
    fn a_route_that_is_in_doubt_is_refused() {
        assert_eq!(" Disk : * = Private ".parse::<Route>().unwrap().to_string(), "disk:/*=private");
        for (text, fault) in [
            ("disk:/keys/*", BadRoute::Side),
            ("disk:/keys/*=privat", BadRoute::Side),
            ("file:/keys=private", BadRoute::Class),
            ("disk:keys/*=private", BadRoute::Path),
            ("disk:/keys/=private", BadRoute::Path),
            ("disk:/a/../keys=private", BadRoute::Path),
            ("disk:/keys*=private", BadRoute::Wildcard),
            ("disk:/a=private, disk:/b=guest", BadRoute::Joined),
            ("network:tcp:22=guest", BadRoute::Network),
            ("ui:tty=guest", BadRoute::Ui),
        ] {
            assert_eq!(text.parse::<Route>(), Err(fault), "{text}");
        }
    }
}
