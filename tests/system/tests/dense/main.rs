//! Hosts that are filled with `configs/guests/hello.cfg`. Only `make soak` has the time for them.

mod crowd;

use system_harness::{Host, HostBuilder, part, wait_until};

use crowd::Crowd;

/// The creates at each end whose costs are compared.
const SAMPLE: usize = 50;
/// Xen keeps the tables of ports and mappings that the service VMs have grown. That is less than it
/// takes for one guest's page tables.
const SLACK_KIB: u64 = 1024;

fn with_hello(folder: &str) -> HostBuilder {
    Host::lab(folder).volume("hello", part("bin/hello"))
}

fn median(costs: &[u64]) -> f64 {
    let mut costs = costs.to_vec();
    costs.sort_unstable();
    costs[costs.len() / 2] as f64
}

/// Pings all guests across a restart of NetBack, and destroys them all at once.
fn use_and_destroy(host: &Host, crowd: Crowd, free_before: u64) {
    let addresses = crowd.read_consoles();
    host.xoar(&["service", "restart", "netback"]).ok();
    crowd::ping_each(host, &addresses);
    crowd.destroy_at_once();
    wait_until("Xen's memory to come back", || host.free_kib().abs_diff(free_before) <= SLACK_KIB);
    println!("{} KiB less is free than before", free_before.saturating_sub(host.free_kib()));
    assert_eq!(host.guest_names(), [""; 0]);
    host.assert_xen_is_well();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_dense_host_runs_a_thousand_guests_and_the_last_cost_what_the_first_did() {
    let host = with_hello("configs/hosts/dense").counting_instructions().boot();
    let (free_before, mut crowd) = (host.free_kib(), Crowd::new(&host));
    let costs = Vec::from_iter((0..1000).map(|_| host.instructions_of(|| crowd.add())));
    for (hundreds, costs) in costs.chunks(100).enumerate() {
        let (middle, mean) = (median(costs) / 1e6, costs.iter().sum::<u64>() as f64 / 1e8);
        println!(
            "from guest {hundreds}00: median {middle:.2}, mean {mean:.2} million instructions"
        );
    }
    println!("each guest takes {} KiB", (free_before - host.free_kib()) / 1000);
    let ratio = median(&costs[costs.len() - SAMPLE..]) / median(&costs[..SAMPLE]);
    println!("the last creates cost {ratio:.3} times the first");
    use_and_destroy(&host, crowd, free_before);
    assert!(ratio <= 1.2);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_default_host_runs_250_guests() {
    let host = with_hello("configs/hosts/public-cloud").boot();
    let (free_before, mut crowd) = (host.free_kib(), Crowd::new(&host));
    (0..250).for_each(|_| crowd.add());
    use_and_destroy(&host, crowd, free_before);
}
