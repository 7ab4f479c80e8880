//! What the probes were not refused, by operation, rights and target.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::operations;

#[derive(Clone, Default)]
pub struct Matrix {
    columns: BTreeSet<String>,
    cells: BTreeMap<String, BTreeMap<String, Vec<String>>>,
}

impl Matrix {
    /// Reads a probe's log, which must show that it tried every operation.
    pub fn add(&mut self, column: &str, log: &str) {
        let counts =
            log.lines().filter_map(|line| line.strip_prefix("tried ")?.parse::<usize>().ok());
        assert_eq!(counts.sum::<usize>(), operations::list().lines().count(), "{column}: {log}");
        self.columns.insert(column.into());
        for line in log.lines().filter_map(|line| line.strip_prefix("passed ")) {
            let (operation, results) = line.split_once(' ').expect("a target");
            let targets =
                results.split(' ').filter_map(|result| Some(result.split_once('=')?.0.into()));
            self.cells
                .entry(operation.into())
                .or_default()
                .insert(column.into(), targets.collect());
        }
    }

    /// The rights with which the operation passed on any target.
    pub fn who(&self, operation: &str) -> Vec<&str> {
        self.cells.get(operation).into_iter().flatten().map(|(column, _)| column.as_str()).collect()
    }

    pub fn targets(&self, operation: &str, column: &str) -> Vec<&str> {
        let targets = self.cells.get(operation).and_then(|row| row.get(column));
        targets.into_iter().flatten().map(String::as_str).collect()
    }

    /// Each `RIGHTS OPERATION` that passed on `target`.
    pub fn reaching(&self, target: &str) -> Vec<String> {
        let mut found = Vec::new();
        for (operation, row) in &self.cells {
            let reach = row.iter().filter(|(_, targets)| targets.iter().any(|name| name == target));
            found.extend(reach.map(|(column, _)| format!("{column} {operation}")));
        }
        found
    }
}

/// One line for each operation and target, with the rights that pass.
impl fmt::Display for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (operation, row) in &self.cells {
            for target in row.values().flatten().collect::<BTreeSet<_>>() {
                let passing = row.iter().filter(|(_, targets)| targets.contains(target));
                let who: Vec<&str> = passing.map(|(column, _)| column.as_str()).collect();
                let who =
                    if who.len() == self.columns.len() { "everyone".into() } else { who.join(" ") };
                writeln!(f, "{operation:<42} {target:<9} {who}")?;
            }
        }
        Ok(())
    }
}
