//! What the Toolstack refuses, each time with one clear message and nothing left behind.

use system_harness::{Value, noise, sha256};

use crate::traces::Traces;
use crate::{HOST, json, serial_number, xoar};

/// Makes a domain, and returns the serial number that it used up.
fn spend_a_serial() -> u64 {
    HOST.tiny_guest("counter").create(&["-p"]).ok();
    let serial = serial_number("counter");
    xoar("destroy counter").ok();
    serial
}

#[track_caller]
fn assert_refused(setting: &str, expected: &[&str]) {
    let message = HOST.tiny_guest("doomed").set(setting).create(&["-q"]).fails();
    assert_eq!(message.lines().count(), 1, "{setting}: {message}");
    assert!(expected.iter().all(|words| message.contains(words)), "{setting}: {message}");
}

fn api(route: (&str, &str), body: &[u8]) -> Value {
    serde_json::from_str(&HOST.curl("toolstack", Some("toolstack"), route, body).ok()).unwrap()
}

#[test]
fn a_create_that_cannot_work_is_refused_before_a_domain_is_made() {
    let (first, traces) = (spend_a_serial(), Traces::now());

    // The command would find these two faults itself, and not send them.
    let create = |config: &str| {
        let request = serde_json::json!({ "config": config });
        api(("POST", "/v1/guests"), request.to_string().as_bytes())
    };
    let bad = create("name = 'doomed'\nmemory = '2G'\n");
    assert_eq!((&bad["kind"], &bad["line"]), (&"invalid".into(), &2.into()), "{bad}");
    assert_eq!(create("name = 'doomed'\ntype = 'hvm'\nvtpm = ['a']\n")["kind"], "unsupported");

    assert_refused("kernel='text'", &["`text` is not a kernel"]);
    assert_refused("kernel='half-linux'", &["`half-linux` is cut short"]);
    assert_refused("kernel='half-elf'", &["`half-elf`", "cut short"]);
    assert_refused("kernel='overlapping'", &["`overlapping`", "segment 1 overlaps"]);
    assert_refused("kernel='wrapping'", &["`wrapping`", "segment 1", "ends above"]);
    assert_refused("kernel='/boot/absent'", &["no volume `absent` or `boot+absent` on blkback"]);
    assert_refused("disk=['/dev/vg/absent,raw,xvda,rw']", &["xvda", "no volume `absent`"]);
    assert_refused("vif=['bridge=br9']", &["no bridge `br9`", "spare, xenbr0"]);
    assert_refused("memory=65536", &["asks for 65536 MiB", "are free", "service VMs hold"]);
    assert_refused("kernel='vmlinuz'", &["too little memory", "raise `memory`"]);

    traces.assert_unchanged();
    assert_eq!(spend_a_serial(), first + 1, "a refused create made a domain");
}

#[test]
fn a_create_that_fails_late_is_undone() {
    let vif = "bridge=xenbr0,mac=00:16:3e:00:00:07";
    HOST.tiny_guest("first").vif(vif).create(&[]).ok();
    let traces = Traces::now();
    // Only NetBack knows that the address is taken.
    assert_refused(&format!("vif=['bridge=spare','{vif}']"), &["vif 1", "backend refuses"]);
    assert_refused("kernel='endless'", &["`endless` unpacks to more than its limit"]);
    assert_refused("name='first'", &["`first` exists"]);
    traces.assert_unchanged();
    xoar("destroy first").ok();
}

#[test]
fn a_seventeenth_vif_is_not_attached() {
    let guest = (0..16).fold(HOST.tiny_guest("full"), |guest, _| guest.vif("bridge=xenbr0"));
    guest.create(&["-p"]).ok();
    let traces = Traces::now();
    let message = xoar("network-attach full bridge=xenbr0").fails();
    assert!(message.contains("at most 16"), "{message}");
    traces.assert_unchanged();
    xoar("destroy full").ok();
}

#[test]
fn a_volume_has_one_writer_and_is_not_deleted_under_it() {
    xoar("volume create single 1M").ok();
    HOST.tiny_guest("writer").disk("single,raw,xvda,rw").create(&[]).ok();
    assert_refused("disk=['single,raw,xvda,ro']", &["`single` is in use by writer"]);
    assert!(xoar("volume delete single").fails().contains("in use"));
    xoar("destroy writer").ok();
    xoar("volume delete single").ok();
}

#[test]
fn an_import_with_the_wrong_checksum_leaves_no_volume() {
    let content = noise(70_001, 3);
    let import = |sha256: &str| {
        api(("PUT", &format!("/v1/volumes/checked/content?sha256={sha256}")), &content)
    };
    assert_eq!(import(&sha256(b"other"))["kind"], "invalid");
    assert!(!xoar("volume list").ok().contains("checked"));
    assert_eq!(import(&sha256(&content))["size_bytes"], 70_001);
}

#[test]
fn an_attach_that_does_not_connect_shows_both_ends_and_is_undone() {
    // This guest has no drivers.
    HOST.tiny_guest("deaf").create(&[]).ok();
    let traces = Traces::now();
    let message = xoar("block-attach deaf text,raw,xvdb,ro --timeout 1").fails();
    assert!(message.contains("frontend is initialising and its backend is"), "{message}");
    assert_eq!(json("block-list deaf"), serde_json::json!([]));
    assert_eq!(Traces::now().graph, traces.graph);
    xoar("destroy deaf").ok();
}

#[test]
fn a_body_over_the_limit_is_refused() {
    assert_eq!(api(("POST", "/v1/guests"), &vec![b' '; (256 << 10) + 1])["kind"], "too_large");
}
