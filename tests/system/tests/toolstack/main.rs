//! The Toolstack on a booted host: its refusals, its guests' lives, and its service VMs.

mod lifecycle;
mod observing;
mod refusals;
mod restarts;
mod serial_line;
mod services;
mod stored;

use std::process::Command;

use system_tests::{Host, Output, Shared, Value, part, wait_for};

static HOST: Shared = Shared::new(|| {
    let mut lab = Host::lab("tests/hosts/toolstack").volume("tiny", part("bin/ending-probe"));
    for (name, content) in kernels() {
        let file = lab.file(name, content);
        lab = lab.volume(name, file);
    }
    lab.boot()
});

const PACKERS: [(&str, &str); 4] =
    [("gzip", "gzip"), ("xz", "xz"), ("zstd", "zstd -q"), ("lz4", "lz4 -l")];

/// Kernels, good and bad, by the names of their volumes.
fn kernels() -> Vec<(&'static str, Vec<u8>)> {
    let tiny = part("bin/ending-probe");
    let shell = |script: String| {
        let output = Command::new("sh").args(["-c", &script, "sh"]).arg(&tiny).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        output.stdout
    };
    let (elf, linux) =
        (std::fs::read(&tiny).unwrap(), std::fs::read(part("guest/vmlinuz")).unwrap());
    // The physical address of the second segment: the first one's, or the last there is.
    let moved = |address: &[u8]| [&elf[..144], address, &elf[152..]].concat();
    let mut kernels = vec![
        ("text", b"This is no kernel.\n".repeat(100)),
        ("half-elf", elf[..elf.len() / 2].to_vec()),
        ("overlapping", moved(&elf[88..96])),
        ("wrapping", moved(&[0xff; 8])),
        ("half-linux", linux[..1 << 20].to_vec()),
        ("endless", shell(r#"(cat "$1"; head -c 1G /dev/zero) | zstd -q -1"#.into())),
    ];
    kernels.extend(PACKERS.map(|(name, packer)| (name, shell(format!(r#"{packer} <"$1""#)))));
    kernels
}

fn xoar(line: &str) -> Output {
    HOST.xoar(&line.split(' ').collect::<Vec<_>>())
}

fn json(line: &str) -> Value {
    HOST.json(&line.split(' ').collect::<Vec<_>>())
}

/// The guest's entry in `xoar list`, if it has one.
fn listed(name: &str) -> Option<Value> {
    json("list").as_array().unwrap().iter().find(|guest| guest["name"] == name).cloned()
}

fn serial(name: &str) -> u64 {
    listed(name).unwrap_or_else(|| panic!("no guest {name}"))["serial"].as_u64().unwrap()
}

/// Types a key on the console of a tiny guest, once it is listening.
fn press(name: &str, key: &str) {
    HOST.xoar(&["wait", name, "--for", "waiting for a key"]).ok();
    let route = ("POST", &*format!("/v1/guests/{name}/console"));
    assert_eq!(HOST.curl("toolstack", Some("toolstack"), route, key.as_bytes()).ok(), "null");
}

/// Waits until a later run than `old` of a tiny guest is listening.
fn wait_for_next_run(name: &str, old: u64) {
    wait_for("the guest's next run", || {
        let route = ("GET", &*format!("/v1/guests/{name}/console"));
        let chunk = HOST.curl("toolstack", Some("toolstack"), route, b"").ok();
        let chunk: Value = serde_json::from_str(&chunk).unwrap();
        (chunk["serial"].as_u64() > Some(old) && chunk["data"] != "").then_some(())
    });
}

/// All that a guest could leave behind: domains, links and XenStore nodes.
#[derive(Debug, PartialEq)]
struct Traces {
    graph: Vec<String>,
    nodes: Vec<String>,
}

impl Traces {
    fn now() -> Self {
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
    fn assert_unchanged(&self) {
        let now = Self::now();
        assert_eq!(now.graph, self.graph);
        let new: Vec<_> = now.nodes.iter().filter(|node| !self.nodes.contains(node)).collect();
        assert!(new.is_empty(), "left in XenStore: {new:?}");
    }
}
