//! The audit log against what the test did, with the host off.

use std::collections::{BTreeMap, BTreeSet};

use system_harness::{Value, Xoar, wait_until};

use crate::churn::{History, name};
use crate::verdict;

/// Every boot but the last has lost its power, and with it its last records.
pub fn check(xoar: &Xoar, histories: &[History]) {
    let log = rows(xoar, &["log", "--limit", "1000000"]);
    verdict::check(|| check_chain(xoar, histories.len(), log.len()));

    let mut records = BTreeMap::<&str, Vec<&Value>>::new();
    for record in &log {
        let subject = record["subject"].as_str().filter(|name| name.starts_with("life-"));
        subject.into_iter().for_each(|name| records.entry(name).or_default().push(record));
    }
    let exposed = ["netback", "blkback"].map(|service| {
        let rows = rows(xoar, &["exposed", service]);
        BTreeSet::from_iter(rows.iter().map(|row| row["guest"].as_str().unwrap().to_owned()))
    });
    for History { boot, begun, lives } in histories {
        let is_whole = boot + 1 == histories.len();
        let newest = (0..*begun).rfind(|number| records.contains_key(&*name(*boot, *number)));
        let mut compared = 0;
        verdict::check(|| {
            for number in 0..*begun {
                let name = name(*boot, number);
                let records = records.remove(&*name).unwrap_or_default();
                // The chain has no gap, so it has all that came before a guest that it knows.
                let life = lives.get(&number).filter(|(_, next)| is_whole || newest >= Some(*next));
                let of = |kind| records.iter().filter(move |record| record["kind"] == kind);
                if is_whole || life.is_some() {
                    let [begins, ends] = [["create", "link"], ["destroy", "unlink"]]
                        .map(|kinds| kinds.map(|kind| of(kind).count()));
                    assert_eq!(begins, ends, "{name}: {records:#?}");
                }
                let Some((life, _)) = life else { continue };
                let serials = of("unpause").map(|record| record["serial"].as_u64().unwrap());
                assert_eq!(Vec::from_iter(serials), life.serials, "the runs of {name}");
                let found = exposed.each_ref().map(|guests| guests.contains(&name));
                assert_eq!(found, [life.had_vif, life.had_disk], "the backends of {name}");
                compared += 1;
            }
            assert!(compared > 0, "the log has nothing of boot {boot}");
        });
        println!("boot {boot}: the log matches {compared} of {} lifecycles", lives.len());
    }
    assert_eq!(records.keys().next(), None, "nobody asked for that guest");
}

fn rows(xoar: &Xoar, question: &[&str]) -> Vec<Value> {
    serde_json::from_value(xoar.json(&[&["audit"], question].concat())).expect("an array")
}

fn check_chain(xoar: &Xoar, boots: usize, records: usize) {
    let verdict = xoar.json(&["audit", "verify"]);
    let found = verdict["hosts"][0]["boots"].as_array().unwrap();
    let complete = Vec::from_iter(found.iter().map(|boot| boot["complete"] == true));
    assert_eq!(complete, [vec![false; boots - 1], vec![true]].concat(), "{verdict}");
    let written: u64 = found.iter().map(|boot| boot["last_sequence"].as_u64().unwrap()).sum();
    assert_eq!(records as u64, written);
    println!("the audit log's {written} records verify");
}

/// The chains of hosts that still run verify, and have an end for every VM but the service VMs.
pub fn check_that_all_has_ended(xoar: &Xoar) {
    let open = || {
        let mut open = BTreeMap::<String, i64>::new();
        for record in rows(xoar, &["log", "--limit", "1000000"]) {
            let step = match record["kind"].as_str() {
                Some("create") => 1,
                Some("destroy") => -1,
                _ => continue,
            };
            *open.entry(format!("{} {}", record["host"], record["serial"])).or_default() += step;
        }
        open.values().filter(|count| **count != 0).count()
    };
    let services = 2 * xoar.json(&["list", "--services"]).as_array().unwrap().len();
    wait_until("the record of each VM's end", || open() == services);
    xoar.xoar(&["audit", "verify"]).ok();
}
