//! `xoar graph`: who depends on what, as text, DOT or SVG.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xoar_api::{EdgeKind, Graph, GraphNode, Route};

use crate::output::{self, clean, table};
use crate::session::Session;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Dot,
    /// Drawn by Graphviz's `dot`
    Svg,
}

pub fn show(session: &Session, format: Format) -> Result<()> {
    let graph: Graph = session.client()?.call(&Route::Graph)?;
    match format {
        _ if session.json => output::json(&graph)?,
        Format::Text => print_table(&graph),
        Format::Dot => output::text(&dot(&graph)),
        Format::Svg => output::write(&svg(&dot(&graph))?),
    }
    Ok(())
}

fn print_table(graph: &Graph) {
    let name = |domid: u16| {
        let node = graph.nodes.iter().find(|node| node.domid == domid);
        node.map_or_else(|| domid.to_string(), |node| node.name.clone())
    };
    let targets = |node: &GraphNode, kind| {
        let edges = graph.edges.iter().filter(|edge| edge.from == node.domid && edge.kind == kind);
        edges.map(|edge| name(edge.to)).collect::<Vec<_>>().join(",")
    };
    let rows = graph.nodes.iter().map(|node| {
        [
            node.name.clone(),
            node.class.clone(),
            node.constraint_group.clone().unwrap_or_default(),
            targets(node, EdgeKind::Owner),
            targets(node, EdgeKind::Link),
            targets(node, EdgeKind::Delegation),
        ]
    });
    table(["Name", "Class", "Group", "Owner", "Uses", "Delegated"], rows);
}

fn dot(graph: &Graph) -> String {
    let quoted =
        |text: &str| clean(text).replace('\\', r"\\").replace('"', r#"\""#).replace('&', "&amp;");
    let mut dot =
        String::from("digraph xoar {\n  node [fontname=sans];\n  edge [fontname=sans];\n");
    for node in &graph.nodes {
        let shape = if node.class == "guest" { "ellipse" } else { "box" };
        let group = node.constraint_group.as_deref().filter(|group| !group.is_empty());
        let group = group.map(|group| format!(r"\ngroup {}", quoted(group))).unwrap_or_default();
        let label = quoted(&node.name) + &group;
        let _ = writeln!(dot, "  d{} [label=\"{label}\", shape={shape}];", node.domid);
    }
    for edge in &graph.edges {
        let style = match edge.kind {
            EdgeKind::Link => "",
            EdgeKind::Owner => " [label=owner, style=dashed]",
            EdgeKind::Delegation => " [label=delegated, style=dotted]",
        };
        let _ = writeln!(dot, "  d{} -> d{}{style};", edge.from, edge.to);
    }
    dot + "}\n"
}

fn svg(dot: &str) -> Result<Vec<u8>> {
    let mut graphviz = Command::new("dot");
    graphviz.arg("-Tsvg").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut graphviz = graphviz.spawn().context("cannot run `dot`; install Graphviz")?;
    graphviz.stdin.take().context("dot has no input")?.write_all(dot.as_bytes())?;
    let drawn = graphviz.wait_with_output()?;
    ensure!(drawn.status.success(), "`dot` failed with {}", drawn.status);
    Ok(drawn.stdout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_the_drawing() {
        let name = r#"a"];b<i>&lt;\N"#.to_owned();
        let node = GraphNode { domid: 9, name, class: "guest".into(), constraint_group: None };
        let drawing = svg(&dot(&Graph { nodes: vec![node], edges: vec![] })).unwrap();
        let drawing = String::from_utf8(drawing).unwrap();
        assert!(drawing.contains(r">a&quot;];b&lt;i&gt;&amp;lt;\N</text>"), "{drawing}");
    }
}
