//! A guest's download through NetBack: beside Linux's own backend, and under restarts.
//!
//! One host has a NetBack and a NIC for each variant, and one guest has a vif on each. The
//! variants take turns, and those that are not being measured are held.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use system_tests::{Guest, Host, Output, WebServer, noise, part, repository, wait_until};

use crate::results::{Better, Results};

const RUNS: usize = 3;
/// A whole number of every variant's periods, near enough.
const WINDOW: Duration = Duration::from_millis(20_400);
const PLAIN: &str = "plain";
const KERNEL: &str = "kernel";
/// Each name is that of a NetBack and of its bridge.
const RESTARTED: [(&str, &str); 4] = [
    ("fast-10s", r#""10s", "mode=fast""#),
    ("slow-10s", r#""10s", "mode=slow""#),
    ("fast-1s", r#""1s", "mode=fast""#),
    ("slow-1s", r#""1s", "mode=slow""#),
];

pub fn run(results: &mut Results) {
    Output::of(&mut Command::new(repository("tests/probes/kernel-netback/build.sh")), b"").ok();
    let names: Vec<_> =
        [PLAIN, KERNEL].into_iter().chain(RESTARTED.map(|(name, _)| name)).collect();
    let host = boot(&names);
    let mut guest = host.guest("downloader").start();
    for name in &names {
        let spec = format!("bridge={name},backend={name}");
        host.xoar(&["network-attach", "downloader", &spec]).ok();
        host.xoar(&["service", "hold", name]).ok();
    }

    let (mut rates, mut outages) = (vec![Vec::new(); names.len()], vec![Vec::new(); names.len()]);
    for _ in 0..RUNS {
        for (index, name) in names.iter().enumerate() {
            host.xoar(&["service", "release", name]).ok();
            guest
                .run(&format!(
                    "ip link set eth{index} up; ip address add 10.0.2.20/24 dev eth{index}"
                ))
                .ok();
            let rate = download(&host, name, &mut guest);
            println!("{name}: {rate:.2} MiB/s");
            rates[index].push(rate);
            if name.ends_with("-1s") {
                outages[index].push(longest_ping(&mut guest));
            }
            guest.run(&format!("ip address flush dev eth{index}")).ok();
            host.xoar(&["service", "hold", name]).ok();
        }
    }

    results.record("wget-backend", "MiB/s", Better::Higher, &rates[0], &rates[1]);
    for (index, name) in names.iter().enumerate().skip(2) {
        results.record(
            &format!("wget-restart-{name}"),
            "MiB/s",
            Better::Higher,
            &rates[index],
            &rates[0],
        );
        if !outages[index].is_empty() {
            results.record(
                &format!("netback-outage-{name}"),
                "ms",
                Better::Lower,
                &outages[index],
                &[],
            );
        }
    }
}

fn boot(names: &[&str]) -> Host {
    let folder = Host::fresh_home();
    let write = |name: &str, text: String| {
        std::fs::write(folder.join(format!("{name}.cfg")), text).expect("writing a host's file");
    };
    let netback = |name: &str, image: &str, policy: &str| {
        let block = format!(
            "assign_pci_class('network')\nallow_delegation('toolstack')\nrestart_policy [{policy}]"
        );
        write(
            name,
            format!("name = '{name}'\nclass = 'netback'\n{image}\nserviceVM {{\n{block}\n}}\n"),
        );
    };
    let ours = "image = 'netback'\nmemory = 56";
    let linux = format!(
        "image = {:?}\nramdisk = {:?}\nmemory = 192\nextra = 'console=hvc0 quiet clearcpuid=4 \
         lpj=10000000 random.trust_cpu=on mitigations=off pci=conf1,lastbus=1'",
        part("kernel-netback/vmlinux"),
        part("kernel-netback/initrd"),
    );
    // Nothing asks for an `event` restart, so the API's NetBack and the baselines are left alone.
    netback("netback", ours, "event");
    netback(PLAIN, ours, "event");
    netback(KERNEL, &linux, "event");
    for (name, timer) in RESTARTED {
        netback(name, ours, &format!("timer, {timer}"));
    }
    let mut bridges = vec!["name=xenbr0,backend=netback".to_owned()];
    bridges.extend(names.iter().map(|name| format!("name={name},backend={name}")));
    let base = repository("configs/hosts/public-cloud");
    write("host", format!("base = {base:?}\nbridge = {bridges:?}\n"));
    Host::lab(folder).boot()
}

/// In MiB/s, once the buffers between the server and the guest are full.
fn download(host: &Host, name: &str, guest: &mut Guest) -> f64 {
    let server = WebServer::endless(host, noise(1 << 20, 1));
    guest.begin(&format!("wget -q -O /dev/null {}", WebServer::URL));
    wait_until("the download to start", || server.sent() > 8 << 20);
    // A release starts the timer anew, so the first rollback after it is not a usual one.
    let restarts = host.restarts(name);
    wait_until("a rollback", || [PLAIN, KERNEL].contains(&name) || host.restarts(name) > restarts);
    sleep(Duration::from_secs(2));
    let (start, before) = (Instant::now(), server.sent());
    sleep(WINDOW);
    let rate = (server.sent() - before) as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64();
    server.finish();
    guest.finish().ok();
    rate
}

/// In ms. A ping waits in its ring while NetBack is away, so the slowest one shows the outage.
fn longest_ping(guest: &mut Guest) -> f64 {
    let summary = guest.run("ping -q -i 0.02 -w 5 10.0.2.1").ok();
    let longest =
        summary.rsplit('/').next().and_then(|text| text.strip_suffix(" ms")?.parse().ok());
    longest.unwrap_or_else(|| panic!("no round-trip times in: {summary}"))
}
