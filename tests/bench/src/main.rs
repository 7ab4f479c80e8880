//! The benchmarks. `make bench` runs all topics, and `make bench TOPICS=microreboots` some.
//!
//! They judge nothing. Figures go to the terminal and to `out/bench/results.json`.

mod audit;
mod microreboots;
mod network;
mod results;
mod storage;

use std::process::ExitCode;

use results::Results;

type Topic = (&'static str, fn(&mut Results));

const TOPICS: &[Topic] = &[
    ("audit", audit::run),
    ("microreboots", microreboots::run),
    ("network", network::run),
    ("storage", storage::run),
];

fn main() -> ExitCode {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let names: Vec<&str> = TOPICS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("error: there is no benchmark `{unknown}`; choose from {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    let mut results = Results::open();
    for (name, run) in TOPICS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            println!("==> {name}");
            run(&mut results);
        }
    }
    ExitCode::SUCCESS
}
