//! The soak: guests come and go under disk and network load, while every restartable service VM
//! crashes and hangs, the database stops, the disk fills and the power fails. `docs/soak.md` says
//! what is checked. `XOAR_SEED` picks the work and the faults; how they interleave is left open.

mod accounts;
mod api;
mod audit;
mod churn;
mod crowd;
mod errands;
mod faults;
mod host;
mod life;
mod load;
mod mixed;
mod pool;
mod verdict;

use std::fs::read;
use std::process::Stdio;
use std::time::{Duration, Instant};

use accounts::Accounts;
use churn::Work;
use fastrand::Rng;
use faults::Fault;
use load::{Ledger, Load};
use system_harness::{Host, HostBuilder, seed, soak};

/// Of each ten lifecycles, one runs in the boot that loses its power.
const CUT_SHARE: usize = 10;

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_host_survives_and_its_accounts_add_up() {
    let lifecycles = std::env::var("XOAR_LIFECYCLES")
        .map_or(soak(20, 2500), |text| text.parse().expect("XOAR_LIFECYCLES is a number"));
    let (early, started) = (lifecycles / CUT_SHARE, Instant::now());
    let (rng, mut ledger) = (&mut Rng::with_seed(seed().into()), Ledger::default());
    let lab = host::lab(170);
    verdict::watch(&lab);

    let host = lab.with_audit().boot();
    let mut load = Load::start(&host, &mut ledger);
    let faults = &Fault::shuffled(rng)[..2];
    let first = churn::run(&host, 0, rng.u64(..), Work::new(early, faults));
    load.check();
    faults::check_services(&host, faults);
    let lab = cut_power(host, rng);
    lab.file("first-serial.log", read(lab.home().join("lab/serial.log")).unwrap());
    load.lose(&mut ledger);

    let host = lab.with_audit().boot();
    // The first guest leaves the folders that later ones share.
    crowd::come_and_go(&host, 1);
    let baseline = Accounts::settled(&host);
    crowd::come_and_go(&host, soak(10, 100));
    // Xen keeps the tables of ports and mappings that the crowd has made the service VMs grow.
    verdict::check(|| baseline.wait_for_all_but_memory(&host));
    let baseline = Accounts::settled(&host);

    let mut load = Load::start(&host, &mut ledger);
    let faults = Vec::from_iter((0..lifecycles.div_ceil(2500)).flat_map(|_| Fault::shuffled(rng)));
    let second = churn::run(&host, 1, rng.u64(..), Work::new(lifecycles - early, &faults));
    load.check();
    load.finish(&host, &mut ledger);
    verdict::check(|| ledger.check(&host));
    verdict::check(|| baseline.wait_for_all(&host));
    faults::check_services(&host, &faults);

    let xoar = host.power_off();
    audit::check(&xoar, &[first, second]);
    verdict::conclude();
    println!("seed {} passed in {:.0?}", seed(), started.elapsed());
}

/// At some point of a create, with the load still running.
fn cut_power(host: Host, rng: &mut Rng) -> HostBuilder {
    let config =
        host.file("last.cfg", "name='last'\ntype='pvh'\nkernel='tiny'\nmemory=8\nvif=['']");
    let mut create =
        host.command(&["create", "--quiet", &config]).stderr(Stdio::null()).spawn().unwrap();
    std::thread::sleep(Duration::from_millis(rng.u64(..500)));
    let lab = host.cut_power();
    let _ = create.kill();
    create.wait().unwrap();
    lab
}
