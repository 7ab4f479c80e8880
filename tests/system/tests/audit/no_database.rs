//! A host with no `audit` setting, up to the day on which it gets a database.

use system_harness::{Host, Value, Xoar, part};

use crate::script::{create_paused, paused, wait_for_record};
use crate::{columns, text};

const HOST: &str = "configs/hosts/public-cloud";

fn ask(xoar: &Xoar, question: &[&str], fields: &[&str]) -> Vec<String> {
    columns(xoar.json(&[&["audit"], question].concat()).as_array().unwrap(), fields)
}

fn complete(xoar: &Xoar) -> Vec<String> {
    let verdict: Value = xoar.json(&["audit", "verify"]);
    columns(verdict["hosts"][0]["boots"].as_array().unwrap(), &["complete"])
}

#[test]
fn a_host_with_no_database_answers_from_its_disk_and_ships_once_it_has_one() {
    let host = Host::lab(HOST).volume("tiny", part("bin/pciback")).boot();
    host.xoar(&["host", "set-clock", "2020-01-01T00:00:00Z"]).ok();
    create_paused(&host, "unheard", true);
    host.xoar(&["destroy", "unheard"]).ok();
    let lately = ["exposed", "netback", "--from", "1h ago"];
    assert_eq!(ask(&host, &lately, &["guest", "ended_by"]), ["unheard unlink"]);
    let status = &host.json(&["info"])["audit"];
    assert!(status["database"].is_null() && status["backlog"].as_u64() > Some(8), "{status}");

    let host = host.power_off().with_audit().boot();
    wait_for_record(&host, "unheard", "destroy");
    assert_eq!(ask(&host, &lately, &["guest", "ended_by"]), ["unheard unlink"]);
    create_paused(&host, "heard", false);
    wait_for_record(&host, "heard", "create");
    assert_eq!(complete(&host), ["true", "false"]);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_host_with_no_database_never_runs_out_of_ring() {
    let lab = Host::lab("tests/hosts/audit");
    let spool = lab.file("spool", vec![0; 24 << 10]);
    let host = lab.volume("audit-spool", spool).volume("tiny", part("bin/pciback")).boot();
    // Eight records each: more than the ring's 96 and the spool's 32 together.
    for number in 0..18 {
        let name = format!("brief{number}");
        paused(&host, &name).vif("bridge=xenbr0").create(&["-p"]).ok();
        host.xoar(&["destroy", &name]).ok();
    }
    let answer = host.xoar(&["audit", "exposed", "netback"]);
    assert!(answer.stderr.contains("warning: audited lacks records 1 to "), "{}", answer.stderr);
    let answer = answer.ok();
    assert!(answer.contains("brief17") && !answer.contains("brief0"), "{answer}");
    assert!(text(&host.json(&["info"])["audit"]["dropped"]) != "0");
}
