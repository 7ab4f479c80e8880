//! Small guests that are created, hot-plugged, rebooted and ended, two at a time, between faults.
//!
//! A lifecycle may fail only if the Toolstack or XenStore-Logic went down meanwhile, or the Builder
//! says that it did. It is then cleared away and does not count.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use fastrand::Rng;
use system_tests::{Host, Output, Value, wait_for};

use crate::faults::Fault;
use crate::host;

const WORKERS: usize = 2;
const DISK: &str = "shared,raw,xvda,r";
const VIF: &str = "bridge=xenbr0";

/// What the test knows of a lifecycle that went through.
#[derive(Debug, Default)]
pub struct Life {
    /// One for each run.
    pub serials: Vec<u64>,
    pub had_vif: bool,
    pub had_disk: bool,
}

#[derive(Default)]
pub struct History {
    pub attempts: Vec<String>,
    pub lives: BTreeMap<String, Life>,
}

pub struct Churn<'a> {
    host: &'a Host,
    boot: usize,
    seed: u64,
    begun: AtomicUsize,
    /// As last seen, so never more than there have been.
    upsets: AtomicU64,
    history: Mutex<History>,
}

fn passed(output: Output, status: i32) -> Result<String, String> {
    let Output { command, stdout, stderr, .. } = &output;
    if output.status == status {
        Ok(output.stdout)
    } else {
        Err(format!("{command}: {stdout}{stderr}"))
    }
}

impl<'a> Churn<'a> {
    pub fn new(host: &'a Host, boot: usize, seed: u64) -> Self {
        let (begun, history) = Default::default();
        Self { host, boot, seed, begun, upsets: host::upsets(host).into(), history }
    }

    fn done(&self) -> usize {
        self.history.lock().unwrap().lives.len()
    }

    /// Goes on until both are done, with the faults spread evenly over the lifecycles.
    pub fn run(&self, lifecycles: usize, faults: &[Fault]) {
        let (stop, started) = (AtomicBool::new(false), Instant::now());
        std::thread::scope(|scope| {
            let work = || {
                while !stop.load(SeqCst) {
                    self.attempt();
                }
            };
            let workers = [(); WORKERS].map(|()| scope.spawn(work));
            let reach = move |count| {
                while self.done() < count && !workers.iter().any(|worker| worker.is_finished()) {
                    std::thread::sleep(std::time::Duration::from_millis(100));
                }
                assert!(self.done() >= count, "a lifecycle has failed");
            };
            let outcome = scope.spawn(move || {
                let rng = &mut Rng::with_seed(self.seed);
                for (index, fault) in faults.iter().enumerate() {
                    reach(lifecycles * index / faults.len());
                    println!("{:.0?}, {} lifecycles: {fault:?}", started.elapsed(), self.done());
                    fault.inflict(self.host, rng);
                    self.upsets.store(host::upsets(self.host), SeqCst);
                }
                reach(lifecycles);
            });
            let outcome = outcome.join();
            stop.store(true, SeqCst);
            outcome.unwrap();
        });
        let failed = self.begun.load(SeqCst) - self.done();
        let time = started.elapsed();
        println!(
            "boot {}: {} lifecycles and {failed} cut short, in {time:.0?}",
            self.boot,
            self.done()
        );
    }

    pub fn finish(self) -> History {
        self.history.into_inner().unwrap()
    }

    fn attempt(&self) {
        let (number, upsets) = (self.begun.fetch_add(1, SeqCst), self.upsets.load(SeqCst));
        let name = format!("life-{}-{number}", self.boot);
        self.history.lock().unwrap().attempts.push(name.clone());
        match self.live(&name, &mut Rng::with_seed(self.seed.wrapping_add(number as u64 + 1))) {
            Ok(life) => drop(self.history.lock().unwrap().lives.insert(name, life)),
            Err(failure) => {
                let now = host::upsets(self.host);
                assert!(now > upsets || failure.contains("Builder was restarted"), "{failure}");
                println!("{name} was cut short: {}", failure.rsplit("\": ").next().unwrap().trim());
                self.upsets.fetch_max(now, SeqCst);
                host::remove(self.host, &name);
            }
        }
    }

    fn live(&self, name: &str, rng: &mut Rng) -> Result<Life, String> {
        let xoar = |arguments: &[&str]| passed(self.host.xoar(arguments), 0);
        let mut one_in = |count| rng.u8(..count) == 0;
        let (had_vif, had_disk, hot_plugs) = (one_in(3), one_in(3), one_in(4));
        let mut guest = self.host.tiny_guest(name);
        if had_vif {
            guest = guest.vif(VIF);
        }
        if had_disk {
            guest = guest.disk(DISK);
        }
        // It has no frontends, and a running guest's attach would wait for one.
        let flags: &[&str] = if hot_plugs { &["--json", "--paused"] } else { &["--json"] };
        let created: Value = serde_json::from_str(&passed(guest.create(flags), 0)?).unwrap();
        let mut life =
            Life { serials: vec![created["serial"].as_u64().unwrap()], had_vif, had_disk };
        if hot_plugs {
            let (attach, detach, spec, device) = if one_in(2) {
                life.had_vif = true;
                ("network-attach", "network-detach", VIF, "0")
            } else {
                life.had_disk = true;
                ("block-attach", "block-detach", "shared,raw,xvdb,r", "xvdb")
            };
            xoar(&[attach, name, spec])?;
            if one_in(2) {
                xoar(&[detach, name, device])?;
            }
            xoar(&["unpause", name])?;
        }
        if one_in(6) {
            self.press(name, "r")?;
            life.serials.push(self.next_run(name, life.serials[0])?);
        }
        match rng.u8(..6) {
            0 => self.press(name, "p").and_then(|()| xoar(&["wait", name])),
            1 => self.press(name, "c").and_then(|()| passed(self.host.xoar(&["wait", name]), 3)),
            _ => xoar(&["destroy", name]),
        }?;
        Ok(life)
    }

    fn api(&self, method: &str, route: &str, body: &str) -> Result<Value, String> {
        let answer =
            self.host.curl("toolstack", Some("toolstack"), (method, route), body.as_bytes());
        let answer: Value = serde_json::from_str(&passed(answer, 0)?).unwrap();
        if answer["kind"].is_null() { Ok(answer) } else { Err(format!("{route}: {answer}")) }
    }

    fn press(&self, name: &str, key: &str) -> Result<(), String> {
        self.api("POST", &format!("/v1/guests/{name}/console"), key).map(drop)
    }

    fn next_run(&self, name: &str, serial: u64) -> Result<u64, String> {
        let route = format!("/v1/guests/{name}/exit?serial={serial}&wait_ms=10000");
        let exit = wait_for("a guest to reboot", || {
            Some(self.api("GET", &route, "")).filter(|exit| *exit != Ok(Value::Null))
        })?;
        exit["restarted_as"].as_u64().ok_or_else(|| exit.to_string())
    }
}
