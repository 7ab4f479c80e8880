//! What to run and where, from the command line and the environment.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use workloads::{Network, Sizes};

use crate::results::Side;
use crate::shares;

/// The topics in which the sides take turns.
pub const COMPARED: [&str; 10] = [
    "boot",
    "memory",
    "postmark",
    "wget",
    "ab",
    "kernel-build",
    "xenstore",
    "create",
    "crowd",
    "counts",
];
/// The topics that boot hosts of their own, or none.
const OTHERS: [&str; 10] = [
    "spares",
    "manifests",
    "private",
    "moves",
    "restarts",
    "rollbacks",
    "packets",
    "microreboots",
    "storage",
    "audit",
];
/// Topics that need an emulator to boot or to watch.
const LAB_ONLY: [&str; 11] = [
    "boot",
    "counts",
    "spares",
    "manifests",
    "private",
    "moves",
    "restarts",
    "rollbacks",
    "packets",
    "microreboots",
    "storage",
];
/// The topics that `cost` stands for. They need the emulator too.
const COSTS: [&str; 5] =
    ["cost-wget", "cost-ab", "cost-postmark", "cost-kernel-build", "cost-create"];
/// The topics that `pool` stands for, which also count instructions.
const POOL: [&str; 7] = [
    "pool-transfer",
    "pool-thin",
    "pool-queues",
    "pool-background",
    "pool-snapshot",
    "pool-volumes",
    "pool-transaction",
];
const SIDES: [(&str, Side); 3] =
    [("xoar", Side::Xoar), ("pvh", Side::Stock), ("pv", Side::StockPv)];

pub struct Plan {
    topics: Vec<String>,
    pub paper: bool,
    /// Profiles the workloads, which slows them, and so keeps none of their times.
    pub sample: bool,
    pub runs: usize,
    /// How often the sides take turns at each of the guest's workloads in one run.
    pub turns: usize,
    /// How often each workload runs in one boot, for the median of its costs.
    pub cost_turns: usize,
    pub sides: Vec<Side>,
    pub real: Option<Real>,
}

/// Hosts that are running already.
pub struct Real {
    /// A state folder of `xoar`, whose current context is the host.
    pub xoar: Option<PathBuf>,
    /// A command that gives a root shell on dom0.
    pub stock: Option<String>,
    pub network: Network,
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Plan {
    pub fn new(wanted: &[String], environment: Environment) -> Result<Self, String> {
        let setting = |name: &str| environment(name).filter(|value| !value.trim().is_empty());
        let real = Real::new(&setting)?;
        let paper = match setting("PROFILE").as_deref() {
            None => false,
            Some("paper") => true,
            Some(other) => return Err(format!("PROFILE is {other:?}; give `paper` or none")),
        };
        let count = |name: &str, default: usize| {
            let count = setting(name).map_or(Some(default), |count| count.trim().parse().ok());
            count.filter(|count| *count > 0).ok_or(format!("{name} must be a whole number above 0"))
        };
        let (runs, turns) = (count("RUNS", 3)?, count("TURNS", 1)?);
        let cost_turns = count("TURNS", 3)?;
        let side = |name: &str| {
            let found = SIDES.iter().find(|(known, _)| *known == name).map(|(_, side)| *side);
            found.ok_or(format!("SIDES has {name:?}; choose from xoar, pvh and pv"))
        };
        let mut sides = match setting("SIDES") {
            Some(names) => names.split_whitespace().map(side).collect::<Result<_, _>>()?,
            None => Vec::from(SIDES.map(|(_, side)| side)),
        };
        if let Some(real) = &real {
            sides.retain(|side| match side {
                Side::Xoar => real.xoar.is_some(),
                Side::Stock => real.stock.is_some(),
                Side::StockPv => false,
            });
        }
        let sample = match setting("SAMPLE").as_deref().map(str::trim) {
            None => false,
            Some("1") if real.is_none() => true,
            Some(_) => return Err("SAMPLE must be 1 or empty, and needs the lab".into()),
        };
        let topics = topics(wanted, real.is_some())?;
        Ok(Self { topics, paper, sample, runs, turns, cost_turns, sides, real })
    }

    pub fn has(&self, topic: &str) -> bool {
        self.topics.iter().any(|wanted| wanted == topic)
    }

    pub fn boots_stock(&self) -> bool {
        self.real.is_none()
            && self.sides.iter().any(|side| *side != Side::Xoar)
            && COSTS.iter().chain(&COMPARED).chain(&["moves"]).any(|topic| self.has(topic))
    }

    pub fn sizes(&self) -> &'static Sizes {
        if self.paper { &Sizes::PAPER } else { &Sizes::DEFAULT }
    }
}

fn topics(wanted: &[String], real: bool) -> Result<Vec<String>, String> {
    let all = [&COSTS[..], &POOL, &COMPARED, &shares::TOPICS, &OTHERS].concat().into_iter();
    let needs_lab =
        |name: &&str| [&LAB_ONLY[..], &COSTS, &POOL, &shares::TOPICS].concat().contains(name);
    let known = Vec::from_iter(all.filter(|name| !real || !needs_lab(name)));
    let wanted = wanted.iter().flat_map(|name| match name.as_str() {
        "cost" => COSTS.into(),
        "pool" => POOL.into(),
        "shares" => shares::TOPICS.into(),
        "network" => vec!["wget", "ab", "restarts", "rollbacks"],
        name => vec![name],
    });
    let wanted = Vec::from_iter(wanted);
    if let Some(unknown) = wanted.iter().find(|name| !known.contains(name)) {
        let there = if real { " for a real host" } else { "" };
        return Err(format!(
            "there is no benchmark `{unknown}`{there}; choose from {}",
            known.join(", ")
        ));
    }
    Ok(if wanted.is_empty() { known } else { wanted }.into_iter().map(String::from).collect())
}

impl Real {
    fn new(setting: Environment) -> Result<Option<Self>, String> {
        let (xoar, stock) = (setting("BENCH_XOAR"), setting("BENCH_STOCK"));
        if xoar.is_none() && stock.is_none() {
            return Ok(None);
        }
        let own = setting("BENCH_ADDRESS").and_then(|text| text.trim().parse::<Ipv4Addr>().ok());
        let own =
            own.ok_or("BENCH_ADDRESS must be this machine's IPv4 address on the guest's network")?;
        let guest = setting("BENCH_GUEST").and_then(|text| {
            let (address, prefix) = text.trim().split_once('/')?;
            Some((address.parse().ok()?, prefix.parse().ok().filter(|prefix| *prefix <= 32)?))
        });
        let (guest, prefix) =
            guest.ok_or("BENCH_GUEST must be a free address, such as 192.0.2.9/24")?;
        let network = Network::Real { own, guest, prefix };
        Ok(Some(Self { xoar: xoar.map(PathBuf::from), stock, network }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(topics: &[&str], settings: &[(&str, &str)]) -> Result<Plan, String> {
        let find = |name: &str| settings.iter().find(|(key, _)| *key == name);
        let topics = Vec::from_iter(topics.iter().map(|topic| topic.to_string()));
        Plan::new(&topics, &|name| find(name).map(|(_, value)| value.to_string()))
    }

    #[test]
    fn a_bad_setting_is_named() {
        for (name, value) in
            [("PROFILE", "huge"), ("RUNS", "0"), ("TURNS", "x"), ("SIDES", "kvm"), ("SAMPLE", "no")]
        {
            assert!(plan(&[], &[(name, value)]).err().unwrap().contains(name));
        }
        assert!(plan(&["wgte"], &[]).err().unwrap().contains("`wgte`"));
        assert!(plan(&[], &[("BENCH_XOAR", "/x")]).err().unwrap().contains("BENCH_ADDRESS"));
    }

    #[test]
    fn cost_stands_for_every_cost_and_for_no_time() {
        let costs = plan(&["cost"], &[]).unwrap();
        assert!(COSTS.iter().all(|topic| costs.has(topic)) && !costs.has("wget"));
        assert!(plan(&[], &[]).unwrap().has("cost-kernel-build"));
    }

    #[test]
    fn stock_xen_is_built_only_for_topics_that_boot_it() {
        let boots = |topics, settings| plan(topics, settings).unwrap().boots_stock();
        assert!(boots(&[], &[]) && boots(&["cost-ab"], &[]) && boots(&["shares", "wget"], &[]));
        assert!(boots(&["moves"], &[]));
        assert!(!boots(&["shares", "pool"], &[]) && !boots(&[], &[("SIDES", "xoar")]));
    }

    #[test]
    fn a_real_host_is_the_only_side_and_is_never_booted() {
        let real =
            [("BENCH_XOAR", "/x"), ("BENCH_ADDRESS", "192.0.2.1"), ("BENCH_GUEST", "192.0.2.9/24")];
        let all = plan(&[], &real).unwrap();
        assert_eq!(all.sides, [Side::Xoar]);
        assert!(all.has("postmark") && !all.has("boot") && !all.has("cost-ab"));
        assert!(plan(&["restarts"], &real).err().unwrap().contains("for a real host"));
    }
}
