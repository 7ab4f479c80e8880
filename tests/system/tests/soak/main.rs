//! The soak: guests come and go under disk and network load, while every restartable service VM
//! crashes and hangs, the database stops, the disk fills and the power fails. `docs/soak.md` says
//! what is checked. `XOAR_SEED` picks the work and the faults; how they interleave is left open.

mod accounts;
mod audit;
mod churn;
mod crowd;
mod faults;
mod host;
mod load;

use std::time::{Duration, Instant};

use accounts::Accounts;
use churn::Churn;
use fastrand::Rng;
use faults::Fault;
use load::{Ledger, Load};
use system_tests::{Host, HostBuilder, seed, soak};

/// Of each ten lifecycles, one runs in a boot that loses its power.
const CUT_SHARE: usize = 10;

#[test]
fn the_host_survives_and_its_accounts_add_up() {
    let lifecycles = std::env::var("XOAR_LIFECYCLES")
        .map_or(soak(20, 1000), |text| text.parse().expect("XOAR_LIFECYCLES is a number"));
    let (cuts, started) = (soak(1, 2), Instant::now());
    let (rng, mut ledger) = (&mut Rng::with_seed(seed().into()), Ledger::default());
    let mut lab = host::lab();
    let mut attempts = Vec::new();
    for boot in 0..cuts {
        let host = lab.with_audit().boot();
        let load = Load::start(&host, &mut ledger);
        let churn = Churn::new(&host, boot, rng.u64(..));
        churn.run(lifecycles / CUT_SHARE / cuts, &Fault::shuffled(rng)[..2]);
        attempts.extend(churn.finish().attempts);
        lab = cut_power(host, rng);
        load.lose(&mut ledger);
    }

    let host = lab.with_audit().boot();
    let baseline = Accounts::settled(&host);
    crowd::come_and_go(&host, soak(10, 100));
    // Xen keeps the tables of ports and mappings that the crowd has made the service VMs grow.
    let baseline = baseline.wait_for_all_but_memory(&host);

    let load = Load::start(&host, &mut ledger);
    let churn = Churn::new(&host, cuts, rng.u64(..));
    let rounds = (0..lifecycles.div_ceil(400)).flat_map(|_| Fault::shuffled(rng));
    churn.run(lifecycles - lifecycles / CUT_SHARE / cuts * cuts, &Vec::from_iter(rounds));
    let history = churn.finish();
    load.finish(&host, &mut ledger);
    ledger.check(&host);
    baseline.wait_for_all(&host);
    host.assert_xen_is_well();

    let xoar = host.power_off();
    audit::check(&xoar, cuts, &attempts, &history);
    println!("seed {}: {lifecycles} lifecycles in {:.0?}", seed(), started.elapsed());
}

/// At some point of a create, with the load still running.
fn cut_power(host: Host, rng: &mut Rng) -> HostBuilder {
    host.assert_xen_is_well();
    let config =
        host.file("last.cfg", "name='last'\ntype='pvh'\nkernel='tiny'\nmemory=8\nvif=['']");
    let mut create = host.command(&["create", "--quiet", &config]).spawn().unwrap();
    std::thread::sleep(Duration::from_millis(rng.u64(..2000)));
    let lab = host.cut_power();
    let _ = create.kill();
    create.wait().unwrap();
    lab
}
