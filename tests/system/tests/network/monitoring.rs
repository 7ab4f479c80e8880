//! The guests' counters, and the alert rules and the scrape config in Debian's Prometheus.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command};

use manual::Runner;
use system_harness::{GATEWAY, Output, Value, part, repository, wait_for};

use crate::HOST;
use crate::restarts::guest_on;

const RULES: &str = "configs/prometheus/xoar.rules.yml";

/// The value of one series, which is written as in the text format.
#[track_caller]
pub fn metric(series: &str) -> f64 {
    // A NetBack that is being rolled back has not reported a new vif yet.
    wait_for(series, || {
        let all = HOST.xoar(&["metrics"]).ok();
        all.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
    })
}

fn promtool(arguments: &[&str], input: &str) -> Output {
    let mut promtool = Command::new(part("prometheus/promtool"));
    Output::of(promtool.args(arguments).current_dir(repository("")), input.as_bytes())
}

#[test]
fn each_alert_fires_when_it_should_and_only_then() {
    const CASES: &str = "tests/system/tests/network/alerts.yml";
    promtool(&["test", "rules", CASES], "").ok();
    let [rules, cases] = [RULES, CASES].map(|file| fs::read_to_string(repository(file)).unwrap());
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(cases.contains(&format!("alertname=\"{alert}\"")), "{alert} has no case");
    }
}

/// Dropping it ends the server.
struct Prometheus {
    server: Child,
    address: String,
}

impl Prometheus {
    /// Starts it on loopback with the manual's config, and with the lab in place of its host.
    fn start() -> Self {
        HOST.issue("toolstack", "prometheus", &["--read-only"]);
        let (target, credentials) = HOST.lab_context("prometheus");
        let mut config = Runner::Network.examples().remove(1).text;
        for (shown, real) in [
            ("192.0.2.10:443", target),
            ("/etc/prometheus/rack4", credentials),
            ("/usr/share/xoar", repository("").display().to_string()),
            ("scrape_interval: 30s", "scrape_interval: 5s".into()),
        ] {
            assert!(config.contains(shown), "the manual's config has no {shown}");
            config = config.replace(shown, &real);
        }
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        let mut server = Command::new("setpriv");
        server.args(["--pdeathsig", "KILL"]).arg(part("prometheus/prometheus"));
        server.args(["--config.file", &HOST.file("prometheus.yml", config)]);
        server.args(["--web.listen-address", &free.to_string(), "--storage.tsdb.path", "tsdb"]);
        server.stderr(File::create(HOST.home().join("prometheus.log")).unwrap());
        Self { server: server.current_dir(HOST.home()).spawn().unwrap(), address: free.to_string() }
    }

    fn ask(&self, path: &str) -> Option<Value> {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--noproxy", "*"]);
        let answer = Output::of(curl.arg(format!("http://{}/api/v1/{path}", self.address)), b"");
        Some(serde_json::from_str::<Value>(&answer.stdout).ok()?["data"].take())
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

#[test]
fn counters_outlast_a_rollback_and_prometheus_scrapes_every_metric_that_the_rules_name() {
    let mut guest = guest_on("intel");
    let prometheus = Prometheus::start();
    let counts = || {
        let all = &HOST.json(&["top", "-d", "0.01"])[0];
        ["transmit_bytes", "receive_bytes", "transmit_packets", "receive_packets", "transmit_drops"]
            .map(|key| all[key].as_u64().unwrap())
    };
    let before = counts();
    guest.run(&format!("ping -A -c 20 -s 1400 {GATEWAY} | grep ' packets received'")).ok();
    // The bridge's MTU stops these two.
    guest.run(&format!("ip link set $dev mtu 2000; ping -A -c 2 -W 1 -s 1900 {GATEWAY}")).fails();
    guest.run("ip link set $dev mtu 1500").ok();
    HOST.wait_for_serial("dropped a frame because it is longer than the MTU of 1500");
    HOST.xoar(&["service", "restart", "netback-intel"]).ok();
    // A NetBack that its timer has just rolled back may repeat earlier numbers.
    let after = wait_for("the drops", || Some(counts()).filter(|it| it[4] >= before[4] + 2));
    let [sent, received, packets_out, packets_in] = [0, 1, 2, 3].map(|at| after[at] - before[at]);
    // Linux sends a little of its own, and a rollback by the timer may lose a ping.
    assert!(
        [sent, received].iter().all(|bytes| (19 * 1442..22 * 1442).contains(bytes)),
        "{after:?}"
    );
    assert!(packets_out >= 20 && packets_in >= 19, "{before:?} {after:?}");
    let series = r#"xoar_guest_network_receive_bytes_total{name="downloader",vif="1"}"#;
    assert!(metric(series) >= received as f64);
    let top = HOST.xoar(&["top", "--summary", "-i", "1", "-d", "0.01"]).ok();
    assert!(top.contains("\nAudit backlog: ") && top.contains(" NETTX(k) "), "{top}");

    promtool(&["check", "metrics"], &(HOST.xoar(&["metrics"]).ok() + "\n")).ok();
    let scraped = wait_for("a scrape", || {
        let names =
            serde_json::from_value::<BTreeSet<String>>(prometheus.ask("label/__name__/values")?);
        names.ok().filter(|names| {
            ["xoar_guest_network_receive_bytes_total", "xoar_guest_disk_paused"]
                .iter()
                .all(|it| names.contains(*it))
        })
    });
    let rules = prometheus.ask("rules").unwrap()["groups"].take();
    let rules =
        rules.as_array().unwrap().iter().flat_map(|group| group["rules"].as_array().unwrap());
    let queries = Vec::from_iter(rules.map(|rule| rule["query"].as_str().unwrap()));
    let words = queries.iter().flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_'));
    let named =
        BTreeSet::from_iter(words.filter(|word| word.starts_with("xoar_")).map(String::from));
    assert!(named.len() > 10 && named.is_subset(&scraped), "{:?}", named.difference(&scraped));
}
