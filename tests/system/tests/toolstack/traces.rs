//! All that a guest could leave behind: domains, links and XenStore nodes.

use system_harness::{Value, wait_until};

use crate::json;

#[derive(Debug, PartialEq)]
pub struct Traces {
    pub graph: Vec<String>,
    nodes: Vec<String>,
}

impl Traces {
    pub fn now() -> Self {
        // The Toolstack attaches it by itself, soon after each start.
        wait_until("the audit spool", || json("info")["audit"]["capacity"] != 0);
        let (graph, nodes) = (json("graph"), json("store"));
        let each = |list: &Value, show: fn(&Value) -> String| {
            Vec::from_iter(list.as_array().unwrap().iter().map(show))
        };
        Self {
            graph: [
                each(&graph["nodes"], |node| node["name"].to_string()),
                each(&graph["edges"], Value::to_string),
            ]
            .concat(),
            nodes: each(&nodes, |node| node["path"].to_string()),
        }
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        let now = Self::now();
        assert_eq!(now.graph, self.graph);
        let new: Vec<_> = now.nodes.iter().filter(|node| !self.nodes.contains(node)).collect();
        assert!(new.is_empty(), "left in XenStore: {new:?}");
    }
}
