//! A manifest's rules together, and what they allow. What no rule allows is refused.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt;
use core::net::IpAddr;
use core::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{BadRule, Direction, Protocol, Rule};

pub const MAX_RULES: usize = 64;
/// All rules fit in one XenStore node beside a vif's others.
pub const MAX_TEXT: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub name: String,
    pub rules: Rules,
}

/// Each rule once, in the order of their text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules(Vec<Rule>);

/// The parts take effect in this order, and all at once.
#[derive(Clone, Debug, Default)]
pub struct Change {
    pub clear: bool,
    pub revoke: Vec<Rule>,
    pub allow: Vec<Rule>,
}

impl Rules {
    pub fn iter(&self) -> impl Iterator<Item = &Rule> + Clone {
        self.0.iter()
    }

    pub fn add(&mut self, rule: Rule) -> Result<(), BadRule> {
        let text = rule.to_string();
        if let Err(place) = self.0.binary_search_by(|other| other.to_string().cmp(&text)) {
            if self.0.len() == MAX_RULES || self.to_string().len() + 1 + text.len() > MAX_TEXT {
                return Err(BadRule::TooMany);
            }
            self.0.insert(place, rule);
        }
        Ok(())
    }

    /// A rule to revoke that is not there changes nothing.
    pub fn changed(&self, change: &Change) -> Result<Self, BadRule> {
        let mut rules = self.clone();
        rules.0.retain(|rule| !change.clear && !change.revoke.contains(rule));
        change.allow.iter().try_for_each(|rule| rules.add(rule.clone())).map(|()| rules)
    }

    /// `port` is that of the end that is called.
    pub fn allows(
        &self,
        direction: Direction,
        protocol: Protocol,
        peer: IpAddr,
        port: u16,
    ) -> bool {
        self.iter().any(|it| it.covers(direction, protocol, port) && it.peer().has_address(peer))
    }

    /// Whether any rule is about that address.
    pub fn mentions(&self, peer: IpAddr) -> bool {
        self.iter().any(|rule| rule.peer().has_address(peer))
    }

    /// Whether they need a Gate.
    pub fn has_names(&self) -> bool {
        self.iter().any(|rule| rule.peer().is_named())
    }

    /// Whether a Gate may tell its guest an address for that name.
    pub fn mentions_name(&self, name: &str) -> bool {
        self.iter().any(|rule| rule.peer().has_name(name))
    }

    pub fn allows_name(&self, name: &str, port: u16) -> bool {
        self.on_port(port).any(|rule| rule.peer().has_name(name))
    }

    /// Whether a Gate has any reason to connect to that port.
    pub fn has_names_on(&self, port: u16) -> bool {
        self.on_port(port).any(|rule| rule.peer().is_named())
    }

    fn on_port(&self, port: u16) -> impl Iterator<Item = &Rule> {
        self.iter().filter(move |rule| rule.covers(Direction::Out, Protocol::Tcp, port))
    }

    /// The text whose SHA-256 is the manifest's hash: each rule on a line.
    pub fn lines(&self) -> String {
        self.iter().map(|rule| rule.to_string() + "\n").collect()
    }
}

/// The rules with spaces between them, as XenStore has them.
impl fmt::Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.iter().map(Rule::to_string)).join(" "))
    }
}

impl FromStr for Rules {
    type Err = BadRule;

    /// A restarted NetBack reads every vif's rules, so this costs no more than their parsing.
    fn from_str(text: &str) -> Result<Self, BadRule> {
        if text.len() > MAX_TEXT || text.split_whitespace().count() > MAX_RULES {
            return Err(BadRule::TooMany);
        }
        let mut rules =
            text.split_whitespace().map(str::parse).collect::<Result<Vec<Rule>, _>>()?;
        rules.sort_by_cached_key(Rule::to_string);
        rules.dedup();
        Ok(Self(rules))
    }
}
