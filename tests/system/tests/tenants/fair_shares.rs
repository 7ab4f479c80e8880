//! P12: Xen holds each tenant to its memory, and to its share of the CPUs.

use system_harness::{Guest, wait_until};

use crate::Tenant;

#[test]
fn a_tenant_grows_its_guests_only_within_its_limit() {
    let (_, b) = Tenant::both();
    b.tiny_guest("stubborn").set("memory=32").create(&[]).ok();
    b.tiny_guest("growing").set("maxmem=128").create(&[]).ok();
    // The Toolstack leaves this check to Xen.
    b.run("mem-set growing 32").ok();
    let refusal = || b.run("mem-set growing 33").fails();
    assert!(refusal().contains("limit of 64 MiB"));
    // This guest has no balloon driver, so it gives nothing back.
    b.run("mem-set stubborn 8").ok();
    assert!(refusal().contains("limit of 64 MiB"));
    let message = b.tiny_guest("more").create(&[]).fails();
    assert!(message.contains("has reached its limit"), "{message}");
    b.run("destroy stubborn").ok();
    b.run("mem-set growing 64").ok();
}

#[test]
fn a_tenants_weights_and_pins_take_no_cpu_time_from_another() {
    let (a, b) = Tenant::both();
    let cpu = a.json(&["info"])["nr_cpus"].as_u64().unwrap() - 1;
    let spinner = |tenant: &Tenant, name: &str, weight: u32| -> Guest {
        let guest = tenant.tiny_guest(name).set(&format!("cpu_weight={weight}"));
        guest.set(&format!("cpus='{cpu}'")).create(&[]).ok();
        tenant.guest(name).connect()
    };
    let mut guests =
        [spinner(&a, "heavy", 60_000), spinner(&a, "light", 20_000), spinner(&b, "modest", 1)];
    for guest in &mut guests {
        guest.type_line("s");
        guest.expect("spinning");
    }
    let times = || {
        [(&a, "heavy"), (&a, "light"), (&b, "modest")]
            .map(|(tenant, name)| tenant.json(&["list", name])[0]["cpu_ns"].as_f64().unwrap())
    };
    // These are proportions of Xen's own counts, whatever the machine's speed.
    let (before, mut used) = (times(), [0.0; 3]);
    wait_until("the guests to have run", || {
        let now = times();
        used = [0, 1, 2].map(|guest| now[guest] - before[guest]);
        used[0] + used[1] > 1.5e9
    });
    let [heavy, light, modest] = used;
    assert!(modest > (heavy + light) / 2.0 && heavy > 1.5 * light, "{used:?}");
}
