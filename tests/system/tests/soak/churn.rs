//! Lifecycles, several at a time, between faults.
//!
//! A lifecycle may fail only if the Toolstack or XenStore-Logic went down meanwhile, or the Builder
//! says that it did. It is then cleared away and does not count.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use system_harness::Host;

use crate::api::{Api, is_not_found};
use crate::faults::{Fault, force_rollback};
use crate::life::{Life, NoExit};
use crate::verdict;

const WORKERS: usize = 3;
const LIFECYCLES_FOR_A_ROLLBACK: usize = 10;
/// Past this many, more of the same would tell nothing.
const MAX_FAILURES: usize = 10;
/// The Toolstack remembers 24 exits, and a lifecycle has two at most.
const REMEMBERED: usize = 24 / 2 - WORKERS;

pub struct Work<'a> {
    pub lifecycles: usize,
    pub faults: &'a [Fault],
    /// How many lifecycles run at a time.
    pub workers: usize,
}

impl<'a> Work<'a> {
    pub fn new(lifecycles: usize, faults: &'a [Fault]) -> Self {
        Self { lifecycles, faults, workers: WORKERS }
    }
}

/// The lifecycles of one boot, by their numbers.
pub struct History {
    pub boot: usize,
    pub begun: usize,
    /// Those that went through, each with how many had begun by its end.
    pub lives: BTreeMap<usize, (Life, usize)>,
}

pub fn name(boot: usize, number: usize) -> String {
    format!("life-{boot}-{number}")
}

struct Churn {
    boot: usize,
    seed: u64,
    begun: AtomicUsize,
    lives: Mutex<BTreeMap<usize, (Life, usize)>>,
}

/// Goes on until all is done, with the faults and the forced rollbacks spread over the lifecycles.
pub fn run(host: &Host, boot: usize, seed: u64, work: Work) -> History {
    let Work { lifecycles, faults, workers } = work;
    let churn = Churn { boot, seed, begun: 0.into(), lives: Mutex::default() };
    let (stop, started) = (AtomicBool::new(false), Instant::now());
    let done = || churn.lives.lock().unwrap().len();
    let is_hopeless = || verdict::failures() >= MAX_FAILURES;
    let (api, mut forced) = (Api::new(host), 0);
    // A hang lasts until its VM's timer, so no rollback is forced during a fault.
    let mut reach = |count: usize, rng: &mut Rng| {
        let rollbacks = |lifecycles: usize| lifecycles.div_ceil(LIFECYCLES_FOR_A_ROLLBACK);
        while (done() < count || forced < rollbacks(count)) && !is_hopeless() {
            std::thread::sleep(Duration::from_millis(rng.u64(100..400)));
            if forced < rollbacks(done().min(count)) {
                forced += verdict::check(|| force_rollback(&api, rng)).iter().count();
            }
        }
        !is_hopeless()
    };
    std::thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| {
                let api = Api::new(host);
                while !stop.load(SeqCst) && !is_hopeless() {
                    verdict::check(|| churn.attempt(&api));
                }
            });
        }
        let rng = &mut Rng::with_seed(seed);
        for (index, fault) in faults.iter().enumerate() {
            if reach(lifecycles * index / faults.len(), rng) {
                println!("{:.0?}, {} lifecycles: {fault:?}", started.elapsed(), done());
                verdict::check(|| fault.inflict(host, rng));
            }
        }
        reach(lifecycles, rng);
        stop.store(true, SeqCst);
    });
    assert!(!is_hopeless(), "too much has failed");

    let (begun, lives) = (churn.begun.into_inner(), churn.lives.into_inner().unwrap());
    let count = |has: fn(&Life) -> bool| lives.values().filter(|(life, _)| has(life)).count();
    println!(
        "boot {boot}: {} lifecycles in {:.0?}, {} with a hot-plug and {} with a reboot; {} cut short",
        lives.len(),
        started.elapsed(),
        count(|life| life.hot_plugged),
        count(|life| life.serials.len() > 1),
        begun - lives.len()
    );
    verdict::count("guest lifecycles", lives.len());
    verdict::count("forced rollbacks of driver VMs", forced);
    verdict::count("faults", faults.len());
    History { boot, begun, lives }
}

impl Churn {
    fn attempt(&self, api: &Api) {
        let (upsets, number) = (api.upsets(), self.begun.fetch_add(1, SeqCst));
        let name = name(self.boot, number);
        let rng = &mut Rng::with_seed(self.seed.wrapping_add(number as u64 + 1));
        match Life::live(api, &name, rng) {
            Ok(life) => {
                self.lives.lock().unwrap().insert(number, (life, self.begun.load(SeqCst)));
            }
            Err(failure) => {
                // Its connection was the last to recover from an outage of the network.
                let is_forgotten = failure.is::<NoExit>()
                    && failure.downcast_ref().is_some_and(is_not_found)
                    && self.begun.load(SeqCst) > number + REMEMBERED;
                let failure = format!("{failure:#}");
                let is_excused = is_forgotten
                    || failure.contains("Builder was restarted")
                    || api.upsets() > upsets;
                verdict::check(|| assert!(is_excused, "{name}: {failure}"));
                println!("{name} was cut short: {failure}");
                api.remove(&name);
            }
        }
    }
}
