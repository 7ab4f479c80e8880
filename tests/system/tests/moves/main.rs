//! P10 and P11: captures, saves, restores and migrations, on two hosts that share a network.

mod capture;
mod cheats;
mod hand_over;
mod manifests;
mod migration;
mod pcs;
mod saving;

use system_harness::{Host, HostBuilder, Output, Shared, Value, Xoar, part, traveller, wait_for};

static PAIR: Shared<[Host; 2]> = Shared::new(|| Host::boot_both(pair()));

fn pair() -> [HostBuilder; 2] {
    let lab = Host::lab("tests/hosts/moves").volume("tiny", part("bin/ending-probe"));
    let [first, second] = lab.pair();
    [traveller::with_volumes(first), second]
}

#[track_caller]
fn refused(output: Output, why: &str) {
    let refusal = output.fails();
    assert!(refusal.contains(why), "{refusal}");
}

/// Returns all that a move could leave behind.
fn belongings(host: &Xoar) -> (Vec<String>, Value, Value) {
    let graph = host.json(&["graph"]);
    let names = graph["nodes"].as_array().unwrap().iter().map(|node| node["name"].to_string());
    (
        names.collect(),
        host.json(&["volume", "df"])[0]["volumes"].clone(),
        host.json(&["move", "list"]),
    )
}

/// Returns each of a guest's moves as its purpose and its outcome, once there are `count`.
fn audited_moves(host: &Xoar, guest: &str, count: usize) -> Vec<String> {
    wait_for("the moves' records", || {
        let rows = host.json(&["audit", "moves", "--vm", guest]);
        let row = |row: &Value| {
            Some(format!("{} {}", row["purpose"].as_str()?, row["outcome"].as_str()?))
        };
        let rows: Vec<String> = rows.as_array()?.iter().map(row).collect::<Option<_>>()?;
        (rows.len() >= count).then_some(rows)
    })
}
