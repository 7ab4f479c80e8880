//! Rules by address, their changes, and their record.

use system_harness::{sha256, wait_until};

use crate::{HOST, JOB, ROUTER, SERVER, allow_only, assert_logged, is_dropped, scene};

#[test]
fn a_security_group_opens_one_port_inward_and_a_change_outlasts_a_rollback() {
    let mut scene = scene();
    scene.job.run("echo welcome >/tmp/page; httpd -h /tmp -p 80; httpd -h /tmp -p 81").ok();
    let fetch = |port| format!("wget -q -O - http://{JOB}:{port}/page");
    allow_only(&["in:tcp:192.0.2.0/24:80", &format!("tcp:{SERVER}:8080")]);
    assert_eq!(scene.site.run(&fetch(80)).ok(), "welcome");
    let refused = |port| format!("refused in tcp {ROUTER} {port}");
    is_dropped(&mut scene.site, &fetch(81), &refused(81));
    scene.hold_open(SERVER, 8080);

    HOST.xoar(&["network-revoke", "job", "in:tcp:192.0.2.0/24:80"]).ok();
    assert_logged(&[&format!("allowed in tcp {ROUTER} 80")]);
    HOST.xoar(&["service", "restart", "netback"]).ok();
    scene.job.run("echo survived >&7").ok();
    scene.await_echo("survived");
    is_dropped(&mut scene.site, &fetch(80), &refused(80));
    assert!(!HOST.serial().contains("recovery box was wrong"));
    scene.job.run("killall nc").ok();
    scene.await_echo("ended");
}

#[test]
fn the_audit_log_has_the_hash_of_each_set_of_rules_and_a_mistyped_one_changes_nothing() {
    let _scene = scene();
    allow_only(&["UDP: 192.0.2.0/24 :123", "icmp:any"]);
    let hash = sha256(b"icmp:any\nudp:192.0.2.0/24:123\n");
    let refusal = HOST.xoar(&["network-allow", "job", "tcp:any:22", "tcp:192.0.2.0/2:22"]).fails();
    assert!(refusal.contains("192.0.2.0 is not where a network of /2 starts"), "{refusal}");
    assert_eq!(HOST.json(&["network-rules", "job"])[0]["hash"], hash);
    wait_until("the manifest's record", || {
        let records = HOST.json(&["audit", "log", "--vm", "job", "--kind", "manifest"]);
        let last = records.as_array().unwrap().last().unwrap();
        last["image_hash"] == hash && last["detail"] == "vif 0: job"
    });
}
