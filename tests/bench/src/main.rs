//! The benchmarks. `make bench` runs all topics, and `make bench TOPICS=microreboots` some.
//!
//! A row that misses its goal is no failure. Figures go to the terminal and to `out/bench`.

mod audit;
mod compare;
mod cost;
mod counts;
mod figures;
mod goals;
mod hosts;
mod manifests;
mod microreboots;
mod moves;
mod packets;
mod plan;
mod pool;
mod private;
mod qemu_log;
mod restarts;
mod results;
mod rollbacks;
mod samples;
mod shares;
mod spares;
mod stock;
mod storage;
mod symbols;
mod variants;
mod xen_memory;

use std::process::ExitCode;

use plan::Plan;
use results::Results;

/// The topics that boot hosts of their own, or none.
type Topic = (&'static str, fn(&Plan, &mut Results));

const OTHERS: [Topic; 10] = [
    ("spares", spares::run),
    ("manifests", manifests::run),
    ("private", private::run),
    ("moves", moves::run),
    ("restarts", restarts::run),
    ("rollbacks", rollbacks::run),
    ("packets", packets::run),
    ("microreboots", |_, results| microreboots::run(results)),
    ("storage", |_, results| storage::run(results)),
    ("audit", |_, results| audit::run(results)),
];

fn main() -> ExitCode {
    let mut arguments = Vec::from_iter(std::env::args().skip(1));
    let only_check = arguments.first().is_some_and(|first| first == "--check");
    arguments.drain(..usize::from(only_check));
    let plan = match Plan::new(&arguments, &|name| std::env::var(name).ok()) {
        Ok(plan) => plan,
        Err(why) => {
            eprintln!("error: {why}");
            return ExitCode::FAILURE;
        }
    };
    if only_check {
        if plan.boots_stock() {
            println!("stock");
        }
        return ExitCode::SUCCESS;
    }
    let mut results = Results::open();
    cost::run(&plan, &mut results);
    pool::run(&plan, &mut results);
    compare::run(&plan, &mut results);
    shares::run(&plan, &mut results);
    for (name, run) in OTHERS.into_iter().filter(|(name, _)| plan.has(name)) {
        println!("==> {name}");
        run(&plan, &mut results);
    }
    print!("{}{}", cost::table::report(results.rows()), goals::report(results.rows()));
    figures::draw(results.rows(), &results::folder());
    ExitCode::SUCCESS
}
