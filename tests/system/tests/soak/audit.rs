//! The audit log against what the test did, with the host off.

use std::collections::{BTreeMap, BTreeSet};

use system_tests::{Value, Xoar};

use crate::churn::History;
use crate::host::list;

/// `earlier` are the lifecycles of the boots that lost power, and with it their last records.
pub fn check(xoar: &Xoar, cuts: usize, earlier: &[String], history: &History) {
    let verdict = xoar.json(&["audit", "verify"]);
    let boots = verdict["hosts"][0]["boots"].as_array().unwrap();
    let complete = Vec::from_iter(boots.iter().map(|boot| boot["complete"] == true));
    assert_eq!(complete, [vec![false; cuts], vec![true]].concat(), "{verdict}");

    let log = list(xoar, &["audit", "log"]);
    let written: u64 = boots.iter().map(|boot| boot["last_sequence"].as_u64().unwrap()).sum();
    assert_eq!(log.len() as u64, written);
    let mut records = BTreeMap::<&str, Vec<&Value>>::new();
    for record in &log {
        let subject = record["subject"].as_str().filter(|name| name.starts_with("life-"));
        subject.into_iter().for_each(|name| records.entry(name).or_default().push(record));
    }
    for (name, records) in &records {
        let count = |kind: &str| records.iter().filter(|record| record["kind"] == kind).count();
        if history.attempts.iter().any(|attempt| attempt == name) {
            assert_eq!(
                [count("create"), count("link")],
                [count("destroy"), count("unlink")],
                "{name}"
            );
        } else {
            assert!(earlier.iter().any(|attempt| attempt == name), "nobody asked for {name}");
        }
    }

    let exposed = |service| -> BTreeSet<String> {
        let rows = list(xoar, &["audit", "exposed", service]);
        rows.iter().map(|row| row["guest"].as_str().unwrap().into()).collect()
    };
    let (to_netback, to_blkback) = (exposed("netback"), exposed("blkback"));
    for (name, life) in &history.lives {
        let started = records[&**name].iter().filter(|record| record["kind"] == "unpause");
        let serials = Vec::from_iter(started.map(|record| record["serial"].as_u64().unwrap()));
        assert_eq!(serials, life.serials, "{name}");
        let found = (to_netback.contains(name), to_blkback.contains(name));
        assert_eq!(found, (life.had_vif, life.had_disk), "{name}");
    }
    println!("the audit log's {written} records match");
}
