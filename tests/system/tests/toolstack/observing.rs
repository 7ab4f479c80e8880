//! `xoar top`, `vcpu-list`, `metrics`, `events`, and the logs of the boot VMs.

use system_harness::Value;

use crate::{HOST, json, press, xoar};

#[test]
fn top_vcpu_list_and_the_metrics_agree_on_a_guest_whatever_its_name() {
    HOST.tiny_guest("odd")
        .set(r#"name='o"d\\d'"#)
        .set("vcpus=2")
        .vif("bridge=spare")
        .create(&[])
        .ok();
    let name = r#"o"d\d"#;
    HOST.xoar(&["wait", name, "--for", "waiting for a key"]).ok();
    let cells = |text: &str, row: usize| -> Vec<String> {
        text.lines().nth(row).expect(text).split_whitespace().map(String::from).collect()
    };

    let vcpus = xoar("vcpu-list").ok();
    assert_eq!(cells(&vcpus, 0)[..6], ["Name", "ID", "VCPU", "CPU", "State", "Time(s)"]);
    assert_eq!([&cells(&vcpus, 1)[0], &cells(&vcpus, 1)[2]], [name, "0"]);
    assert_eq!(cells(&vcpus, 2)[2..5], ["1", "-", "--p"]);

    let top = xoar("top -b -i 1 -d 0.1").ok();
    let shown: Vec<_> = cells(&top, 0).into_iter().zip(cells(&top, 1)).collect();
    for (column, value) in [("NAME", name), ("MEM(k)", "8192"), ("VCPUS", "2"), ("NETS", "1")] {
        assert!(shown.contains(&(column.into(), value.into())), "{top}");
    }
    let busy = json("top --services -d 0.1");
    assert!(busy[0]["cpu_percent"].as_f64() > Some(0.0), "{busy}");

    let metrics = xoar("metrics").ok();
    for line in [
        r#"xoar_guest_memory_bytes{name="o\"d\\d"} 8388608"#,
        r#"xoar_service_guests{class="netback",name="netback-spare"} 1"#,
        "# TYPE xoar_service_restarts_total counter",
        "# TYPE xoar_xenstore_watches gauge",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} in {metrics}");
    }
    HOST.xoar(&["destroy", name]).ok();
}

#[test]
fn the_events_tell_what_happens_to_a_guest_and_admit_a_gap() {
    HOST.tiny_guest("actor").create(&[]).ok();
    xoar("rename actor star").ok();
    press("star", "c");
    assert_eq!(xoar("wait star").status, 3);
    let past = xoar("--json events --past").ok();
    let events = past.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let told =
        events.map(|event| format!("{} {}", event["kind"], event["subject"]).replace('"', ""));
    let told = Vec::from_iter(told);
    let expected = [
        "guest_started actor",
        "request POST /v1/guests",
        "guest_renamed star",
        "request POST /v1/guests/actor/rename",
        "guest_ended star",
    ];
    assert_eq!(told[told.len() - expected.len()..], expected);

    let route = ("GET", "/v1/events?follow=false&after=earlier-1");
    let stream = HOST.curl("toolstack", Some("toolstack"), route, b"").ok();
    assert!(stream.lines().nth(1).unwrap().contains(r#""kind":"lost""#), "{stream}");
}

#[test]
fn the_logs_outlive_the_boot_vms() {
    assert!(xoar("service logs pciback").ok().contains("netback"));
    assert!(!xoar("service logs bootstrapper").ok().is_empty());
}
