//! Reads `rights.txt` and `hypercalls.txt`, which are compiled in.

use std::sync::LazyLock;

use crate::promise::{PROMISES, Promise};

/// A line of `rights.txt`.
#[derive(Debug)]
pub struct Right {
    /// Its section.
    pub holder: &'static str,
    /// FLASK's `class.permission`.
    pub permission: &'static str,
    /// Separated by commas.
    pub targets: &'static str,
    pub reason: &'static str,
}

/// A line of `hypercalls.txt`.
#[derive(Debug)]
pub struct Gate {
    pub permission: &'static str,
    pub target: &'static str,
    pub promise: Option<&'static Promise>,
    pub operations: Vec<&'static str>,
}

impl Gate {
    pub fn name(&self) -> Option<&'static str> {
        self.operations.first().copied()
    }
}

fn lines(table: &'static str) -> impl Iterator<Item = &'static str> {
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn column(line: &mut &'static str) -> &'static str {
    let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
    *line = rest.trim_start();
    first
}

pub static RIGHTS: LazyLock<Vec<Right>> = LazyLock::new(|| {
    let (mut rights, mut holder) = (Vec::new(), "");
    for mut line in lines(include_str!("../rights.txt")) {
        if line.starts_with('[') {
            holder = line.trim_matches(['[', ']']);
            continue;
        }
        let (permission, targets) = (column(&mut line), column(&mut line));
        rights.push(Right { holder, permission, targets, reason: line });
    }
    rights
});

pub static GATES: LazyLock<Vec<Gate>> = LazyLock::new(|| {
    let gate = |mut line| {
        let (permission, target, key) = (column(&mut line), column(&mut line), column(&mut line));
        let promise = (key != "-").then(|| {
            PROMISES.iter().find(|promise| promise.key == key).expect("a promise of promise.rs")
        });
        Gate { permission, target, promise, operations: line.split_whitespace().collect() }
    };
    lines(include_str!("../hypercalls.txt")).map(gate).collect()
});

pub fn gate(permission: &str) -> Option<&'static Gate> {
    GATES.iter().find(|gate| gate.permission == permission)
}

/// Every `class.permission` that an operation asks for.
pub fn permissions() -> impl Iterator<Item = &'static str> {
    GATES.iter().map(|gate| gate.permission)
}

/// Every line of `rights.txt`.
pub fn rights() -> &'static [Right] {
    &RIGHTS
}

/// The names that `permit_hypercall` knows.
pub fn operations() -> impl Iterator<Item = &'static str> {
    GATES.iter().flat_map(|gate| gate.operations.iter().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_right_has_its_reason() {
        for right in RIGHTS.iter() {
            assert!(right.reason.contains(' '), "{right:?}");
        }
    }

    #[test]
    fn no_permission_has_two_lines() {
        for line in GATES.iter() {
            assert!(std::ptr::eq(gate(line.permission).unwrap(), line), "{line:?}");
        }
    }
}
