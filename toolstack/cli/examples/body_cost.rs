//! Measures what a Toolstack does with the body of `POST /v1/guests` before it asks Xen anything.
//! The argument is a config file. `docs/limits.md` has the figures.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result};
use xoar_api::CreateGuest;
use xoar_config::{Guest, Source};

const RUNS: usize = 101;

fn main() -> Result<()> {
    let config = std::fs::read_to_string(std::env::args().nth(1).context("name a config")?)?;
    let body = serde_json::to_vec(&CreateGuest { config, ..CreateGuest::default() })?;
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let start = Instant::now();
        let request: CreateGuest = serde_json::from_slice(black_box(&body))?;
        Guest::parse(&Source::new("config", &request.config), &request.overrides)?
            .value
            .runnable()?;
        times.push(start.elapsed());
    }
    times.sort();
    println!("{} bytes: {:?}, the median of {RUNS} runs", body.len(), times[RUNS / 2]);
    Ok(())
}
