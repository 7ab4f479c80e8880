//! Rules by name.

use std::time::{Duration, Instant};

use system_harness::soak;

use crate::{
    HOST, JOB, ROUTER, RULES, SERVER, SERVER_6, allow_only, assert_logged, is_dropped, scene,
};

#[test]
fn an_allowed_name_works_and_another_name_the_bare_address_and_ipv6_fail_and_are_logged() {
    let mut scene = scene();
    assert_eq!(scene.job.run("wget -q -O - http://www.example.org/page").ok(), "welcome");
    let sent = scene
        .job
        .run("head -c 200000 /dev/urandom >/tmp/file; (echo welcome; cat /tmp/file) | md5sum")
        .ok();
    assert_eq!(scene.job.run("nc db.example.org 5432 </tmp/file | md5sum").ok(), sent);
    let hello = |name| format!("nc git.example.org 443 -e ssl_client -s 0 -n {name}");
    let _ = scene.job.run(&hello("git.example.org"));
    let seen = scene.seen();
    assert!(
        seen.contains(&format!("call 443 from {JOB}")) && seen.contains("git.example.org"),
        "{seen}"
    );

    // The site has one address for all of these.
    let _ = scene.job.run(&hello("other.test"));
    scene.job.run("wget -q -O - --header 'Host: other.test' http://www.example.org/page").fails();
    scene.misses("db.example.org", 8080);
    for address in [SERVER, SERVER_6] {
        is_dropped(
            &mut scene.job,
            &format!("nc {address} 5432"),
            &format!("refused out tcp {address} 5432"),
        );
    }
    assert_eq!(scene.seen(), "");
    assert_logged(&[
        "allowed out http www.example.org 80",
        "allowed out tcp db.example.org 5432",
        "allowed out tls git.example.org 443",
        "refused out tls other.test 443",
        "refused out http other.test 80",
        "refused out tcp db.example.org 8080",
    ]);

    // Nothing but the rules has stopped those.
    allow_only(&["tcp:any:5432"]);
    scene.reaches(SERVER, 5432);
    scene.reaches(SERVER_6, 5432);
}

#[test]
fn a_refused_name_never_reaches_the_resolver() {
    let mut scene = scene();
    for resolver in [ROUTER, SERVER] {
        let answer = scene.job.run(&format!("nslookup secret.other.test {resolver}")).fails();
        assert!(answer.contains("NXDOMAIN"), "{answer}");
    }
    scene.misses("example.org.other.test", 5432);
    let by_ipv6 = format!("nslookup secret.other.test {SERVER_6}");
    is_dropped(&mut scene.job, &by_ipv6, &format!("refused out udp {SERVER_6} 53"));
    assert_eq!(scene.seen(), "");
    assert_logged(&["refused out dns secret.other.test -"]);

    // An allowed name reaches it only when the guest connects.
    assert!(scene.job.run("nslookup new.example.org").ok().contains("Address: 198.1"));
    assert_eq!(scene.seen(), "");
    let _ = scene.job.run("nc new.example.org 443 -e ssl_client -s 0 -n new.example.org");
    assert!(scene.seen().contains("query new example org"));
}

#[test]
fn nothing_leaks_while_netback_restarts_every_second_or_after_the_gate_dies() {
    let mut scene = scene();
    scene.hold_open("db.example.org", 5432);
    scene.seen();
    let tries = format!(
        "ping -q -i 0.02 {SERVER} & \
         while :; do timeout 1 nslookup secret.other.test; done & \
         while :; do traceroute -n -f 9 -m 9 -q 1 -w 1 -p 8 {SERVER}; done & \
         while :; do nc -w 1 {SERVER} 8080; done"
    );
    scene.job.run(&format!("(setsid sh -c 'echo $$ >/tmp/tries; {tries}' >/dev/null 2>&1 &)")).ok();
    let (before, restarts) = (HOST.restarts("netback"), soak(5, 100));
    for _ in 0..restarts {
        let began = Instant::now();
        HOST.xoar(&["service", "restart", "netback"]).ok();
        std::thread::sleep(Duration::from_secs(1).saturating_sub(began.elapsed()));
    }
    assert!(HOST.restarts("netback") >= before + restarts);
    scene.job.run("echo survived >&7").ok();
    scene.await_echo("survived");

    // No new Gate can be built while the Builder is held.
    HOST.xoar(&["service", "hold", "builder"]).ok();
    HOST.xoar(&["destroy", "gate/job"]).ok();
    scene.job.run("echo lost >&7; timeout 2 nslookup db.example.org").fails();
    HOST.xoar(&["service", "restart", "netback"]).ok();
    scene.job.run("timeout 1 nslookup db.example.org").fails();
    assert_eq!(scene.seen(), "");
    assert_eq!(scene.site.run("awk '/^Icmp: [0-9]/ { print $10 }' /proc/net/snmp").ok(), "0");
    HOST.xoar(&["service", "release", "builder"]).ok();

    scene.await_echo("ended");
    scene.job.run("kill -- -$(cat /tmp/tries); ! grep lost /tmp/echoed").ok();
    scene.reaches("db.example.org", 5432);
    assert_logged(&[
        &format!("refused out icmp {SERVER} -"),
        &format!("refused out udp {SERVER} 9"),
    ]);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_transfer_by_name_arrives_whole_while_netback_restarts() {
    let mut scene = scene();
    let make = "head -c 4000000 /dev/urandom >/tmp/www/large; md5sum </tmp/www/large";
    let page = scene.site.run(make).ok();
    let fetch = "wget -q -O /tmp/large http://www.example.org/large; md5sum </tmp/large";
    assert_eq!(scene.job.run(fetch).ok(), page);
    let echo = scene.job.run("(echo welcome; cat /tmp/large) | md5sum").ok();

    // It downloads, and then sends and receives at once.
    let both = format!("{fetch}; nc db.example.org 5432 </tmp/large | md5sum");
    let rounds = format!("until [ -e /tmp/enough ]; do {both}; done; echo ended");
    scene.job.run(&format!("rm -f /tmp/enough; ( ({rounds}) >/tmp/echoed &)")).ok();
    let before = HOST.restarts("netback");
    while scene.job.run("wc -l </tmp/echoed").ok().parse::<u32>().unwrap() < 4 {
        assert!(HOST.restarts("netback") < before + 200, "the transfers have stalled");
        let began = Instant::now();
        HOST.xoar(&["service", "restart", "netback"]).ok();
        std::thread::sleep(Duration::from_secs(2).saturating_sub(began.elapsed()));
    }
    scene.job.run(": >/tmp/enough").ok();
    scene.await_echo("ended");
    let sums = scene.job.run("grep -v ended /tmp/echoed; rm /tmp/large").ok();
    for (sum, wanted) in sums.lines().zip([page, echo].iter().cycle()) {
        assert_eq!(sum, wanted);
    }
}

#[test]
fn a_revoked_name_loses_its_open_connections() {
    let mut scene = scene();
    scene.hold_open("db.example.org", 5432);
    HOST.xoar(&["network-revoke", "job", "--all"]).ok();
    scene.await_echo("ended");
    allow_only(&RULES[..2]);
    scene.misses("db.example.org", 5432);
}
